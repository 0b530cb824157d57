"""Reads the names of queues and other destinations in operators' requests."""

import re

from broker.config import Settings
from broker.model.destination import Destination, Kind
from broker.model.errors import ClientError, quoted
from broker.stomp.addresses import Addresses

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def destinations(text: str, settings: Settings) -> tuple[Destination, ...]:
    """As a STOMP client would mean it."""
    return Addresses(settings, token=lambda: "").read(text)


def literal_queue(name: str) -> Destination:
    """With or without `/queue/`. Nothing else is special, so that any name in a listing can be given."""
    name = name.removeprefix("/queue/")
    if not name or _CONTROL_CHARACTER.search(name):
        raise ClientError(f"{quoted(name)} cannot be a queue's name")
    return Destination(Kind.QUEUE, name)


def new_queue(name: str, settings: Settings) -> Destination:
    """For a queue that may not exist yet, where a name such as `/topic/a` would hide messages."""
    queue = literal_queue(name)
    if destinations(name, settings) != (queue,):
        raise ClientError(f"{quoted(name)} is not the plain name of one queue, such as /queue/orders")
    return queue
