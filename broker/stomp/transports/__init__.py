"""What carries a session: TCP and WebSocket, each with or without TLS."""
