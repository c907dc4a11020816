"""Flows, the host and samples of both as plain values. Nothing here imports the rest of offload_checks."""
