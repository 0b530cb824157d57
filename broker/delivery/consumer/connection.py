"""What this layer needs of a connection."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

from broker.model.destination import Destination
from broker.model.envelope import Envelope


class Shared(list[Envelope]):
    """Messages that go to many subscribers, with the work that is the same for all."""

    @cached_property
    def headers(self) -> list[dict[str, str]]:
        return [message.all_headers() for message in self]

    @cached_property
    def rendered(self) -> dict[object, list[bytes]]:
        """For sinks to keep their encodings in."""
        return {}


class Sink(Protocol):
    """Where one subscription's messages go."""

    def deliver(self, source: Destination, envelopes: Sequence[Envelope], tokens: Sequence[str]) -> None:
        """Each token names a delivery in ACK and NACK. There are none in `auto` mode."""

    def end_of_browsing(self) -> None: ...

    def close(self) -> None:
        """The subscription has stopped, and holds nothing."""


class Connection(Protocol):
    def flush(self) -> None:
        """Write the receipts that are due and the messages delivered since the last call."""

    def annotate(self, frame: int, headers: dict[str, str]) -> None:
        """Add to the receipt of the frame with this number, if it asked for one."""

    def fail(self, reason: str, frame: int | None = None) -> None:
        """End the connection with an error. No frame from this number on is known to have counted."""

    def memory(self) -> int:
        """Roughly the bytes that it takes up."""


class Outflow:
    """Whether a connection has enough to write, which all its subscriptions look at."""

    congested = False


class InternalConsumer:
    """The connection and sink of one of the broker's own consumers, which neither writes nor browses."""

    def flush(self) -> None: ...

    def annotate(self, frame: int, headers: dict[str, str]) -> None: ...

    def memory(self) -> int:
        return 0

    def end_of_browsing(self) -> None: ...

    def close(self) -> None: ...
