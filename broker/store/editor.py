"""Removes and moves stored messages, a slice at a time. Each slice is atomic, so stopping loses nothing."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple

from broker.config import Policies
from broker.model.destination import Destination
from broker.model.errors import ClientError, Conflict
from broker.store import envelope
from broker.store.batch import Batch, Op, Step
from broker.store.catalogue import Catalogue, Found, State
from broker.store.commits import Commits
from broker.store.envelope import Envelope
from broker.store.publishing import Append

_TIME_SLICE = 0.005  # seconds


class Move(NamedTuple):
    to: Destination | None  # None drops the message
    item: bytes | None = None  # if it is to change on the way


Decide = Callable[[Envelope], Move | None]  # None leaves the message where it is


class _Relocate(Step):
    portable = True

    def __init__(self, queue: Destination, moves: list[tuple[Found, Move]]) -> None:
        self.count, self.refusal = 0, b""
        self.place: Destination = queue
        self._moves = moves

    def sequels(self, policies: Policies) -> list[Step]:
        moves = ((move.to, move.item or found.envelope.item) for found, move in self._moves)
        return [Append(queue, [item], 0, {}) for queue, item in moves if queue]

    def encode(self, batch: Batch) -> list[Op]:
        picks = []
        for found, move in self._moves:
            pick: Op = {**envelope.pick(found.envelope.item), **found.place}
            if move.to:
                pick["to"] = batch.queue(move.to)
            if move.item:  # it takes the original's room, so a full Redis need not refuse it
                pick["item"] = batch.payloads([move.item], stored=False)["first"]
            picks.append(pick)
        op: Op = {"op": "relocate", "queue": batch.queue(self.place)}
        if "due" in picks[0]:
            return [op | {"delayed": picks}]
        first, last = picks[0], picks[-1]
        bounds = {
            "rank": first["rank"],
            "shift": first["shift"],
            "first": first["position"],
            "last": last["position"],
        }
        return [op | {"window": {**bounds, "picks": picks}}]

    def finish(self, results: Sequence[Any]) -> None:
        self.count, self.refusal = results[0]


async def _decide_on(page: list[Found], decide: Decide) -> list[tuple[Found, Move]]:
    """A selector can be slow, and others are waiting."""
    moves, deadline = [], time.monotonic() + _TIME_SLICE
    for found in page:
        if move := decide(found.envelope):
            moves.append((found, move))
        if time.monotonic() > deadline:
            await asyncio.sleep(0)
            deadline = time.monotonic() + _TIME_SLICE
    return moves


class Editor:
    """Each generator yields how many messages a slice dealt with. Pending messages are left alone."""

    def __init__(self, commits: Commits, catalogue: Catalogue) -> None:
        self._commits = commits
        self._catalogue = catalogue

    async def purge(self, queue: Destination) -> AsyncIterator[int]:
        """What is sent meanwhile stays."""
        (figures,) = await self._catalogue.figures([queue])
        _, lists = await self._commits.call("outline", queue=queue)
        for rank, _, end in lists:
            while dropped := await self._commits.call("purge", queue=queue, rank=rank, to=end):
                yield dropped
        left = figures.delayed
        while left > 0 and (dropped := await self._commits.call("purge", queue=queue, most=left)):
            left -= dropped
            yield dropped

    async def relocate(
        self, queue: Destination, states: Sequence[State], decide: Decide
    ) -> AsyncIterator[int]:
        for state in states:
            async for page in self._catalogue.find(queue, state):
                moves = await _decide_on(page, decide)
                at_once = len(moves)
                while moves:
                    step = _Relocate(queue, moves[:at_once])
                    try:
                        await self._commits.perform(step)
                    except ClientError as error:  # a queue in another slot takes all of a slice or none
                        if at_once == 1:
                            raise Conflict(str(error)) from None
                        at_once //= 2
                        continue
                    yield step.count
                    if step.refusal:
                        raise Conflict(step.refusal.decode(errors="replace"))
                    # A slice of a ready list ends at a message that has gone meanwhile.
                    moves = moves[min(step.count + 1, at_once) if state is State.READY else at_once :]
