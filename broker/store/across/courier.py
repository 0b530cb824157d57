"""Carries the letters that one slot of a cluster has for another. See lua/post.lua.

Taking letters from their outbox and running them at their target is a crossing, so each counts once,
however many nodes try.
"""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Awaitable, Callable
from functools import partial

import orjson
import structlog

from broker.model.errors import ClientError
from broker.store.across.crossing import Crossings, FinishedByAnother, Verdict
from broker.store.across.slot_loop import LoopAt
from broker.store.batch import Batch, Op, Step
from broker.store.common import Common
from broker.store.keys import queue_of
from broker.store.steps import Atomic

log = structlog.get_logger()

Route = tuple[int, int]  # from one slot to another

_SLOWNESS_CHECK, _LONGEST_BRIEF_WAIT = 0.05, 3  # seconds
_TOO_LATE = "another node has carried them"


class _InSlot(Step):
    """A part of a crossing that has no queue to tell its slot by."""

    def __init__(self, slot: int, encode: Callable[[Batch], list[Op]]) -> None:
        self.place = slot
        self._encode = encode

    def encode(self, batch: Batch) -> list[Op]:
        return self._encode(batch)


def _receive(letters: list[bytes], batch: Batch) -> list[Op]:
    opened = (letter.partition(b" ")[2].partition(b"\n") for letter in letters)
    ops: list[Op] = []
    for label, run in itertools.groupby(opened, key=lambda letter: letter[0]):
        op, items = orjson.loads(label), [item for *_, item in run]
        if "queue" not in op:  # it is for home, and has no items
            ops += [{"op": "receive", "letter": op}] * len(items)
        elif queue := queue_of(op["queue"].partition(" ")[2].encode()):
            op.update(batch.payloads(items, stored=False), queue=batch.feed(queue))
            ops.append({"op": "receive", "letter": op})
    return ops


class Courier:
    def __init__(self, common: Common, loop_at: LoopAt, crossings: Crossings) -> None:
        self._common = common
        self._loop_at = loop_at
        self._crossings = crossings
        self._next_round: dict[Route, asyncio.Event] = {}
        self._served: set[Route] = set()
        self._held_up: set[Route] = set()

    def send_for(self, source: int, target: int, awaited: bool = False) -> Callable[[], Awaitable[None]]:
        """Returns a way to wait until the letters that are there now have been carried."""
        route = source, target
        done = self._next_round.setdefault(route, asyncio.Event())
        if route not in self._served:
            self._served.add(route)
            self._common.spawn(self._serve(route))
        return partial(self._wait, done) if awaited else partial(self._wait_briefly, done, route)

    async def _wait(self, done: asyncio.Event) -> None:
        try:
            await asyncio.wait_for(done.wait(), self._common.server.timeout)
        except TimeoutError:
            raise ClientError("the frame is recorded, and counts once Redis has another shard back") from None

    async def _wait_briefly(self, done: asyncio.Event, route: Route) -> None:
        """So that what a client was told of can be seen, without a slow shard holding that client up."""
        for _ in range(round(_LONGEST_BRIEF_WAIT / _SLOWNESS_CHECK)):
            if done.is_set() or self._common.is_slow(route[1]) or route in self._held_up:
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SLOWNESS_CHECK):
                    await done.wait()
        self._held_up.add(route)

    async def _serve(self, route: Route) -> None:
        while done := self._next_round.pop(route, None):
            left, last_trouble = math.inf, ""
            while left > 0:
                try:
                    left = await self._carry(*route, left)
                except ClientError as trouble:
                    self._held_up.add(route)
                    if str(trouble) != last_trouble:
                        log.warning("moves between slots are held up", cause=(last_trouble := str(trouble)))
                    await asyncio.sleep(1)
            self._held_up.discard(route)
            done.set()
        self._served.remove(route)

    async def _carry(self, source: int, target: int, wanted: float) -> float:
        """Carry a slice, and return how many of the wanted letters are left."""
        length, letters, under_way = await self._loop_at(source).call("letters", target=target)
        if under_way:  # they are not waited for, since their carrier may be dead
            field, lease = under_way.decode().split()
            await self._crossings.see_through(Verdict(field.partition(":")[2], source, lease), [target])
        if not letters:
            return 0
        last = letters[-1].partition(b" ")[0].decode()
        collect: Op = {"op": "collect", "target": target, "count": len(letters), "last": last}
        move = Atomic(
            [
                _InSlot(source, lambda batch: [{**collect, "too_late": _TOO_LATE}]),
                _InSlot(target, partial(_receive, letters)),
            ]
        )
        refusal = None
        with contextlib.suppress(FinishedByAnother):
            refusal = await self._crossings.run([move], decider=source)
        if refusal and refusal.reason != _TOO_LATE:
            raise ClientError(refusal.reason)
        return float(min(wanted, length) - (0 if refusal else len(letters)))
