"""TLS for any listener."""
