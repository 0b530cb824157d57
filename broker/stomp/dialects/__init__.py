"""Turns ActiveMQ's and RabbitMQ's headers into typed options. Nothing behind it knows their spelling.

docs/headers.rst lists them all.
"""

from broker.stomp.dialects.sending import is_plain, read_message
from broker.stomp.dialects.subscribing import (
    read_durable,
    read_nack,
    read_subscription,
    wants_drain,
    wants_json_maps,
)

__all__ = [
    "is_plain",
    "read_durable",
    "read_message",
    "read_nack",
    "read_subscription",
    "wants_drain",
    "wants_json_maps",
]
