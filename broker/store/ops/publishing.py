"""The steps that add messages. See lua/ops/publish.lua, topics.lua and archive.lua."""

import copy
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from broker.config import Policies
from broker.config.tables import ArchiveTable
from broker.model.destination import ARCHIVE_FEED, Destination
from broker.model.envelope import any_replaces
from broker.store.ops.batch import OVERHEAD, Batch, Op, Step
from broker.store.ops.dedupe import Dedupe
from broker.store.ops.withdrawing import replacing_delayed
from broker.store.records import Deduped
from frames import Version, escape_value


class Atomic(Step):
    """Several steps that happen together or not at all."""

    can_be_prepared = True

    def __init__(self, steps: list[Step]) -> None:
        self._steps = steps
        self._op_counts: list[int] = []
        self.cost = sum(step.cost for step in steps)

    def split(self, policies: Policies) -> list[Step]:
        return [part for step in self._steps for part in step.split(policies)]

    def freeze(self, lease: str) -> None:
        for step in self._steps:
            step.freeze(lease)

    def encode(self, batch: Batch) -> list[Op]:
        parts = [step.encode(batch) for step in self._steps]
        self._op_counts = [len(ops) for ops in parts]
        return [op for ops in parts for op in ops]

    def finish(self, results: Sequence[Any]) -> None:
        start = 0
        for step, count in zip(self._steps, self._op_counts, strict=True):
            step.finish(results[start : start + count])
            start += count


class Guarded(Atomic):
    """Steps that an op in their destination's slot may skip."""

    def __init__(self, destination: Destination, steps: list[Step]) -> None:
        super().__init__(steps)
        self.place: Destination = destination

    def guard(self, batch: Batch) -> Op:
        raise NotImplementedError

    def split(self, policies: Policies) -> list[Step]:
        return [self]

    def guarded(self, policies: Policies) -> list[Step]:
        """Returns the steps that it may skip, split so that each runs in one slot."""
        return super().split(policies)

    def follow_ups(self, policies: Policies) -> list[Step]:
        guarded = self.guarded(policies)
        return [*guarded, *(follow_up for part in guarded for follow_up in part.follow_ups(policies))]

    def encode(self, batch: Batch) -> list[Op]:
        return [{**self.guard(batch), "ops": super().encode(batch)}]


class Once(Guarded):
    """Steps for some messages. They are skipped for each whose id their destination has had of late.

    `frames` has each message's frame. If there are several, the steps only add those messages, in that order.
    """

    def __init__(
        self, destination: Destination, dedupe: Dedupe, frames: list[int], steps: list[Step]
    ) -> None:
        super().__init__(destination, steps)
        self._dedupe = dedupe
        self._frames = frames
        self.on_allowance = any(isinstance(step, Run | Append) and step.on_allowance for step in steps)

    def over(self, steps: list[Step]) -> "Once":
        """Returns the same check for other steps."""
        (other := Once(self.place, self._dedupe, self._frames, steps)).on_allowance = self.on_allowance
        return other

    def guard(self, batch: Batch) -> Op:
        return {
            "op": "once",
            **batch.dedupe_terms(self.place, self._dedupe),
            "on_allowance": self.on_allowance,
        }

    def finish(self, results: Sequence[Any]) -> None:
        outcome = Deduped._make(results[0])
        for index in outcome.repeats:
            self._dedupe.on_repeat(self._frames[index - 1])
        if outcome.results is not None:
            super().finish(outcome.results)


class Append(Step):
    """Adds envelopes to one stream or queue. `terms` are further arguments of the op.

    With `replaces=False`, those that have keys leave alone whatever waits under the same keys.
    """

    def __init__(
        self, queue: Destination, items: list[bytes], terms: Mapping[str, object], *, replaces: bool = True
    ) -> None:
        self._replaces = replaces
        self.place: Destination = queue
        self.cost = OVERHEAD + sum(map(len, items))
        self.on_allowance = bool(terms.get("on_allowance"))
        self._items = items
        self._terms = {"op": "publish", **terms}

    def encode(self, batch: Batch) -> list[Op]:
        span = batch.span(self._items, self.place, on_allowance=self.on_allowance)
        op = {"queue": batch.feed(self.place), **span, **self._terms, **batch.sender_terms(self._items)}
        if self._replaces and any_replaces(self._items):
            op["replaces"] = True
        return [op]


class _Archive(Step):
    """Adds copies of messages to the archive's feed."""

    place = ARCHIVE_FEED

    def __init__(
        self,
        destination: Destination,
        items: list[bytes],
        policy: ArchiveTable,
        on_allowance: bool,
        **when: int,
    ) -> None:
        self._items = items
        self._terms = {
            "destination": escape_value(str(destination), Version.V1_2),
            "most": policy.max_backlog,
            "drops": policy.overflow == "drop",
            "on_allowance": on_allowance,
            **when,
        }

    def encode(self, batch: Batch) -> list[Op]:
        batch.grows |= not batch.full
        payloads = batch.span(self._items, stored=False)  # A far feed decides for itself if it is full.
        return [{"op": "archive", "queue": batch.queue(ARCHIVE_FEED), **payloads, **self._terms}]


def _archiving(
    destination: Destination, items: list[bytes], policies: Policies, on_allowance: bool, **when: int
) -> list[Step]:
    policy = policies.of(destination).archive
    return [_Archive(destination, items, policy, on_allowance, **when)] if policy else []


class Run(Step):
    """A step that later messages of the same kind may join, until it is frozen."""

    can_be_prepared = True
    kind: object  # This is equal for messages that may share a step
    copies = 1  # Redis stores each message so many times.
    on_allowance = False  # Its lane's allowance covers it, so a full Redis takes it.

    def __init__(self) -> None:
        self.items: list[bytes] = []
        self.frames: list[int] = []  # Each item came in the frame with this number.

    def absorb(self, later: Step) -> bool:
        if not (
            isinstance(later, Run) and (self.kind, self.on_allowance) == (later.kind, later.on_allowance)
        ):
            return False
        self.items += later.items
        self.frames += later.frames
        return True

    def instead(self) -> list[Step] | None:
        """Redis refuses a run whole, so it is halved until the first frame that does not fit is alone."""
        middle = bisect_left(self.frames, self.frames[len(self.frames) // 2]) if self.frames else 0
        return [self._cut(slice(middle)), self._cut(slice(middle, None))] if middle else None

    def _cut(self, share: slice) -> Self:
        half = copy.copy(self)
        half.items, half.frames = self.items[share], self.frames[share]
        half.frame, half.cost = half.frames[0], self.cost * len(half.items) // len(self.items)
        return half

    def encode(self, batch: Batch) -> list[Op]:
        return [op for part in self.split(batch.policies) for op in part.encode(batch)]


class Publish(Run):
    """Adds envelopes to a stream or the back of a queue.

    If they are for later, `when` has the `publish` op's terms for that, such as `delay` or `at`. Messages
    that were sent long ago are given `replaces=False`, since what waits under their keys may be newer.
    """

    def __init__(
        self,
        queue: Destination,
        when: Mapping[str, int] = {},
        *,
        dedupe: Dedupe | None = None,
        replaces: bool = True,
    ) -> None:
        super().__init__()
        self.kind = queue, when, bool(dedupe), replaces
        self._replaces = replaces
        self.queue = queue
        self._dedupe = dedupe  # It has an id for each item.
        self._when = when
        self._once: Once | None = None  # The step was last split into this.

    def absorb(self, later: Step) -> bool:
        if not (isinstance(later, Publish) and super().absorb(later)):
            return False
        if self._dedupe and later._dedupe:
            self._dedupe.ids.extend(later._dedupe.ids)
        return True

    def _cut(self, share: slice) -> Self:
        half = super()._cut(share)
        if self._dedupe:
            half._dedupe = self._dedupe._replace(ids=self._dedupe.ids[share])
        return half

    def split(self, policies: Policies) -> list[Step]:
        terms = {**self._when, "on_allowance": self.on_allowance}
        append = Append(self.queue, self.items, terms, replaces=self._replaces)
        steps = [append, *_archiving(self.queue, self.items, policies, self.on_allowance, **self._when)]
        if not self._dedupe:
            return steps
        self._once = Once(self.queue, self._dedupe, self.frames, steps)
        return [self._once]

    def finish(self, results: Sequence[Any]) -> None:
        if self._once:
            self._once.finish(results)


class Offer(Step):
    """One queue's copy of a broadcast, if the queue exists and has room."""

    can_be_prepared = True

    def __init__(self, queue: Destination, items: list[bytes], *, replaces: bool = True) -> None:
        self.place: Destination = queue
        self._replaces = replaces
        self.cost = len(items[0]) + OVERHEAD
        self.was_stored = self.was_full = False
        self._items = items

    def follow_ups(self, policies: Policies) -> list[Step]:
        return _archiving(self.place, self._items, policies, on_allowance=False)

    def encode(self, batch: Batch) -> list[Op]:
        also = [op for follow_up in self.follow_ups(batch.policies) for op in follow_up.encode(batch)]
        terms = {"op": "offer", "also": also}
        return Append(self.place, self._items, terms, replaces=self._replaces).encode(batch)

    def finish(self, results: Sequence[Any]) -> None:
        self.was_stored, self.was_full = results[0] == 1, results[0] == 2


# It takes the items, the time in µs or 0 if the node is alone, and how many copies bound queues got.
OnRelayed = Callable[[list[bytes], int, int], None]


class Relay(Step):
    """Passes a topic's messages to the other nodes, unless they are `bulky`, and then to `on_done`."""

    def __init__(self, topic: Destination, items: list[bytes], on_done: OnRelayed, bulky: bool) -> None:
        self._topic = topic
        self._items = items
        self._on_done = on_done
        self._bulky = bulky
        self.copied = 0

    def encode(self, batch: Batch) -> list[Op]:
        batch.request["routed"] = True
        payloads = {} if self._bulky else batch.span(self._items, stored=False)
        return [{"op": "relay", "topic": self._topic.path, **payloads}]

    def finish(self, results: Sequence[Any]) -> None:
        self._on_done(self._items, results[-1], self.copied)


class FanOut(Run):
    """Copies a topic's messages to the bound queues, and relays them. `replaces` is as for `Publish`."""

    def __init__(
        self,
        topic: Destination,
        route: Callable[[list[bytes]], dict[Destination, list[bytes]]],
        on_done: OnRelayed,
        copies: int,
        bulky: bool,
        *,
        replaces: bool = True,
    ) -> None:
        super().__init__()
        self.kind = topic, bulky, replaces
        self._replaces = replaces
        self.copies = max(1, copies)
        self._topic = topic
        self._route = route
        self._on_done = on_done
        self._bulky = bulky
        self._relay: Relay  # This is among the steps that it was last split into.

    def split(self, policies: Policies) -> list[Step]:
        routed = self._route(self.items)
        self._relay = Relay(self._topic, self.items, self._on_done, self._bulky)
        self._relay.copied = sum(map(len, routed.values()))
        replaces = self._replaces and any_replaces(self.items)
        terms = {"bound": True, "on_allowance": self.on_allowance}
        copies = [Append(queue, items, terms, replaces=replaces) for queue, items in routed.items()]
        replacing = replacing_delayed(self._topic, self.items) if replaces else []
        archiving = _archiving(self._topic, self.items, policies, self.on_allowance)
        return [*replacing, *copies, *archiving, self._relay]

    def finish(self, results: Sequence[Any]) -> None:
        self._relay.finish(results)


class Retain(Step):
    """Keeps a topic's message for later subscribers, or with None forgets the one that is kept."""

    def __init__(self, topic: Destination, item: bytes | None) -> None:
        self._topic = topic
        self._item = item
        self.cost = OVERHEAD + len(item or b"")

    def encode(self, batch: Batch) -> list[Op]:
        item = batch.span([self._item])["first"] if self._item else False
        retained = batch.key(batch.names.retained)
        op = {"op": "retain", "retained": retained, "topic": self._topic.name, "item": item}
        return [op | batch.sender_terms([self._item]) if self._item else op]
