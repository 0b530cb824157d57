"""The kinds and names of the places that a message can go to."""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    """A sort of destination. Its value is the first part of `Destination.path`."""

    QUEUE = "queue"
    TOPIC = "topic"
    STREAM = "stream"
    # The first is a topic named by an exchange and a key. The others are wildcards for those, which clients
    # spell in the same way. See exchange.py.
    EXCHANGE = "exchange"
    EXCHANGE_WILDCARD = "exchange-wildcard"
    EXCHANGE_FANOUT = "exchange-fanout"
    # A temporary name begins with its connection's secret token and a dot.
    TEMP_QUEUE = "remote-temp-queue"
    TEMP_TOPIC = "remote-temp-topic"
    # Clients spell these two as a topic and a queue. They are kinds of their own so that no ordinary wildcard
    # matches them.
    ADVISORY = "advisory"
    STATISTICS = "statistics"
    # The rest are queues that clients cannot name.
    DURABLE = "durable"
    GROUP = "group"  # A stream's group of consumers reads from this queue.
    SYSTEM = "system"

    @property
    def is_stored(self) -> bool:
        """Whether it is a queue of some sort, with ready and pending lists."""
        return self in _STORED

    @property
    def is_temporary(self) -> bool:
        return self in (Kind.TEMP_QUEUE, Kind.TEMP_TOPIC)

    @property
    def is_topic(self) -> bool:
        return self in TOPICS


_STORED = frozenset({Kind.QUEUE, Kind.TEMP_QUEUE, Kind.DURABLE, Kind.GROUP, Kind.SYSTEM})
EXCHANGES = frozenset({Kind.EXCHANGE, Kind.EXCHANGE_WILDCARD, Kind.EXCHANGE_FANOUT})
TOPICS = frozenset({Kind.TOPIC, Kind.TEMP_TOPIC, Kind.ADVISORY, *EXCHANGES})
_SPELT_AS = {Kind.ADVISORY: Kind.TOPIC, Kind.STATISTICS: Kind.QUEUE} | dict.fromkeys(EXCHANGES, Kind.EXCHANGE)
_NO_GROUP = ("", "*", ">")

SHARED_DEAD_LETTERS = "ActiveMQ.DLQ"
ADVISORY_PREFIX = "ActiveMQ.Advisory."
STATISTICS_PREFIX = "ActiveMQ.Statistics."
VIRTUAL_TOPIC = "VirtualTopic"  # This is the first segment of a virtual topic's name.
_virtual_lead = ["Consumer", "*", VIRTUAL_TOPIC]


class Destination(NamedTuple):
    """A queue, topic or stream, or a wildcard for several. `str` spells it as clients do."""

    kind: Kind
    name: str

    def __str__(self) -> str:
        if self.kind is Kind.GROUP:
            return str(stream_and_group(self)[0])
        return f"/{_SPELT_AS.get(self.kind, self.kind)}/{self.name}"

    @property
    def path(self) -> str:
        """The spelling for the broker's own use, which `at` reads back. Unlike `str`, it keeps the kind."""
        return f"{self.kind}/{self.name}"

    @staticmethod
    def at(path: str) -> "Destination":
        kind, _, name = path.partition("/")
        return Destination(Kind(kind), name)


ARCHIVE_FEED = Destination(Kind.SYSTEM, "archive")


def queue_named(name: str) -> Destination:
    """Returns what a client means by a queue of this name, which may be a request for statistics."""
    return Destination(Kind.STATISTICS if name.startswith(STATISTICS_PREFIX) else Kind.QUEUE, name)


def topic_named(name: str) -> Destination:
    """Returns what a client means by a topic of this name, which may be an advisory topic."""
    return Destination(Kind.ADVISORY if name.startswith(ADVISORY_PREFIX) else Kind.TOPIC, name)


def group_of(stream: Destination, group: str) -> Destination:
    """Returns the queue through which a group reads a stream."""
    # A stream's name has no control characters, so a line end can separate the two.
    return Destination(Kind.GROUP, f"{stream.name}\n{group}")


def stream_and_group(destination: Destination) -> tuple[Destination, str]:
    """Undoes `group_of`. Given a stream itself, it returns an empty name for the group."""
    name, _, group = destination.name.partition("\n")
    return Destination(Kind.STREAM, name), group


def set_virtual_topic_prefix(prefix: str) -> None:
    """Takes the setting of that name, as a node starts.

    It is kept here because it is part of what a queue's name means, which every layer works out for itself.
    """
    _virtual_lead[:] = f"{prefix}{VIRTUAL_TOPIC}".split(".")


def virtual_lead() -> list[str]:
    """Returns the first segments of the name of a virtual topic's queue, with `*` for those of its group."""
    return _virtual_lead


def virtual_topic_of(queue: Destination) -> Destination | None:
    """Returns the topic or wildcard that a queue with a name like Consumer.<group>.VirtualTopic.t collects.

    Any other destination gives None.
    """
    *lead, rest = queue.name.split(".", len(_virtual_lead))
    if queue.kind is not Kind.QUEUE or len(lead) != len(_virtual_lead):
        return None
    for found, wanted in zip(lead, _virtual_lead, strict=True):
        if found in _NO_GROUP or wanted not in (found, "*"):
            return None
    return Destination(Kind.TOPIC, f"{VIRTUAL_TOPIC}.{rest}")


def prefix_that_fits(queue: Destination) -> str | None:
    """Returns the `virtual_topic_prefix` that a queue's name seems to expect, if that is not in force."""
    prefix, found, _ = queue.name.partition(f".{VIRTUAL_TOPIC}.")
    first, *group = prefix.split(".")
    is_alike = found and first in ("Consumer", _virtual_lead[0]) and set(group).isdisjoint(_NO_GROUP)
    if queue.kind is not Kind.QUEUE or not is_alike or virtual_topic_of(queue):
        return None
    return f"{first}.{'*.' * len(group)}"
