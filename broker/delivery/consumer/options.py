"""What a subscriber asks for, in the broker's own terms."""

from dataclasses import dataclass, replace
from enum import StrEnum
from urllib.parse import quote

from broker.delivery.selector import Selector
from broker.model.declaration import Declaration
from broker.model.destination import Destination, Kind
from broker.model.fate import RetryRule


class AckMode(StrEnum):
    AUTO = "auto"
    CUMULATIVE = "client"
    INDIVIDUAL = "client-individual"


@dataclass(frozen=True, slots=True)
class Durable:
    """A subscription that collects while nobody is connected."""

    queue: Destination
    shared: bool  # Several consumers may use it at once, and it may have several topics.
    is_transient: bool = False  # It goes with its last consumer.

    @property
    def is_named(self) -> bool:
        """Whether it has a name that RabbitMQ's clients would take for a queue's."""
        return self.queue.name.startswith(("shared/", "transient/"))

    @staticmethod
    def of_client(client_id: str, name: str) -> "Durable":
        return Durable(_durable_queue("client", client_id, name), shared=False)

    @staticmethod
    def of_topic(topic: str, subscription_id: str) -> "Durable":
        return Durable(_durable_queue("id", subscription_id, topic), shared=True)

    @staticmethod
    def named(name: str, *, is_transient: bool = False) -> "Durable":
        """Returns a shared one. If it is transient, it differs from a lasting one of the same name."""
        return Durable(_durable_queue("transient" if is_transient else "shared", name), True, is_transient)


def _durable_queue(*parts: str) -> Destination:
    return Destination(Kind.DURABLE, "/".join(quote(part, safe=" :@") for part in parts))


@dataclass(frozen=True, slots=True)
class SubscriptionOptions:
    """All that a SUBSCRIBE asks for, whichever dialect it was written in."""

    destinations: tuple[Destination, ...]
    ack: AckMode
    prefetch: int
    prefetch_size: int | None = None  # This is in bytes, if it asks for less than the broker's.
    redelivery_delay_ms: int | None = None
    max_redeliveries: int | None = None
    selector_text: str = ""
    selector: Selector | None = None
    exclusive: bool = False
    priority: int = 0
    no_local: bool = False
    retroactive: bool = False
    durable: Durable | None = None
    keeps_backlog: bool = False  # It would rather be refused than have its durable subscription start afresh.
    ack_timeout_ms: int | None = None
    declaration: Declaration | None = None  # This is for its queues.
    group: str = ""  # This is its group among a stream's consumers.
    # It begins a stream after an entry id, at an entry's number, or at "next" or "last".
    after: str = "next"
    browser: bool = False
    since: int = 0  # A browser begins at this time, in ms since 1970.
    limit: int | None = None  # A browser shows no more than this.

    @property
    def size(self) -> int:
        """Roughly the memory that a subscription takes. A selector's closures far outweigh its text."""
        return 2048 * len(self.destinations) + 128 * len(self.selector_text)

    def collects_as(self, other: "SubscriptionOptions") -> bool:
        """Whether both take the same messages. If not, a durable that changes between them starts afresh."""
        return (
            set(self.destinations) == set(other.destinations)
            and self.selector_text == other.selector_text
            and self.no_local == other.no_local
        )

    def adjust(self, rule: RetryRule) -> RetryRule:
        """Returns a queue's rule with this subscriber's overrides."""
        if self.redelivery_delay_ms is not None:
            rule = replace(rule, first_delay_ms=self.redelivery_delay_ms, is_delay_set=True)
        if self.max_redeliveries is not None:
            rule = replace(rule, max_redeliveries=self.max_redeliveries)
        return rule
