"""Reads the running host into a sample."""
