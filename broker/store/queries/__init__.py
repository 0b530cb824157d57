"""Reading and editing stored messages, a slice at a time."""
