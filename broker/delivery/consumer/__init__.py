"""A subscription, what it asks for, and where its messages go."""
