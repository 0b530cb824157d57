"""What can be asked of the commit script, and the batch that carries it."""
