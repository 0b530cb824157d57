"""Runs steps that span slots of a cluster: each all or nothing, and none after one that is refused.

1. *Prepare.* Every slot but one checks its piece of the steps, and stores it.
2. *Decide.* The last slot runs its own piece, and records the verdict: how many of the steps count.
3. *Finish.* The others run that much of their pieces. Then the verdict is discarded.

Whoever finds a piece that was left behind asks for the verdict and finishes it. Asking before there is
one makes it "none count". See lua/steps/crossing.lua.
"""

import asyncio
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from broker.config import Policies
from broker.model.destination import Destination
from broker.model.errors import ClientError
from broker.store.across.slot_loop import LoopAt
from broker.store.batch import Batch, Op, Step
from broker.store.common import Common
from broker.store.keys import Keys, Place
from broker.store.publishing import Copy, Relay
from broker.store.steps import Atomic, Call, Key

Piece = dict[int, list[Step]]  # one slot's parts, by the number of their step

_numbers = itertools.count(1)


class FinishedByAnother(ClientError):
    """The verdict was carried out, and the results of some steps went to whoever did that."""


class Refusal(NamedTuple):
    number: int  # of the step
    reason: str


class Verdict(NamedTuple):
    """Where one crossing's verdict is, or would be."""

    crossing: str
    slot: int
    lease: str

    @property
    def field(self) -> str:
        return f"verdict:{self.crossing}"


class _Vet(Step):
    """Only the checks of a part that will come by letter."""

    def __init__(self, part: Step) -> None:
        self._part = part

    def encode(self, batch: Batch) -> list[Op]:
        return [{"op": "vet", "ops": self._part.encode(batch)}]


def divide(steps: Sequence[Step], keys: Keys, policies: Policies) -> dict[int, Piece]:
    """By slot."""
    parts = [(number, part) for number, step in enumerate(steps) for part in step.parts(policies)]
    pieces: dict[int, Piece] = defaultdict(lambda: defaultdict(list))
    vets: list[tuple[int, Step]] = []
    posted_from: dict[Place, int] = {}
    for number, part in parts:
        for sequel in part.sequels(policies):
            if keys.slot_of(sequel.place) != keys.slot_of(part.place):
                posted_from.setdefault(sequel.place, keys.slot_of(part.place))
                vets.append((number, sequel))
    for number, part in parts:
        slot = keys.slot_of(part.place)
        if isinstance(part, Copy) and part.place in posted_from:  # or it would overtake the topic's letters
            slot = posted_from[part.place]
            vets.append((number, part))
        pieces[slot][number].append(part)
    for number, part in vets:
        pieces[keys.slot_of(part.place)][number].append(_Vet(part))
    return {slot: dict(sorted(piece.items())) for slot, piece in pieces.items()}


class _Share(Step):
    """A step that has one slot's piece."""

    def __init__(self, piece: Piece, verdict: Verdict) -> None:
        self.refusal: Refusal | None = None
        self._piece = piece
        self._units = {number: Atomic(parts) for number, parts in piece.items()}
        self._verdict = verdict

    def seal(self, lease: str) -> None:
        for unit in self._units.values():
            unit.seal(lease)

    def conclude(self, outcomes: list[Any]) -> None:
        for (number, unit), outcome in zip(self._units.items(), outcomes, strict=False):
            if isinstance(outcome, bytes):
                self.refusal = self.refusal or Refusal(number, outcome.decode(errors="replace"))
            else:
                unit.finish(outcome)


class _Prepare(_Share):
    fed: set[Destination]

    def encode(self, batch: Batch) -> list[Op]:
        own, verdict = Batch(batch.names, batch.policies, batch.slot, batch.lease), self._verdict
        for number, unit in self._units.items():
            own.add(number, unit)
        self.fed = own.fed
        batch.grows |= own.grows and not batch.full
        # A pinned pending list is not requeued, since some of it may turn out to be acknowledged.
        notes = {f"pinned:{part.pins}": "" for parts in self._piece.values() for part in parts if part.pins}
        notes[f"piece:{verdict.crossing}"] = f"{verdict.slot} {verdict.lease}"
        payloads = batch.payloads(own.arguments(keys=own.keys, notes=notes), stored=False)
        return [{"op": "prepare", "key": _declare_piece(batch, verdict), **payloads}]

    def finish(self, results: Sequence[Any]) -> None:
        if results[0]:
            self.refusal = Refusal(results[0][0], results[0][1].decode(errors="replace"))


class _Decide(_Share):
    def __init__(
        self, piece: Piece, verdict: Verdict, terms: Op, is_still_routed_right: Callable[[], bool]
    ) -> None:
        super().__init__(piece, verdict)
        self.is_stale = False
        self._terms = {"op": "decide", "field": verdict.field, "lease": verdict.lease, **terms}
        self._is_still_routed_right = is_still_routed_right

    def encode(self, batch: Batch) -> list[Op]:
        self.is_stale = not self._is_still_routed_right()
        if self.is_stale:
            return []
        units = [{"number": number, "ops": unit.encode(batch)} for number, unit in self._units.items()]
        return [{**self._terms, "units": units}]

    def finish(self, results: Sequence[Any]) -> None:
        self.conclude(results[0] if results else [])


class _Finish(Step):
    repeatable = True

    def __init__(self, verdict: Verdict, cutoff: int, prepared: _Prepare | None = None) -> None:
        self.was_found = False
        self._verdict = verdict
        self._cutoff = cutoff
        self._prepared = prepared

    def encode(self, batch: Batch) -> list[Op]:
        batch.fed.update(self._prepared.fed if self._prepared else ())
        return [{"op": "finish", "key": _declare_piece(batch, self._verdict), "cutoff": self._cutoff}]

    def finish(self, results: Sequence[Any]) -> None:
        self.was_found = results[0] != 0
        if self._prepared and self.was_found:
            self._prepared.conclude(results[0])


def _declare_piece(batch: Batch, verdict: Verdict) -> int:
    return batch.key(batch.names.piece(batch.slot, verdict.crossing))


class Crossings:
    def __init__(self, common: Common, loop_at: LoopAt) -> None:
        self._common = common
        self._loop_at = loop_at

    async def run(self, steps: Sequence[Step], decider: int | None = None) -> Refusal | None:
        """Raises ClientError if the outcome is unknown. It is then settled in the background."""
        while True:
            is_done, refusal = await self._try(steps, decider)
            if is_done:
                return refusal

    async def _try(self, steps: Sequence[Step], decider: int | None) -> tuple[bool, Refusal | None]:
        common = self._common
        pieces = divide(steps, common.keys, common.policies)
        if decider is None:  # a topic's routes are checked at home, and have to be at the last moment
            decider = common.keys.home if common.keys.home in pieces else next(iter(pieces))
        own, version = pieces.pop(decider), common.bindings_version
        is_routed = any(isinstance(part, Relay) for parts in own.values() for part in parts)
        async with self._loop_at(decider).staying() as lease:
            verdict = Verdict(f"{common.node}.{next(_numbers)}", decider, lease)
            prepares = {slot: _Prepare(piece, verdict) for slot, piece in pieces.items()}
            try:
                await self._perform_each(prepares.items())
            except ClientError:
                common.spawn(self.see_through(verdict, list(prepares), cutoff=0))
                raise
            refusals = [step.refusal for step in prepares.values() if step.refusal]
            cutoff = min(refusals).number if refusals else len(steps)
            decide = _Decide(
                {number: parts for number, parts in own.items() if number < cutoff},
                verdict,
                {"cutoff": cutoff, "slots": " ".join(map(str, prepares))},
                lambda: not is_routed or common.bindings_version == version,
            )
            try:
                await self._loop_at(decider).perform(decide)
                cutoff = 0 if decide.is_stale else decide.refusal.number if decide.refusal else cutoff
                await self._finish_own(verdict, prepares, cutoff)
            except ClientError:
                common.spawn(self.see_through(verdict, list(prepares)))
                raise
        common.spawn(self._discard(verdict))
        await asyncio.sleep(0)  # so that it is ahead of the caller's next step
        refusals = [step.refusal for step in (decide, *prepares.values()) if step.refusal]
        return not decide.is_stale, min(refusals, default=None)

    async def _finish_own(self, verdict: Verdict, prepares: dict[int, _Prepare], cutoff: int) -> None:
        finishes = {slot: _Finish(verdict, cutoff, step) for slot, step in prepares.items()}
        await self._perform_each(finishes.items())
        if not all(step.was_found or prepares[slot].refusal for slot, step in finishes.items()):
            raise FinishedByAnother("the broker lost Redis, so frames with no RECEIPT may not have counted")

    async def _perform_each(self, steps: Iterable[tuple[int, Step]]) -> None:
        await asyncio.gather(*(self._loop_at(slot).perform(step) for slot, step in steps))

    # Settling what was left unfinished. These sit out an outage.

    async def finish_piece(self, verdict: Verdict, slot: int) -> None:
        await self._finish_all(verdict, [slot], await self._read(verdict))

    async def see_through(self, verdict: Verdict, slots: list[int], cutoff: int | None = None) -> None:
        await self._finish_all(verdict, slots, await self._read(verdict) if cutoff is None else cutoff)
        await self._discard(verdict)

    async def _finish_all(self, verdict: Verdict, slots: Iterable[int], cutoff: int) -> None:
        await asyncio.gather(*(self._insist(slot, _Finish(verdict, cutoff)) for slot in slots))

    async def _read(self, verdict: Verdict) -> int:
        await self._insist(verdict.slot, call := self._call("verdict", verdict))
        return int(call.result)

    async def _discard(self, verdict: Verdict) -> None:
        await self._insist(verdict.slot, self._call("discard", verdict))

    def _call(self, op: str, verdict: Verdict) -> Call:
        record = Key(self._common.keys.lease(verdict.slot, verdict.lease))
        return Call(op, field=verdict.field, lease=verdict.lease, lease_key=record)

    async def _insist(self, slot: int, step: Step) -> None:
        while True:
            with contextlib.suppress(ClientError):
                return await self._loop_at(slot).perform(step)
            await asyncio.sleep(1)
