"""Plain topics, whose messages are not stored."""
