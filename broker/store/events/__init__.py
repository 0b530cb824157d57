"""What a node hears from Redis and from other nodes."""
