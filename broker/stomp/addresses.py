"""Destinations as one connection spells them."""

import re
from collections.abc import Callable
from functools import lru_cache

from broker.config import Settings
from broker.model.destination import Destination, Kind, queue_named, topic_named
from broker.model.errors import ClientError, quoted

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
# ActiveMQ's destination options. Any other question mark is part of the name, as in a URL.
OPTIONS = "?consumer."
_MOST_PARTS = 256
_OWN = "."  # stands for the connection's token until it is known

_PREFIXES: dict[str, Callable[[str], Destination]] = {
    "/queue/": queue_named,
    "/topic/": topic_named,
    "/stream/": lambda name: Destination(Kind.STREAM, name),
    "/temp-queue/": lambda name: Destination(Kind.TEMP_QUEUE, _OWN + name),
    "/temp-topic/": lambda name: Destination(Kind.TEMP_TOPIC, _OWN + name),
    "/remote-temp-queue/": lambda name: Destination(Kind.TEMP_QUEUE, name.lstrip(_OWN)),
    "/remote-temp-topic/": lambda name: Destination(Kind.TEMP_TOPIC, name.lstrip(_OWN)),
    "queue://": queue_named,
    "topic://": topic_named,
    # RabbitMQ's
    "/amq/queue/": queue_named,
    "/reply-queue/": lambda name: Destination(Kind.TEMP_QUEUE, name.lstrip(_OWN)),
}
_UNSUPPORTED_PREFIXES = ("/exchange/",)
_TEMPORARY = {Kind.TEMP_QUEUE: "/temp-queue/", Kind.TEMP_TOPIC: "/temp-topic/"}


def _parse_one(text: str, longest: int) -> Destination:
    prefix = next((prefix for prefix in _PREFIXES if text.startswith(prefix)), "")
    name = text.removeprefix(prefix)
    if not name:
        raise ClientError(f"the destination {quoted(text)} has no name")
    if len(name) > longest:
        raise ClientError(f"the destination's name is over {longest} characters (max_name_length)")
    if _CONTROL_CHARACTER.search(name):
        raise ClientError(f"the destination {quoted(text)} holds a control character")
    if text.startswith(_UNSUPPORTED_PREFIXES):
        raise ClientError(f"the destination {quoted(text)} is of a kind that is not supported")
    return _PREFIXES.get(prefix, queue_named)(name)


@lru_cache(maxsize=1024)
def _parse(text: str, longest: int) -> tuple[tuple[Destination, ...], bool]:
    """The destinations, and whether all are plain queues, topics and streams."""
    parts = text.partition(OPTIONS)[0].split(",")
    if len(parts) > _MOST_PARTS:
        raise ClientError(f"a composite destination may have {_MOST_PARTS} parts")
    destinations = tuple({_parse_one(part.strip(), longest): None for part in parts})
    return destinations, all(each.kind in (Kind.QUEUE, Kind.TOPIC, Kind.STREAM) for each in destinations)


class Addresses:
    def __init__(self, settings: Settings, token: Callable[[], str]) -> None:
        self._longest = settings.max_name_length
        self._rabbit = settings.reply_style == "rabbitmq"
        self._token = token

    def read(self, text: str) -> tuple[Destination, ...]:
        destinations, _ = _parse(text, self._longest)
        return tuple(
            Destination(kind, self._token() + name if kind in _TEMPORARY and name.startswith(_OWN) else name)
            for kind, name in destinations
        )

    def to_send_to(self, text: str) -> tuple[Destination, ...]:
        destinations, plain = _parse(text, self._longest)
        if plain:
            return destinations
        if any(destination.kind is Kind.ADVISORY for destination in destinations):
            raise ClientError("only the broker sends advisories")
        return self.read(text)

    def to_subscribe_to(self, text: str) -> tuple[Destination, ...]:
        destinations = self.read(text)
        for kind, name in destinations:
            if kind is Kind.STATISTICS:
                raise ClientError("statistics are asked for with a SEND, and come to its reply-to")
            if kind in _TEMPORARY and not name.startswith(self._token() + "."):
                raise ClientError("a temporary destination can be read only by the connection that made it")
        return destinations

    def for_others(self, reply_to: str) -> str | None:
        """How other connections are to spell a `reply-to`, if it is one of this connection's own."""
        if not reply_to.strip().startswith(tuple(_TEMPORARY.values())):
            return None
        return ",".join(
            f"/reply-queue/{each.name}" if self._rabbit and each.kind is Kind.TEMP_QUEUE else str(each)
            for each in self.read(reply_to)
        )


def spell(source: Destination) -> str:
    """As its subscriber knows it."""
    if source.kind in _TEMPORARY:
        return _TEMPORARY[source.kind] + source.name.partition(".")[2]
    return str(source)
