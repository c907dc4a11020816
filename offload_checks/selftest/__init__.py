"""Proves offload with traffic between two free VFs."""
