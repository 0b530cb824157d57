"""The steps that hand messages to consumers. See lua/steps/claim.lua and choose.lua."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from broker.model.destination import Destination
from broker.store.batch import Batch, Op, Step
from broker.store.pending import PendingList

Items = list[bytes] | int  # a taker's envelopes, or a number if its pending list is gone


class Want(NamedTuple):
    """What a node tells the others about its consumers of a queue. See lua/demand.lua."""

    weight: int = 0
    priority: int = 0
    exclusive: int = 0
    insist_at: int = -1


class Standing(NamedTuple):
    contested: bool  # other nodes consume the queue too
    dispatched: int  # how many the queue has ever handed out


class Taker(NamedTuple):
    pending: PendingList
    most: int = 0
    size: int = 0


class Claimed(NamedTuple):
    left: int  # ready, and this node may take them
    withheld: int  # ready, and left for other nodes
    met_group: bool  # the next message has a group, so it needs a choosy claim
    items: list[Items]


class Window(NamedTuple):
    """A stretch of one ready list."""

    rank: int
    shift: int  # a position plus this is a bookmark
    start: int
    heads: list[bytes]  # envelopes without their bodies; empty for another node's message


class Peeked(NamedTuple):
    share: int  # how many this node may take, or negative for any number
    rewinds: int  # when this changes, bookmarks are void
    more: bool
    windows: list[Window]


class Pick(NamedTuple):
    window: Window
    position: int
    message_id: bytes
    taker: int


class Request(Step):
    """One op on one queue. `on_result` takes the node's standing, then the op's other results."""

    def __init__(
        self,
        queue: Destination,
        want: Want,
        arguments: Callable[[Batch], Op],
        on_result: Callable[..., None],
        on_refused: Callable[[str], None],
    ) -> None:
        self._queue = queue
        self._want = want
        self._arguments = arguments
        self._on_result = on_result
        self._on_refused = on_refused

    def encode(self, batch: Batch) -> list[Op]:
        return [{"queue": batch.queue(self._queue), "want": self._want._asdict(), **self._arguments(batch)}]

    def finish(self, results: Sequence[Any]) -> None:
        standing, *rest = results[0]
        self._on_result(Standing(*standing), *rest)

    def refused(self, reason: str) -> None:
        self._on_refused(reason)


def claim(takers: list[Taker], most: int, size: int, batch: Batch) -> Op:
    """Its results make a Claimed."""
    return {"op": "claim", "count": most, "size": size, "takers": _takers(takers, batch)}


def peek(bookmarks: dict[int, int], rewinds: int, most: int, batch: Batch) -> Op:
    """Its results make a Peeked."""
    by_rank = [bookmarks.get(rank, False) for rank in range(10)]
    return {"op": "peek", "bookmarks": by_rank, "rewinds": rewinds, "count": most}


def take(takers: list[Taker], picks: list[Pick], rewinds: int, batch: Batch) -> Op:
    """Its results are each taker's Items, and each message's taker, counting from 1."""
    windows: dict[int, dict[str, Any]] = {}
    for window, position, message_id, taker in picks:
        new = {"rank": window.rank, "shift": window.shift, "first": position, "picks": []}
        entry = windows.setdefault(window.rank, new)
        entry["last"] = position
        entry["picks"].append(
            {"id": message_id.decode(errors="replace"), "position": position, "taker": taker + 1}
        )
    return {
        "op": "take",
        "rewinds": rewinds,
        "takers": _takers(takers, batch),
        "windows": [*windows.values()],
    }


def _takers(takers: list[Taker], batch: Batch) -> list[Op]:
    return [
        {**batch.pending(pending.queue, pending.holder), "count": most, "size": size}
        for pending, most, size in takers
    ]
