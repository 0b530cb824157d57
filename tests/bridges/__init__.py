"""Bridges, with a second Hoofbeat as the other broker. tests/peers has the real ones."""
