"""Reads destination headers, in the spellings of all three brokers, and spells destinations for clients.

`_parse` reads the text alone, so its results are cached for all connections. `Addresses` adds what depends on
the connection, on the frame's other headers, and on the bindings.
"""

import re
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import NamedTuple

import structlog

from broker.config import Settings
from broker.delivery.consumer.options import Durable
from broker.delivery.publishing.bindings import Bindings
from broker.model import exchange
from broker.model.destination import Destination, Kind, prefix_that_fits, queue_named, topic_named
from broker.model.errors import ClientError, quoted
from broker.model.exchange import Exchanges
from broker.model.pattern import THE_REST, Pattern
from broker.stomp.dialects.dialect import dialect_of
from broker.stomp.headers import first_of, optional

log = structlog.get_logger()

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
OPTIONS = "?consumer."  # These of ActiveMQ's options stand for headers, and their values may hold commas.
_LAST_HASH = re.compile(r"(?<![^.])#$")
_MOST_PARTS = 256
_OWN = "."  # In a temporary name, this stands for the connection's token until that is known.
_QUALIFIER = "::"  # Artemis puts this between an address and one of its queues.
_NO_HEADERS: Mapping[str, str] = {}


def _temporary(kind: Kind) -> Callable[[str], Destination]:
    return lambda name: Destination(kind, _OWN + name)


def _at_exchange(name: str, key: str) -> Destination:
    if not name:
        raise ClientError(
            "the default exchange is not named; use /queue/ or /amq/queue/ and the queue's name"
        )
    if name == exchange.TOPIC:
        raise ClientError("the destination /exchange/amq.topic has no key")
    return exchange.at_key(name, key)


_PREFIXES: dict[str, Callable[[str], Destination]] = {
    "/queue/": queue_named,
    "/topic/": topic_named,
    "/stream/": lambda name: Destination(Kind.STREAM, name),
    "/temp-queue/": _temporary(Kind.TEMP_QUEUE),
    "/temp-topic/": _temporary(Kind.TEMP_TOPIC),
    "/remote-temp-queue/": lambda name: Destination(Kind.TEMP_QUEUE, name.lstrip(_OWN)),
    "/remote-temp-topic/": lambda name: Destination(Kind.TEMP_TOPIC, name.lstrip(_OWN)),
    "queue://": queue_named,
    "topic://": topic_named,
    "temp-queue://": _temporary(Kind.TEMP_QUEUE),
    "temp-topic://": _temporary(Kind.TEMP_TOPIC),
}
# In RabbitMQ's own forms, a question mark is part of the name.
_RABBITMQ_PREFIXES: dict[str, Callable[[str], Destination]] = {
    "/amq/queue/": queue_named,
    "/reply-queue/": _PREFIXES["/remote-temp-queue/"],
    "/exchange/amq.topic/": topic_named,
    "/exchange/": lambda name: _at_exchange(*name.partition("/")[::2]),
}
_ALL_PREFIXES = _PREFIXES | _RABBITMQ_PREFIXES
_TEMPORARY = {Kind.TEMP_QUEUE: "/temp-queue/", Kind.TEMP_TOPIC: "/temp-topic/"}
_ROUTING_TYPES = {"ANYCAST": "/queue/", "MULTICAST": "/topic/"}
# With one of these headers, a queue's name makes sense only as an alias of a stream. Each header has the
# reason that is given if the name is not one.
ONLY_FOR_STREAMS = {
    "x-max-age": "x-max-age is for streams; on a queue, use x-message-ttl",
    **dict.fromkeys(
        ("group", "offset", "x-stream-offset"),
        "group and offset are for streams, whose names begin with /stream/",
    ),
}


class Address(NamedTuple):
    """One of the comma-separated destinations in a header, as its text alone gives it."""

    destination: Destination
    prefix: str  # This is the prefix that was spelt or implied, and is empty for a bare name.
    collects: Destination | None = None  # The queue of an address collects the topic of that name.


class _Reading(NamedTuple):
    """The things besides its text that decide what a destination means."""

    longest: int
    routing: str = ""  # A routing-type header gives this prefix to a bare name.
    # If this is set, a `?` begins options, and is not part of the name.
    has_options: bool = True
    # If this is set, `address::queue` is understood after /queue/ and /topic/, and not only as a bare name.
    qualifies_all: bool = False
    hash_is_the_rest: bool = False  # A last segment of `#` is a wildcard in a queue's name too.
    # If this is set, a bare name may not begin with a slash, since that is taken for a misspelt prefix.
    checks_prefix: bool = False


def plain_queue(name: str, longest: int) -> Destination:
    """Returns the queue of this name. Raises ClientError if it is a wildcard, a list or no ordinary queue."""
    queue = _parse_one(f"/amq/queue/{name}", _Reading(longest)).destination
    if queue.kind is not Kind.QUEUE or "," in name or not Pattern(queue).is_literal:
        raise ClientError(f"{quoted(name)} is not the name of a queue")
    return queue


def _prefix_of(text: str) -> str:
    return next((prefix for prefix in _ALL_PREFIXES if text.startswith(prefix)), "")


def _parse_one(text: str, reading: _Reading) -> Address:
    """Reads one destination. Raises ClientError."""
    prefix = _prefix_of(text)
    if reading.checks_prefix and not prefix and text.startswith("/"):
        raise ClientError(
            f"the destination {quoted(text)} is unknown; use a prefix such as /queue/ or /topic/, and a name"
        )
    name = text.removeprefix(prefix)
    if reading.has_options and prefix not in _RABBITMQ_PREFIXES:
        name = name.partition("?")[0]
    if not name:
        raise ClientError(f"the destination {quoted(text)} has no name")
    if len(name) > reading.longest:
        raise ClientError(f"the destination's name is over {reading.longest} characters (max_name_length)")
    if _CONTROL_CHARACTER.search(name):
        raise ClientError(f"the destination {quoted(text)} holds a control character")
    kind = prefix or reading.routing
    if reading.routing and prefix in _ROUTING_TYPES.values() and prefix != reading.routing:
        raise ClientError(
            f"the routing type contradicts {quoted(text)}; leave it out, or use {reading.routing}"
        )
    address, _, queue = name.partition(_QUALIFIER)
    if address and queue and (not prefix or (reading.qualifies_all and prefix in _ROUTING_TYPES.values())):
        if kind == "/queue/" or (queue == address and not kind):  # An address's queues share its messages.
            return Address(queue_named(address), "/queue/")
        if not Pattern(queue_named(name)).is_literal:
            raise ClientError(f"{quoted(text)} would be a wildcard of queues; use a durable subscription")
        return Address(queue_named(name), "/queue/", collects=topic_named(address))
    destination = _ALL_PREFIXES.get(kind, queue_named)(name)
    if reading.hash_is_the_rest and destination.kind is Kind.QUEUE:
        destination = destination._replace(name=_LAST_HASH.sub(THE_REST, name))
    return Address(destination, kind)


@lru_cache(maxsize=1024)
def _parse(text: str, reading: _Reading) -> tuple[Address, ...]:
    """Reads a destination header, which is *composite* if it lists several with commas between."""
    parts = text.partition(OPTIONS)[0].split(",")
    if len(parts) > _MOST_PARTS:
        raise ClientError(f"a composite destination may have {_MOST_PARTS} parts")
    return tuple(_parse_one(part.strip(), reading) for part in parts)


class Resolved(NamedTuple):
    """What a destination header means.

    The three fields after `destinations` are what its spelling declares, as in a `Declaration`.
    """

    destinations: tuple[Destination, ...]
    collects: Destination | None = None
    declares_alias: bool = False
    unless_alias: ClientError | None = None
    exchanges: Exchanges = exchange.BUILT_IN  # The frame's other headers may name these.
    durable: Durable | None = None  # The queue's name is that of this subscription, which is read instead.

    def as_alias(self, refusal: ClientError) -> "Resolved":
        """Takes a queue's name for that of a stream, on condition that Redis finds it to be an alias."""
        match self.destinations:
            case (Destination(Kind.QUEUE, name) as queue,) if Pattern(queue).is_literal and not self.collects:
                stream = Destination(Kind.STREAM, name)
                return Resolved((stream,), unless_alias=refusal, exchanges=self.exchanges)
        return self


class Addresses:
    """Reads the destination headers of one connection.

    A queue's name that stands for a stream is left as it is, since Redis follows it.
    """

    def __init__(
        self, settings: Settings, token: Callable[[], str], bindings: Bindings | None = None
    ) -> None:
        """`token` gives the connection's secret for temporary names.

        With no `bindings`, names mean only what they spell.
        """
        self._dialect = dialect = dialect_of(settings)
        self._usual = _Reading(
            settings.max_name_length,
            has_options=not dialect.is_rabbitmq,
            qualifies_all=dialect.is_artemis,
            hash_is_the_rest=dialect.is_artemis,
            checks_prefix=dialect.is_rabbitmq,
        )
        self._multicast = _topics_in(settings.multicast_addresses)
        self._token = token
        self._bindings = bindings
        # The connection is making these addresses and named durable subscriptions, and the node's bindings do
        # not have them yet.
        self.being_bound: list[Destination] = []

    def read(self, text: str) -> tuple[Destination, ...]:
        """Returns the destinations that a text spells, whatever the headers and the bindings say."""
        found = (self._own(each.destination) for each in _parse(text, self._usual))
        return tuple(dict.fromkeys(self._at_known_exchange(each, is_send=True) for each in found))

    def _at_known_exchange(self, destination: Destination, *, is_send: bool) -> Destination:
        """Refuses an exchange that is not defined, and gives a subscriber's key the meaning of its type."""
        if destination.kind is not Kind.EXCHANGE or not self._bindings:
            return destination
        binding = exchange.binding_for(destination, self._bindings.exchanges)
        return destination if is_send else binding

    def _own(self, destination: Destination) -> Destination:
        """Puts the connection's token into the name of a temporary destination of its own."""
        kind, name = destination
        if kind in _TEMPORARY and name.startswith(_OWN):
            return Destination(kind, self._token() + name)
        return destination

    def resolve(
        self,
        text: str,
        headers: Mapping[str, str] = _NO_HEADERS,
        *,
        is_glob: bool = False,
        is_send: bool = False,
    ) -> Resolved:
        """Returns what a destination header means, given the frame's other headers and the bindings.

        With `is_glob`, as for a broadcast, a `?` is part of the name.
        """
        reading, queue_type = self._usual, optional(headers, "x-queue-type") or "classic"
        # Any value but ANYCAST and MULTICAST is an application's own, and is ignored.
        if routing := first_of(headers, "destination-type", "subscription-type"):
            reading = reading._replace(routing=_ROUTING_TYPES.get(routing.upper(), ""))
        if queue_type not in ("classic", "quorum", "stream"):
            raise ClientError(f"x-queue-type must be classic, quorum or stream, not {quoted(queue_type)}")
        addresses = _parse(text, reading._replace(has_options=False) if is_glob else reading)
        declares_alias = queue_type == "stream" and any(
            each.destination.kind is Kind.QUEUE for each in addresses
        )
        if queue_type == "stream":
            addresses = tuple(map(_as_stream, addresses))
        collects = next(filter(None, (each.collects for each in addresses)), None)
        if (collects or declares_alias) and len(addresses) > 1:
            raise ClientError("a composite destination cannot declare a stream, or a queue of an address")
        found = (self._own(self._as_bound(each)) for each in addresses)
        destinations = tuple(dict.fromkeys(self._at_known_exchange(each, is_send=is_send) for each in found))
        exchanges = self._bindings.exchanges if self._bindings else {}
        return Resolved(destinations, collects, declares_alias, exchanges=exchanges)

    def _durable_at(self, address: Address) -> Durable | None:
        """Returns the subscription that was made with an /amq/queue/ name as its `x-queue-name`, if any."""
        if not self._bindings or address.prefix != "/amq/queue/":
            return None
        for is_transient in False, True:
            durable = Durable.named(address.destination.name, is_transient=is_transient)
            if durable.queue in self.being_bound or self._bindings.topics_of(durable.queue):
                return durable
        return None

    def _as_bound(self, address: Address) -> Destination:
        """Returns what an address means given the bindings.

        A bare name means a topic if it is among `multicast_addresses`, or if queues collect that address, as
        in Artemis. An /amq/queue/ name that belongs to a durable subscription is refused.
        """
        destination, bindings = address.destination, self._bindings
        if not bindings or destination.kind is not Kind.QUEUE:
            return destination
        if self._durable_at(address):
            raise ClientError(
                f"{quoted(destination.name)} is a durable subscription, which can only be subscribed to, "
                "and only by itself; send to its topic"
            )
        if not address.prefix:
            topic = topic_named(destination.name)
            if topic in self.being_bound or bindings.has_collector(topic, topic.name + _QUALIFIER):
                return topic
            if any(each.matches(topic) for each in self._multicast):
                return topic
        return destination

    def to_send_to(
        self, text: str, headers: Mapping[str, str] = _NO_HEADERS, *, is_glob: bool = False
    ) -> Resolved:
        """Resolves the destination of a SEND."""
        resolved = self.resolve(text, headers, is_glob=is_glob, is_send=True)
        check_not_advisory(resolved.destinations)
        if optional(headers, "x-max-age"):
            resolved = resolved.as_alias(ClientError(ONLY_FOR_STREAMS["x-max-age"]))
        # A message for one queue of an address does not make that queue collect the address.
        return resolved._replace(collects=None) if resolved.collects else resolved

    def to_subscribe_to(self, text: str, headers: Mapping[str, str]) -> Resolved:
        """Resolves the destination of a SUBSCRIBE, and refuses one that this connection cannot read."""
        first, *others = _parse(text, self._usual)
        if not others and (durable := self._durable_at(first)):
            exchanges = self._bindings.exchanges if self._bindings else {}
            return Resolved((first.destination,), exchanges=exchanges, durable=durable)
        resolved = self.resolve(text, headers)
        for kind, name in resolved.destinations:
            if kind is Kind.STATISTICS:
                raise ClientError("statistics are asked for with a SEND, and come to its reply-to")
            if kind in _TEMPORARY and not name.startswith(self._token() + "."):
                raise ClientError("a temporary destination can be read only by the connection that made it")
        for queue in resolved.destinations:
            if (prefix := prefix_that_fits(queue)) and self._bindings and not self._bindings.topics_of(queue):
                _warn_of_prefix(queue, prefix)
        for header, refusal in ONLY_FOR_STREAMS.items():
            if optional(headers, header):
                return resolved.as_alias(ClientError(refusal))
        return resolved

    def for_others(self, reply_to: str) -> str | None:
        """Returns how other connections are to spell a `reply-to`, or None if it is not temporary."""
        if not reply_to.strip().startswith(
            ("/temp-queue/", "/temp-topic/", "temp-queue://", "temp-topic://")
        ):
            return None
        is_rabbit = self._dialect.replies_subscribe
        return ",".join(
            f"/reply-queue/{each.name}" if is_rabbit and each.kind is Kind.TEMP_QUEUE else str(each)
            for each in self.read(reply_to)
        )


@lru_cache(maxsize=1024)  # The cache keeps a client that reconnects from filling the log.
def _warn_of_prefix(queue: Destination, prefix: str) -> None:
    log.warning(
        "a queue that is named like a virtual topic's collects nothing",
        queue=str(queue),
        cause=f'its name needs the setting virtual_topic_prefix = "{prefix}"',
    )


@cache
def _topics_in(names: tuple[str, ...]) -> tuple[Pattern, ...]:
    return tuple(Pattern(topic_named(name.removeprefix("/topic/"))) for name in names)


def _as_stream(address: Address) -> Address:
    """Returns the stream that an address means when the frame has `x-queue-type:stream`."""
    kind, name = address.destination
    if kind is Kind.QUEUE:
        return Address(Destination(Kind.STREAM, name), address.prefix)
    if kind is not Kind.STREAM:
        raise ClientError("x-queue-type:stream needs a /queue/ or /stream/ destination")
    return address


def check_not_advisory(destinations: tuple[Destination, ...]) -> tuple[Destination, ...]:
    if any(destination.kind is Kind.ADVISORY for destination in destinations):
        raise ClientError("only the broker sends advisories")
    return destinations


def spell(source: Destination, subscribed_to: str) -> str:
    """Spells one of the sources of a wildcard or composite as its subscriber knows it.

    A queue has the prefix, if any, of the part of `subscribed_to` that it fits. A temporary destination is
    without its token.
    """
    if source.kind in _TEMPORARY:
        return _TEMPORARY[source.kind] + source.name.partition(".")[2]
    if source.kind is Kind.QUEUE:
        for pattern, prefix in _unusual_prefixes(subscribed_to):
            if pattern.matches(source):
                return prefix + source.name
    return str(source)


def is_bare(text: str) -> bool:
    """Whether no part of a destination header has a prefix."""
    return not any(_prefix_of(part.strip()) for part in text.partition(OPTIONS)[0].split(","))


@lru_cache(maxsize=1024)
def _unusual_prefixes(text: str) -> tuple[tuple[Pattern, str], ...]:
    """Returns the parts of a valid destination header that are not spelt with /queue/, and their prefixes."""
    parts = (part.strip() for part in text.partition(OPTIONS)[0].split(","))
    return tuple(
        (Pattern(queue_named(_LAST_HASH.sub(THE_REST, part.removeprefix(prefix).partition("?")[0]))), prefix)
        for part in parts
        if _ALL_PREFIXES.get(prefix := _prefix_of(part), queue_named) is queue_named and prefix != "/queue/"
    )
