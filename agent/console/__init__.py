"""The terminal, the standard streams and the exit statuses."""
