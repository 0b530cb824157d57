"""The STOMP conversation, from sockets down to calls on a delivery client."""
