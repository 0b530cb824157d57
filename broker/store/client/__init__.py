"""Reaching Redis: connections, and finding the primaries."""
