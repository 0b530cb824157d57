"""Where a dead letter came from, and how it looks when it goes back."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from broker.admin.operations.names import address_of
from broker.delivery.publishing.bindings import Bindings
from broker.model import envelope
from broker.model.destination import Destination, Kind
from broker.model.envelope import Envelope
from broker.model.message import Flag, flags_for
from broker.store import Move

REASON_HEADER, DEATH_HEADER = "dlqDeliveryFailureCause", "dead-lettered-at"
_OF_THE_DEAD = ("original-destination", "original-queue", "originalExpiration", REASON_HEADER, DEATH_HEADER)


def named_origin(headers: Mapping[str, str]) -> Destination | None:
    """What the headers say, which anyone may have written."""
    if path := headers.get("original-queue"):
        with contextlib.suppress(ValueError):
            return Destination.at(path)
    shown = headers.get("original-destination", "")
    for kind in (Kind.QUEUE, Kind.TOPIC):
        for prefix in (f"/{kind}/", f"{kind}://"):
            if shown.startswith(prefix) and shown != prefix:
                return Destination(kind, shown.removeprefix(prefix))
    return None


def cause_of(headers: Mapping[str, str]) -> tuple[str, str]:
    """The address of its origin, and the reason. Either may be empty."""
    origin = named_origin(headers)
    shown = "" if not origin else f"/{origin.kind}/" if origin.kind.is_temporary else address_of(origin)
    return shown, headers.get(REASON_HEADER, "")


@dataclass(slots=True)
class DeadLetters:
    """Those with one origin and reason."""

    origin: str
    reason: str
    count: int = 0
    retryable: int = 0
    first_died: int | None = None  # ms since 1970
    last_died: int | None = None

    def add(self, died: str, *, is_retryable: bool) -> None:
        self.count += 1
        self.retryable += is_retryable
        if died.isascii() and died.isdigit() and len(died) < 16:
            self.first_died = min(self.first_died or int(died), int(died))
            self.last_died = max(self.last_died or 0, int(died))


def origin_of(stored: Envelope, bindings: Bindings) -> Destination | None:
    """Where a dead letter can be sent back to. One that a client sent here has no such place."""
    origin = named_origin(stored.headers()) if stored.flags & Flag.DEAD else None
    if not origin or not origin.kind.is_stored or origin.kind.is_temporary:
        return None
    return None if origin.kind is Kind.DURABLE and not bindings.topics_of(origin) else origin


def revival(stored: Envelope, bindings: Bindings) -> Move | None:
    if not (origin := origin_of(stored, bindings)):
        return None
    message = stored.message()
    headers = {name: value for name, value in message.headers.items() if name not in _OF_THE_DEAD}
    if origin.kind is Kind.DURABLE:
        headers["destination"] = message.headers.get("original-destination", "")
    return Move(origin, envelope.pack(replace(message, headers=headers, flags=flags_for(headers)), stored.id))
