"""Works out where a dead letter came from, and how it looks when it goes back."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from broker.admin.operations.names import address_of
from broker.delivery.publishing.bindings import Bindings
from broker.model.dead_letter_route import TRAIL_HEADER, UNROUTED_HEADER
from broker.model.destination import Destination, Kind, stream_and_group
from broker.model.envelope import Envelope
from broker.model.message import Flag, damage_flag, flags_for
from broker.store import Catalogue, Move

REASON_HEADER, DEATH_HEADER = "dlqDeliveryFailureCause", "dead-lettered-at"
DEAD_LETTER_HEADERS = (
    "original-destination",
    "original-queue",
    "originalExpiration",
    REASON_HEADER,
    DEATH_HEADER,
    TRAIL_HEADER,
    UNROUTED_HEADER,
)


def named_origin(headers: Mapping[str, str]) -> Destination | None:
    """Returns the origin that the headers name, if any. Anyone may have written them."""
    if path := headers.get("original-queue"):
        with contextlib.suppress(ValueError):
            return Destination.at(path)
    shown = headers.get("original-destination", "")
    for kind in (Kind.QUEUE, Kind.TOPIC):
        for prefix in (f"/{kind}/", f"{kind}://"):
            if shown.startswith(prefix) and shown != prefix:
                return Destination(kind, shown.removeprefix(prefix))
    return None


def true_origin(stored: Envelope) -> Destination | None:
    """Returns the origin of a message that the broker itself has dead-lettered."""
    return named_origin(stored.headers()) if stored.flags & Flag.DEAD else None


def revived(dead: Envelope, origin: Destination) -> bytes:
    """Returns the envelope with which a dead letter goes back to its origin, as a live message."""
    before = dead.headers()
    headers = {name: value for name, value in before.items() if name not in DEAD_LETTER_HEADERS}
    headers.pop("destination", None)  # A letter that came through an exchange names that.
    if origin.kind is Kind.DURABLE:
        headers["destination"] = before.get("original-destination", "")
    return dead.repacked(headers, flags_for(headers) | damage_flag(headers, dead.body_size))


def cause_of(headers: Mapping[str, str]) -> tuple[str, str]:
    """Returns the address of a dead letter's origin, and the reason that it died. Either may be empty."""
    origin = named_origin(headers)
    if not origin:
        shown = ""
    elif origin.kind.is_temporary:  # A temporary destination's name is all that keeps it private.
        shown = f"/{origin.kind}/"
    else:
        shown = address_of(origin)
    return shown, headers.get(REASON_HEADER, "")


@dataclass(slots=True)
class DeadLetters:
    """A summary of the dead letters that have one origin and reason."""

    origin: str
    reason: str
    count: int = 0
    retryable: int = 0
    first_died: int | None = None  # ms since 1970
    last_died: int | None = None

    def add(self, died: str, *, is_retryable: bool) -> None:
        """Counts one more dead letter. `died` is its header for the time, which is ignored if malformed."""
        self.count += 1
        self.retryable += is_retryable
        if died.isascii() and died.isdigit() and len(died) < 16:
            self.first_died = min(self.first_died or int(died), int(died))
            self.last_died = max(self.last_died or 0, int(died))


class Origins:
    """Finds where dead letters can be sent back to.

    A message that a client sent to a dead-letter queue has no such place, whatever its headers say. Nor has
    one whose origin the user may not manage.
    """

    def __init__(
        self, bindings: Bindings, catalogue: Catalogue, may_manage: Callable[[Destination], bool]
    ) -> None:
        self._may_manage = may_manage
        self._bindings = bindings
        self._catalogue = catalogue
        self._group_exists: dict[Destination, bool] = {}
        self._unknown_groups: set[Destination] = set()

    def _of(self, stored: Envelope) -> Destination | None:
        """Returns the queue that a dead letter can go back to, or None.

        A stream's group counts as gone until `look_up_groups` has found it.
        """
        origin = true_origin(stored)
        if (
            not origin
            or not origin.kind.is_stored
            or origin.kind.is_temporary
            or not self._may_manage(origin)
        ):
            return None
        if origin.kind is Kind.GROUP:
            if origin not in self._group_exists:
                self._unknown_groups.add(origin)
            return origin if self._group_exists.get(origin) else None
        if origin.kind is Kind.DURABLE:
            return origin if self._bindings.topics_of(origin) else None
        return origin

    async def look_up_groups(self) -> bool:
        """Asks Redis about the groups that have been met since the last call. Returns whether any exists."""
        groups, self._unknown_groups = self._unknown_groups, set()
        for group in groups:
            stream, name = stream_and_group(group)
            self._group_exists[group] = name in (await self._catalogue.stream(stream))[1]
        return any(self._group_exists[group] for group in groups)

    async def is_retryable(self, stored: Envelope) -> bool:
        return bool(self._of(stored)) or await self.look_up_groups()

    def move_back(self, stored: Envelope) -> Move | None:
        """Returns the move that sends a dead letter back as a live message, or None if it cannot go."""
        origin = self._of(stored)
        return Move(origin, revived(stored, origin)) if origin else None
