"""What a node does in the background: leases, due times and repairs."""
