"""The commit loop of one slot, and the lanes that feed it."""
