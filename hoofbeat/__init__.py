"""The Python client of Hoofbeat. It speaks plain STOMP, and imports nothing of the broker."""
