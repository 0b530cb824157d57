"""Asks an ActiveMQ or a Hoofbeat what it has, by its advisories and statistics. Nothing is taken."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from broker.bridge.errors import BrokerError
from broker.bridge.link import Address, Link
from broker.model.destination import ADVISORY_PREFIX, STATISTICS_PREFIX, Destination, Kind
from broker.model.flow import OWN_PREFIX
from broker.model.pattern import Pattern

_LISTING_PAUSE = 1  # seconds of silence that end a list
_FIRST_WAIT = 5  # seconds for a list that cannot be empty to begin
# A list is cut off after this many seconds, since on a busy source news keeps coming after it.
_LONGEST_LISTING = 15


class Consumer(NamedTuple):
    """A client that consumes at the source, and the queue or wildcard that it reads."""

    client_id: str
    queues: Pattern


def queues(address: Address) -> list[Destination]:
    """Lists the source's queues, except those that a move has made."""
    names = set()
    for info in _existing(address, "Queue", "DestinationInfo"):
        with contextlib.suppress(KeyError, TypeError):
            names.add(str(info["destination"]["string"]))
    return [Destination(Kind.QUEUE, name) for name in sorted(names) if not name.startswith(OWN_PREFIX)]


def consumers(address: Address) -> list[Consumer] | None:
    """Lists the queues' consumers, except browsers and our own. Returns None if the source does not tell."""
    try:
        listed, clients = _consumers(address), {}
        for info in _existing(address, "Connection", "ConnectionInfo", _FIRST_WAIT):
            if not listed:  # The source does send advisories, so its silence about consumers meant none.
                return []
            clients[str(info["connectionId"]["value"])] = str(info["clientId"])
        if not listed:  # Not even our own connection was listed.
            return None
        # A consumer with no connection has probably just left, as that of a killed run does.
        if any(connection not in clients for connection, _ in listed):
            listed = _consumers(address)
    except (BrokerError, KeyError, TypeError):
        return None
    found = [Consumer(clients.get(connection, connection), queues) for connection, queues in listed]
    return [each for each in found if not each.client_id.startswith(OWN_PREFIX)]


def _consumers(address: Address) -> list[tuple[str, Pattern]]:
    """Lists the id of each consumer's connection beside what it reads, once for each part of a composite."""
    found = []
    for info in _existing(address, "Consumer.Queue.>", "ConsumerInfo"):
        if not info.get("browser"):
            for part in str(info["destination"]["string"]).split(","):
                queue = Destination(Kind.QUEUE, part.strip().removeprefix("queue://"))
                found.append((str(info["consumerId"]["connectionId"]), Pattern(queue)))
    return found


def delayed(address: Address, queue: Destination) -> int:
    """Counts the delayed messages in a Hoofbeat's queue, which a browse does not show."""
    replies = "/temp-queue/statistics"
    with Link(address) as link:
        link.subscribe({"id": "replies", "destination": replies, "transformation": "jms-map-json"})
        request = f"/queue/{STATISTICS_PREFIX}Destination.{queue.name}"
        link.call("SEND", {"destination": request, "reply-to": replies})
        link.post("SEND", {"destination": replies})  # A queue that does not exist gets no answer.
        answer = link.expect("replies").body
    entries = json.loads(answer)["map"]["entry"] if answer else []
    return sum(entry["long"] for entry in entries if entry["string"] == "delayedCount")


def _existing(address: Address, subject: str, kind: str, patience: float = _LISTING_PAUSE) -> Iterator[Any]:
    """Yields what the advisories of one kind say. A new subscriber gets one for each thing that exists."""
    with Link(address) as link:
        link.subscribe({"id": "list", "destination": f"/topic/{ADVISORY_PREFIX}{subject}"})
        deadline = time.monotonic() + _LONGEST_LISTING
        while time.monotonic() < deadline and (frame := link.take("list", patience)):
            patience = _LISTING_PAUSE
            link.post("ACK", {"id": frame.headers["ack"]})
            try:
                info = json.loads(frame.body)[kind]
            except (ValueError, KeyError, TypeError):
                continue
            yield info
