"""The Python client of Hoofbeat. It speaks plain STOMP, and imports nothing of the broker."""

from hoofbeat.errors import Error, GiveUp, NoReply, Refused, Retry, Unconfirmed
from hoofbeat.message import Message
from hoofbeat.producer import Cancellation, Producer
from hoofbeat.worker import Worker

__all__ = [
    "Cancellation",
    "Error",
    "GiveUp",
    "Message",
    "NoReply",
    "Producer",
    "Refused",
    "Retry",
    "Unconfirmed",
    "Worker",
]
