"""Runs steps that span slots of a cluster: each all or nothing, and none after one that is refused.

1. *Prepare.* Every slot but one checks its part of the steps, and stores it.
2. *Decide.* The last slot runs its own part, and records the decision: how many of the steps count.
3. *Finish.* The others run that much of their parts. Then the decision is discarded.

A topic's dedupe-id is a *guard* at home, which is then the last slot. So the decision also lists the guards
that found a repeat, and the others skip the copies that depend on those.

Whoever finds a part that was left behind asks for the decision and finishes it. Asking before there is
one makes it "none count". See docs/design/two-phase.rst, and lua/ops/two_phase.lua for the ops.
"""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import orjson

from broker.background import Retries
from broker.config import Policies
from broker.model.destination import Destination
from broker.model.envelope import is_stub
from broker.model.errors import ClientError, Unavailable
from broker.store.cluster.slot_loop import LoopAt
from broker.store.commit.state import NodeState
from broker.store.keys import Keys
from broker.store.ops.batch import OVERHEAD, Batch, Op, Step
from broker.store.ops.calls import Call, Key
from broker.store.ops.publishing import Atomic, Once, Relay
from broker.store.records import Deduped, Prepared
from broker.store.script import FAILED_PARTWAY

Part = dict[int, list[Step]]  # A part has one slot's shares, by the number of their step.

_COSTLIEST_WAVE = 16 * 2**20
_numbers = itertools.count(1)


class FinishedByAnother(Unavailable):
    """The decision was carried out, and the results of some steps went to whoever did that."""


class Refusal(NamedTuple):
    number: int  # of the step
    reason: str


class Ruling(NamedTuple):
    """What a decision says."""

    cutoff: int  # The steps before this one count.
    skipped: tuple[int, ...] = ()  # These guards have found a repeat.

    @classmethod
    def read(cls, text: bytes) -> "Ruling":
        cutoff, *skipped = map(int, text.split(b","))
        return cls(cutoff, tuple(skipped))


class Decision(NamedTuple):
    """Where one commit's decision is, or would be."""

    commit: str
    slot: int
    lease: str

    @property
    def field(self) -> str:
        return f"decision:{self.commit}"


class _Vet(Step):
    """Makes only the checks of a share, which will itself come through an outbox."""

    def __init__(self, share: Step) -> None:
        self._share = share

    def encode(self, batch: Batch) -> list[Op]:
        return [{"op": "vet", "ops": self._share.encode(batch)}]


class _Guard(Step):
    """A topic's check of a dedupe-id at home, with those of its shares that are there too."""

    def __init__(self, once: Once, number: int) -> None:
        self.number = number
        self.doubt = ""  # Another slot would refuse the message for this reason, unless it is a repeat.
        self.has_skipped = False
        self.cost = once.cost
        self._once = once

    def encode(self, batch: Batch) -> list[Op]:
        return [op | {"guard": self.number, "doubt": self.doubt or False} for op in self._once.encode(batch)]

    def finish(self, results: Sequence[Any]) -> None:
        self.has_skipped = bool(Deduped._make(results[0]).repeats)
        self._once.finish(results)


class _IfNew(Step):
    """A share in another slot, which counts only if its guard finds no repeat."""

    def __init__(self, share: Step, guard: int) -> None:
        self.place, self.cost = share.place, share.cost
        self._share = share
        self._guard = guard

    def encode(self, batch: Batch) -> list[Op]:
        return [{"op": "if_new", "guard": self._guard, "ops": self._share.encode(batch)}]


def divide(steps: Sequence[Step], keys: Keys, policies: Policies) -> dict[int, Part]:
    """Splits steps into a part for each slot that they involve."""
    parts: dict[int, Part] = defaultdict(lambda: defaultdict(list))
    guards = itertools.count(1)

    def spread(share: Step) -> list[Step]:
        if not (isinstance(share, Once) and share.place.kind.is_topic):
            return [share]
        guard, guarded = next(guards), share.guarded(policies)
        near = [each for each in guarded if keys.slot_of(each.place) == keys.home]
        far = [_IfNew(each, guard) for each in guarded if keys.slot_of(each.place) != keys.home]
        return [_Guard(share.over(near), guard), *far]

    for number, step in enumerate(steps):
        for share in (each for whole in step.split(policies) for each in spread(whole)):
            parts[slot := keys.slot_of(share.place)][number].append(share)
            for follow_up in share.follow_ups(policies):
                if (far_slot := keys.slot_of(follow_up.place)) != slot:
                    parts[far_slot][number].append(_Vet(follow_up))
    return {slot: dict(part) for slot, part in parts.items()}


class _PartStep(Step):
    """A step that has one slot's part."""

    def __init__(self, part: Part, decision: Decision) -> None:
        self.refusal: Refusal | None = None
        self._part = part
        self._units = {number: Atomic(shares) for number, shares in part.items()}
        self._decision = decision
        self.cost = sum(unit.cost for unit in self._units.values())

    def freeze(self, lease: str) -> None:
        for unit in self._units.values():
            unit.freeze(lease)

    def conclude(self, outcomes: list[Any]) -> None:
        for (number, unit), outcome in zip(self._units.items(), outcomes, strict=False):
            if isinstance(outcome, bytes):
                self.refusal = self.refusal or Refusal(number, outcome.decode(errors="replace"))
            else:
                unit.finish(outcome)


class _Prepare(_PartStep):
    """Checks a slot's part, and stores it there."""

    fed: set[Destination]
    doubts: dict[int, bytes]  # These are by guard. See `_Guard`.

    def encode(self, batch: Batch) -> list[Op]:
        own, decision = (
            Batch(
                batch.names,
                batch.policies,
                batch.meters,
                batch.tracing,
                batch.slot,
                batch.lease,
                batch.bundle,
            ),
            self._decision,
        )
        for number, unit in self._units.items():
            own.add(number, unit)
        for queue in own.named:  # The batch itself checks that the part's policies are current.
            batch.queue(queue)
        self.fed = own.fed
        batch.grows |= own.grows and not batch.full
        # A pinned pending list is not requeued, since some of it may turn out to be acknowledged.
        notes = {
            f"pinned:{share.pins}": "" for shares in self._part.values() for share in shares if share.pins
        }
        notes[f"part:{decision.commit}"] = f"{decision.slot} {decision.lease}"
        own.request["has_stubs"] = any(map(is_stub, own.payloads))
        request = orjson.dumps({**own.request, "keys": [key.decode() for key in own.keys], "notes": notes})
        payloads = batch.span([request, *own.payloads], stored=False)
        return [{"op": "prepare", "key": _declare_part(batch, decision), **payloads}]

    def finish(self, results: Sequence[Any]) -> None:
        refused_at, reason, doubts = Prepared._make(results[0])
        self.doubts = dict(zip(doubts[::2], doubts[1::2], strict=True))
        if refused_at is not None and reason:
            self.refusal = Refusal(refused_at, reason.decode(errors="replace"))


class _Decide(_PartStep):
    """Runs the deciding slot's own part, and records how many of the steps count."""

    def __init__(
        self, part: Part, decision: Decision, terms: Op, is_still_routed_right: Callable[[], bool]
    ) -> None:
        super().__init__(part, decision)
        self.is_stale = False
        self._terms = {"op": "decide", "field": decision.field, "lease": decision.lease, **terms}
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
    """Runs the steps of a stored part that count, and removes the part."""

    repeatable = True

    def __init__(self, decision: Decision, ruling: Ruling, prepared: _Prepare | None = None) -> None:
        self.was_found = False
        self._decision = decision
        self._ruling = ruling
        self._prepared = prepared
        self.cost = prepared.cost if prepared else OVERHEAD

    def encode(self, batch: Batch) -> list[Op]:
        batch.fed.update(self._prepared.fed if self._prepared else ())
        return [{"op": "finish", "key": _declare_part(batch, self._decision), **self._ruling._asdict()}]

    def finish(self, results: Sequence[Any]) -> None:
        self.was_found = results[0] != 0
        if self._prepared and self.was_found:
            self._prepared.conclude(results[0])


def _declare_part(batch: Batch, decision: Decision) -> int:
    return batch.key(batch.names.prepared_part(batch.slot, decision.commit))


class TwoPhaseCommit:
    """Runs commits for this node, and settles those that any node has left unfinished."""

    def __init__(self, state: NodeState, loop_at: LoopAt) -> None:
        self._state = state
        self._loop_at = loop_at

    async def run(self, steps: Sequence[Step], decider: int | None = None) -> Refusal | None:
        """Runs the steps up to the first that is refused, and returns that refusal if there is one.

        It raises ClientError if the outcome is unknown. The commit is then settled in the background.
        """
        done = 0
        while done < len(steps):
            count, refusal = await self._try(steps[done:], decider)
            if refusal:
                return refusal._replace(number=done + refusal.number)
            done += count
        return None

    async def _try(self, steps: Sequence[Step], decider: int | None) -> tuple[int, Refusal | None]:
        """Makes one attempt. Returns how many of the steps are done, and any refusal that is final.

        None is done if the bindings changed while the parts were prepared.
        """
        state = self._state
        parts = divide(steps, state.keys, state.policies)
        if decider is None:  # A topic's routes are checked at home, and that has to come last.
            decider = state.keys.home if state.keys.home in parts else next(iter(parts))
        own, version = parts.pop(decider), state.bindings_version
        guards = {
            share.number: share for shares in own.values() for share in shares if isinstance(share, _Guard)
        }
        is_routed = bool(guards) or any(
            isinstance(share, Relay) for shares in own.values() for share in shares
        )
        async with self._loop_at(decider).staying() as lease:
            decision = Decision(f"{state.node}.{next(_numbers)}", decider, lease)
            prepares = {slot: _Prepare(part, decision) for slot, part in parts.items()}
            try:
                await self._perform_each(prepares.items())
            except ClientError:
                state.spawn(self.see_through(decision, list(prepares), Ruling(cutoff=0)))
                raise
            refusals = [step.refusal for step in prepares.values() if step.refusal]
            for number, reason in (doubt for step in prepares.values() for doubt in step.doubts.items()):
                guards[number].doubt = reason.decode(errors="replace")
            cutoff = min(refusals).number if refusals else len(steps)
            decide = _Decide(
                {number: shares for number, shares in own.items() if number < cutoff},
                decision,
                {"cutoff": cutoff, "slots": " ".join(map(str, prepares))},
                lambda: not is_routed or state.bindings_version == version,
            )
            try:
                await self._loop_at(decider).perform(decide)
                cutoff = 0 if decide.is_stale else decide.refusal.number if decide.refusal else cutoff
                skipped = tuple(number for number, guard in guards.items() if guard.has_skipped)
                await self._finish_own(decision, prepares, Ruling(cutoff, skipped))
            except ClientError:
                state.spawn(self.see_through(decision, list(prepares)))
                raise
        state.spawn(self._discard(decision))
        await asyncio.sleep(0)  # This puts the discard ahead of the caller's next step.
        refusals = [step.refusal for step in (decide, *prepares.values()) if step.refusal]
        refusal = None if decide.is_stale else min(refusals, default=None)
        # The repeats before a step have been counted against the caps, so it gets another try without them.
        if (
            refusal
            and skipped
            and refusal.number == cutoff > 0
            and not refusal.reason.startswith(FAILED_PARTWAY)
        ):
            return cutoff, None
        return cutoff, refusal

    async def _finish_own(self, decision: Decision, prepares: dict[int, _Prepare], ruling: Ruling) -> None:
        finishes = {slot: _Finish(decision, ruling, step) for slot, step in prepares.items()}
        await self._perform_each(finishes.items())
        if not all(step.was_found or prepares[slot].refusal for slot, step in finishes.items()):
            raise FinishedByAnother("the broker lost Redis, so frames with no RECEIPT may not have counted")

    async def _perform_each(self, steps: Iterable[tuple[int, Step]]) -> None:
        """Runs a step in each slot. They go in waves, since each may carry a copy of a large message."""
        wave: list[tuple[int, Step]] = []
        cost, rest = 0, [*steps]
        for number, (slot, step) in enumerate(rest, 1):
            wave.append((slot, step))
            if (cost := cost + step.cost) >= _COSTLIEST_WAVE or number == len(rest):
                await asyncio.gather(*(self._loop_at(slot).perform(step) for slot, step in wave))
                wave, cost = [], 0

    # Settling what was left unfinished. These sit out an outage.

    async def finish_part(self, decision: Decision, slot: int) -> None:
        await self._finish_all(decision, [slot], await self._read(decision))

    async def see_through(self, decision: Decision, slots: list[int], ruling: Ruling | None = None) -> None:
        await self._finish_all(decision, slots, ruling or await self._read(decision))
        await self._discard(decision)

    async def _finish_all(self, decision: Decision, slots: Iterable[int], ruling: Ruling) -> None:
        await asyncio.gather(*(self._insist(slot, _Finish(decision, ruling)) for slot in slots))

    async def _read(self, decision: Decision) -> Ruling:
        await self._insist(decision.slot, call := self._call("decision", decision))
        return Ruling.read(call.result)

    async def _discard(self, decision: Decision) -> None:
        await self._insist(decision.slot, self._call("discard", decision))

    def _call(self, op: str, decision: Decision) -> Call[Any]:
        record = Key(self._state.keys.lease(decision.slot, decision.lease))
        return Call(op, lambda result: result, field=decision.field, lease=decision.lease, lease_key=record)

    async def _insist(self, slot: int, step: Step) -> None:
        await Retries((ClientError,)).run(partial(self._loop_at(slot).perform, step))
