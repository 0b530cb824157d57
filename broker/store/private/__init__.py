"""The Redis that a node runs for itself."""
