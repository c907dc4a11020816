"""Turns samples into verdicts, ratios and findings. Nothing here touches the host."""
