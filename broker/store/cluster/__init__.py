"""The commit loops of all the slots, and work that spans them. A single Redis is one slot."""
