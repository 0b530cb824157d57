"""What a queue's dispatcher asks of a batch, and is told. See lua/claim.lua and matching.lua."""

import hashlib
from typing import Any, NamedTuple, Protocol

from broker.model import envelope
from broker.model.destination import Destination
from broker.store.ops.pending import PendingList

# What a node tells others of its consumers: weight, priority, exclusive, insist_at. See lua/fair_share.lua.
Want = tuple[int, int, int, int]
Taker = tuple[PendingList, int, int]  # It also has the most messages and bytes that it takes.
Portion = tuple[int, int, list[bytes]]  # It has the taker's index, the first one's number, and envelopes.


class Window(NamedTuple):
    """A stretch of one ready list."""

    priority: int
    shift: int  # A position plus this is a bookmark.
    put_back: int  # how many have ever been added at the front
    start: int
    at_end: bool
    heads: list[bytes]  # envelopes without their bodies
    owners: dict[int, str]  # who owns each one's group, by position


class Freed(NamedTuple):
    """A group that no longer has an owner, or an owner that no longer has groups."""

    group: bytes
    bookmark: int | None  # None of the group's messages is left before it.
    holder: str


class Seen(NamedTuple):
    rewinds: int  # It counts the additions at the front and the freeings, and anything else of the kind.
    freed: int  # the number of the latest freeing
    events: list[Freed] | None  # None if some have been forgotten.
    windows: list[Window]


class Look(NamedTuple):
    bookmarks: dict[int, int]  # by priority
    most: int
    freed: int | None  # the number of the last freeing that is known, if later ones matter


class Pick(NamedTuple):
    window: Window
    position: int
    taker: int


class Take(NamedTuple):
    picks: list[Pick]
    owners: list[str]  # each taker's name as the owner of a group
    put_back: int  # how many had been added at any front, at the look


class Claim(NamedTuple):
    want: Want
    must_post: bool  # The want is to be noted even if no other node is there.
    takers: list[Taker]
    most: int
    size: int
    direct: bool  # What the same batch sends may bypass the ready list.
    take: Take | None
    look: Look | None


class Claimed(NamedTuple):
    depth: int  # how many are still ready
    share: int  # how many of those this node may take
    contested: bool  # Other nodes consume the queue too.
    dispatched: int  # how many the queue has ever handed out
    met_group: bool  # The next message has a group, so the node has to choose who gets it.
    portions: list[Portion]
    lost: list[int]  # the takers whose pending lists Redis no longer knows
    seen: Seen | None


class Claimant(Protocol):
    queue: Destination

    def plan(self, arriving: int, most: int, size: int) -> Claim | None:
        """What to claim at the end of a batch that brings `arriving` messages. One answer follows."""

    def claimed(self, claim: Claim, answer: Claimed) -> None: ...

    def failed(self, claim: Claim, refusal: str | None) -> None:
        """Redis refused the claim, or with None, its outcome is unknown."""


def pick(seen: bytes, position: int) -> dict[str, object]:
    """What Lua finds a message again by, given its envelope or the head of that. See lua/picks.lua."""
    message_id = seen[envelope.ID].decode(errors="replace")
    digest = hashlib.sha1(seen, usedforsecurity=False).hexdigest()
    return {"id": message_id, "size": len(seen), "digest": digest, "position": position}


def encode_choice(take: Take | None, look: Look | None) -> dict[str, object]:
    op: dict[str, object] = {}
    if take:
        windows: dict[int, dict[str, Any]] = {}
        for window, position, taker in take.picks:
            new = {"rank": window.priority, "shift": window.shift, "first": position, "picks": []}
            entry = windows.setdefault(window.priority, new)
            entry["last"] = position
            entry["picks"].append(
                {**pick(window.heads[position - window.start], position), "taker": taker + 1}
            )
        op["take"] = {"windows": [*windows.values()], "owners": take.owners, "put_back": take.put_back}
    if look:
        bookmarks = [look.bookmarks.get(priority, False) for priority in range(10)]
        op["look"] = {
            "bookmarks": bookmarks,
            "count": look.most,
            "freed": look.freed is not None and look.freed,
        }
    return op


def read_seen(rewinds: int, freed: int, events: list[bytes] | int, lists: list[Any]) -> Seen:
    windows = []
    for priority, shift, put_back, start, at_end, heads, owned in lists:
        owners = {start + index: name.decode() for index, name in zip(owned[::2], owned[1::2], strict=True)}
        windows.append(Window(priority, shift, put_back, start, bool(at_end), heads, owners))
    return Seen(rewinds, freed, list(map(_read_freed, events)) if isinstance(events, list) else None, windows)


def _read_freed(event: bytes) -> Freed:
    if event.startswith(b"\n"):
        return Freed(b"", None, event[1:].decode())
    bookmark, _, group = event.partition(b" ")
    return Freed(group, int(bookmark) if bookmark else None, "")
