"""A running node, and the workers of one broker."""
