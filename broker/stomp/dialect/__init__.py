"""Turns ActiveMQ's and RabbitMQ's headers into typed options. Nothing behind it knows their spelling.

docs/headers.rst lists them all.
"""

from broker.stomp.dialect.sending import read_message
from broker.stomp.dialect.subscribing import (
    read_durable,
    read_subscription,
    wants_drain,
    wants_json_maps,
    wants_requeue,
)

__all__ = [
    "read_durable",
    "read_message",
    "read_subscription",
    "wants_drain",
    "wants_json_maps",
    "wants_requeue",
]
