"""ActiveMQ's advisory topics and statistics."""
