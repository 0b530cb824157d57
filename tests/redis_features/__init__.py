"""What Redis makes possible: native producers, streams, broadcast, caps and safe retries."""
