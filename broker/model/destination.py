"""Where a message goes."""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    QUEUE = "queue"
    TOPIC = "topic"
    STREAM = "stream"
    EXCHANGE = "exchange"  # a topic that is known only by its whole name, which no wildcard matches
    # A temporary name begins with its connection's secret token and a dot.
    TEMP_QUEUE = "remote-temp-queue"
    TEMP_TOPIC = "remote-temp-topic"
    # Clients spell these two as a topic and a queue. Apart, they match no ordinary wildcard.
    ADVISORY = "advisory"
    STATISTICS = "statistics"
    # Queues that clients cannot name.
    DURABLE = "durable"
    GROUP = "group"  # of a stream
    SYSTEM = "system"

    @property
    def is_stored(self) -> bool:
        """It is a queue of some sort, with ready and pending lists."""
        return self in _STORED

    @property
    def is_temporary(self) -> bool:
        return self in (Kind.TEMP_QUEUE, Kind.TEMP_TOPIC)

    @property
    def is_topic(self) -> bool:
        return self in _TOPICS


_STORED = frozenset({Kind.QUEUE, Kind.TEMP_QUEUE, Kind.DURABLE, Kind.GROUP, Kind.SYSTEM})
_TOPICS = frozenset({Kind.TOPIC, Kind.EXCHANGE, Kind.TEMP_TOPIC, Kind.ADVISORY})
_SPELT_AS = {Kind.ADVISORY: Kind.TOPIC, Kind.STATISTICS: Kind.QUEUE}
_NO_GROUP = ("", "*", ">")

ADVISORY_PREFIX = "ActiveMQ.Advisory."
STATISTICS_PREFIX = "ActiveMQ.Statistics."


class Destination(NamedTuple):
    kind: Kind
    name: str

    def __str__(self) -> str:
        if self.kind is Kind.GROUP:
            return str(stream_and_group(self)[0])
        return f"/{_SPELT_AS.get(self.kind, self.kind)}/{self.name}"

    @property
    def path(self) -> str:
        """A spelling for the broker's own use, from which `at` gets it back."""
        return f"{self.kind}/{self.name}"

    @staticmethod
    def at(path: str) -> "Destination":
        kind, _, name = path.partition("/")
        return Destination(Kind(kind), name)


ARCHIVE_FEED = Destination(Kind.SYSTEM, "archive")


def queue_named(name: str) -> Destination:
    return Destination(Kind.STATISTICS if name.startswith(STATISTICS_PREFIX) else Kind.QUEUE, name)


def topic_named(name: str) -> Destination:
    return Destination(Kind.ADVISORY if name.startswith(ADVISORY_PREFIX) else Kind.TOPIC, name)


def group_of(stream: Destination, group: str) -> Destination:
    return Destination(Kind.GROUP, f"{stream.name}\n{group}")  # a stream's name has no control characters


def stream_and_group(destination: Destination) -> tuple[Destination, str]:
    """For a stream itself, the group is empty."""
    name, _, group = destination.name.partition("\n")
    return Destination(Kind.STREAM, name), group


def virtual_topic_of(queue: Destination) -> Destination | None:
    """The topic, or pattern of topics, that a queue named Consumer.<group>.VirtualTopic.<name> collects."""
    match queue.name.split(".", 3):
        case ["Consumer", group, "VirtualTopic", rest] if queue.kind is Kind.QUEUE and group not in _NO_GROUP:
            return Destination(Kind.TOPIC, f"VirtualTopic.{rest}")
    return None
