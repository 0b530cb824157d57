"""Plain values that the layers share."""
