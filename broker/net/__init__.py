"""Listening sockets, TLS, and Twisted's reactor."""
