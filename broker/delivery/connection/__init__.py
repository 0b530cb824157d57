"""What one connection does and holds."""
