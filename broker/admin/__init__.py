"""What operators and their tools ask of a node, over HTTP."""
