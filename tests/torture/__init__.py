"""Long runs under faults and bad clients: `make torture`."""
