"""The steps that hand messages to consumers. See lua/steps/claim.lua and choose.lua."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from broker.model.destination import Destination
from broker.store import envelope
from broker.store.batch import Batch, Op, Step
from broker.store.pending import PendingList

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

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
    portions: list[Items]


class Taken(NamedTuple):
    portions: list[Items]
    order: list[int]  # each message's taker, counting from 1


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
    head: bytes
    taker: int


class Question(Protocol[T_co]):
    def arguments(self, batch: Batch) -> Op: ...

    def read(self, *results: Any) -> T_co: ...


class Request(Step, Generic[T]):
    """Asks one question of one queue, and posts the node's wants."""

    def __init__(
        self,
        queue: Destination,
        want: Want,
        question: Question[T],
        on_answer: Callable[[Standing, T], None],
        on_refused: Callable[[str], None],
    ) -> None:
        self._queue = queue
        self._want = want
        self._question = question
        self._on_answer = on_answer
        self._on_refused = on_refused

    def encode(self, batch: Batch) -> list[Op]:
        op = self._question.arguments(batch)
        op["queue"], op["want"] = batch.queue(self._queue), [*self._want]
        return [op]

    def finish(self, results: Sequence[Any]) -> None:
        standing, *rest = results[0]
        self._on_answer(Standing(*standing), self._question.read(*rest))

    def refused(self, reason: str) -> None:
        self._on_refused(reason)


@dataclass(slots=True)
class Claim:
    takers: list[Taker]
    most: int
    size: int
    direct: bool  # what the same batch sends may bypass the ready list
    _batch: Batch = field(init=False)

    def arguments(self, batch: Batch) -> Op:
        self._batch = batch
        takers = _takers(self.takers, batch)
        return {"op": "claim", "count": self.most, "size": self.size, "direct": self.direct, "takers": takers}

    def read(self, *results: Any) -> Claimed:
        left, withheld, met_group, portions = results
        for portion in portions:
            sent: list[bytes] = []
            while portion and isinstance(portion, list) and isinstance(portion[-1], list):
                sent[:0] = self._batch.sent(*portion.pop())
            if sent:
                portion += sent
        return Claimed(left, withheld, bool(met_group), portions)


class Peek(NamedTuple):
    bookmarks: dict[int, int]
    rewinds: int
    most: int

    def arguments(self, batch: Batch) -> Op:
        by_rank = [self.bookmarks.get(rank, False) for rank in range(10)]
        return {"op": "peek", "bookmarks": by_rank, "rewinds": self.rewinds, "count": self.most}

    def read(self, *results: Any) -> Peeked:
        share, rewinds, more, windows = results
        return Peeked(share, rewinds, bool(more), [Window(*window) for window in windows])


class Take(NamedTuple):
    takers: list[Taker]
    picks: list[Pick]
    rewinds: int

    def arguments(self, batch: Batch) -> Op:
        windows: dict[int, dict[str, Any]] = {}
        for window, position, head, taker in self.picks:
            new = {"rank": window.rank, "shift": window.shift, "first": position, "picks": []}
            entry = windows.setdefault(window.rank, new)
            entry["last"] = position
            entry["picks"].append({**envelope.pick(head), "position": position, "taker": taker + 1})
        takers = _takers(self.takers, batch)
        return {"op": "take", "rewinds": self.rewinds, "takers": takers, "windows": [*windows.values()]}

    def read(self, *results: Any) -> Taken:
        return Taken(*results)


def _takers(takers: list[Taker], batch: Batch) -> list[Op]:
    return [
        {
            "holder": pending.holder,
            "pending": batch.pending(pending.queue, pending.holder),
            "count": most,
            "size": size,
        }
        for pending, most, size in takers
    ]
