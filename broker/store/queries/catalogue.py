"""Reads what Redis holds, in slices, and changes nothing."""

import asyncio
import math
from collections.abc import AsyncIterator
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple

from broker.model import envelope
from broker.model.destination import Destination, Kind, stream_and_group
from broker.model.envelope import Envelope
from broker.model.message import HIGHEST_PRIORITY, Flag, now_ms
from broker.model.pattern import Pattern
from broker.store.client.link import Argument, masking_trouble
from broker.store.client.server import as_dict
from broker.store.cluster.slots import Slots
from broker.store.keys import Place, queue_of, tag_of
from broker.store.meta import PENDING_GAINS, PENDING_LOSSES, TEXTS
from broker.store.ops.calls import Call, Key, clock, locate, read_stream
from broker.store.paging.loader import Loader
from broker.store.queries import lag
from broker.store.records import DelayedItem, Description, ListSlice, Outline, Span, StreamSlice

_QUEUES_AT_ONCE = 125  # So many queues are described in one batch, which other clients have to wait for.
_ENTRIES, _ENTRY_BYTES = 512, 2**20  # These limit a slice of a stream.
_AFTER_LISTS = HIGHEST_PRIORITY + 1  # A group's unread entries are marked as coming after its ready lists.
_STALE_SAMPLE_MS, _HELD_LATELY_MS = 10_000, 500


class State(StrEnum):
    """Says where in its queue a message is."""

    PENDING = "pending"
    READY = "ready"
    DELAYED = "delayed"


# A mark is a message's place among those in its state. Marks rise in the order of reading.
Mark = tuple[int, int, int]
FRONT: Mark = (-1, 0, 0)


class Found(NamedTuple):
    """Holds a message that `Catalogue.find` has read, and where it was."""

    envelope: Envelope
    place: dict[str, int]  # The `relocate` op finds the message again by this.
    mark: Mark  # `find` can go on from here later.


@dataclass(frozen=True, slots=True)
class Figures:
    """Holds one queue's counts and counters, as they were at one moment."""

    queue: Destination
    ready: int
    delayed: int
    consumers: int
    oldest: int  # This is when the oldest ready message was sent, or 0.
    meta: dict[str, int]  # store/meta.py lists its fields.
    owner: str = ""  # This is the user who made a durable subscription.
    is_in_use: bool = False  # It has consumers, even draining ones, so it cannot be deleted.

    def total(self, counter: str) -> int:
        return self.meta.get(counter, 0)

    def rate(self, counter: str) -> float:
        """Returns how much the counter has lately risen each second. See Queue:sample in lua/queue.lua."""
        now = now_ms()
        if now - self.total("sampled") > _STALE_SAMPLE_MS:
            return 0
        recent = self.total(counter) - self.total(f"earlier:{counter}")
        return round(1000 * recent / max(1000, now - self.total("earlier")), 2)

    @property
    def exists(self) -> bool:
        return bool(self.meta or self.ready)

    @property
    def is_rate_limited(self) -> bool:
        """Returns whether messages are waiting for max_rate. See lua/pace.lua."""
        return bool(self.ready and self.consumers) and now_ms() < self.total("held_until") + _HELD_LATELY_MS

    @property
    def pending(self) -> int:
        return sum(map(self.total, PENDING_GAINS)) - sum(map(self.total, PENDING_LOSSES))


def _figures(queue: Destination, described: Description) -> Figures:
    stored = as_dict(described.meta)
    return Figures(
        queue,
        ready=described.ready,
        delayed=described.delayed,
        consumers=described.consumers,
        oldest=described.oldest,
        meta={name: int(value) for name, value in stored.items() if name not in TEXTS},
        owner=stored.get("owner", b"").decode(),
        is_in_use=bool(described.consumers or described.holders),
    )


def entry_number(text: str) -> int:
    """Turns a stream entry's id into one number, which keeps the order of ids."""
    time, _, sequence = text.partition("-")
    return (int(time) << 64) + int(sequence or 0)


def entry_id(number: int) -> str:
    """Turns a number back into an entry's id. One that is out of range gives the least or the greatest id."""
    return "{}-{}".format(*divmod(min(max(0, number), 2**128 - 1), 2**64))


def entry_mark(entry: str) -> Mark:
    """Returns the mark of the stream entry with this id."""
    return _AFTER_LISTS + entry_number(entry), 0, 0


def _found_entry(stored: Envelope) -> Found:
    """Returns a stream's entry with its mark. Each begins with the header `offset`, which is its id."""
    line = stored.item[envelope.FIXED_SIZE : envelope.FIXED_SIZE + 64].partition(b"\n")[0]
    return Found(stored, {}, entry_mark(line.decode().removeprefix("offset:")))


class Catalogue:
    """Lists queues, and reads their figures and messages. Trouble with Redis is raised as Unavailable."""

    def __init__(self, slots: Slots, loader: Loader) -> None:
        self._loader = loader
        self._server = slots.state.server
        self._keys = slots.state.keys
        self._slots = slots

    async def _read(self, place: Place, *command: Argument) -> Any:
        with masking_trouble():
            return await self._server.read(self._keys.slot_of(place), *command)

    async def without_superseded(self, queue: Destination, pending: list[Found]) -> list[Found]:
        """Returns those of some pending messages that have not been replaced or cancelled meanwhile."""
        keyed = (each.envelope for each in pending if each.envelope.flags & Flag.REPLACEABLE)
        digests = {each.key_digest() for each in keyed}
        gone = set(await self._slots.call("superseded", queue=queue, digests=[*digests])) if digests else ()
        return [each for each in pending if each.envelope.id not in gone]

    async def queues(
        self, prefix: str = "", after: str = "", kind: Kind = Kind.QUEUE
    ) -> AsyncIterator[list[Destination]]:
        """Yields the users' queues, or streams, whose names begin with `prefix`, in order and in slices."""
        index = self._keys.shared.streams if kind is Kind.STREAM else self._keys.shared.queues
        # An escape may straddle the end of the prefix, so the range is cut before any.
        start = tag_of(Destination(Kind.QUEUE, prefix)).partition("%")[0].encode()
        resume = tag_of(Destination(kind, after)).encode() if after else b""
        low = b"(" + resume if resume >= start and after else b"[" + start
        while tags := await self._read(
            None, "ZRANGEBYLEX", index, low, b"(" + start + b"\xff", "LIMIT", 0, _QUEUES_AT_ONCE
        ):
            found = filter(None, map(queue_of, tags))
            yield [each for each in found if each.kind is kind and each.name.startswith(prefix)]
            low = b"(" + tags[-1]

    async def matching(self, pattern: Pattern) -> AsyncIterator[list[Destination]]:
        """Yields the queues that match, in slices. A name with no wildcard matches itself, listed or not."""
        if pattern.is_literal:
            yield [pattern.destination]
            return
        async for queues in self.queues(pattern.prefix):
            yield [queue for queue in queues if pattern.matches(queue)]

    async def figures(self, queues: list[Destination]) -> list[Figures]:
        calls = [Call("describe", Description._make, queue=queue) for queue in queues]
        await self._slots.perform(*calls)
        return [_figures(queue, call.result) for queue, call in zip(queues, calls, strict=True)]

    async def outline(self, queue: Destination) -> tuple[list[bytes], list[Span]]:
        """Returns the names of a queue's pending lists, and where its ready lists begin and end."""
        outline = await self._slots.run(Call("outline", Outline._make, queue=queue))
        return outline.holders, [*map(Span._make, outline.lists)]

    async def find(
        self, queue: Destination, state: State, first: Mark = FRONT, contains: str = ""
    ) -> AsyncIterator[list[Found]]:
        """Yields slices of a queue's messages in one state, from the mark `first` on.

        A list is read up to where it ended at the start. A stream's entries count as ready, as do those that
        a group has yet to read. Redis may leave out the messages that have `contains` nowhere in them, which
        spares sending them.
        """
        holders, lists = await self.outline(queue)
        if state is State.PENDING:
            for order, holder in sorted((int.from_bytes(holder), holder) for holder in holders):
                if order >= first[0]:
                    key = Key(self._keys.pending(queue, holder.decode()))
                    start = first[1] if order == first[0] else 0
                    end = await self._read(queue, "LLEN", key)
                    async for found in self._slices(
                        start, end, 0, order, queue=queue, pending=key, contains=contains or False
                    ):
                        yield found
        elif state is State.READY:
            async for found in self.find_ready(queue, lists, first, contains):
                yield found
            if queue.kind in (Kind.STREAM, Kind.GROUP):
                async for found in self._find_entries(queue, first):
                    yield found
        else:
            place = {"due": first[0], "sequence": first[1] - 1}
            while members := await self._slots.call("browse_delayed", queue=queue, **place):
                found = [
                    Found(
                        envelope.unpack(each.item),
                        {"due": each.due, "sequence": each.sequence},
                        (each.due, each.sequence, 0),
                    )
                    for each in map(DelayedItem._make, members)
                ]
                yield found
                place = found[-1].place

    async def find_ready(
        self, queue: Destination, lists: list[Span], first: Mark, contains: str = ""
    ) -> AsyncIterator[list[Found]]:
        """Yields slices of the ready lists, from the mark `first` on."""
        for span in lists:
            if (order := HIGHEST_PRIORITY - span.priority) >= first[0]:
                start = first[1] if order == first[0] else span.front
                async for found in self._slices(
                    start, span.end_at, span.priority, order, queue=queue, contains=contains or False
                ):
                    yield found

    async def _find_entries(self, queue: Destination, first: Mark) -> AsyncIterator[list[Found]]:
        """Yields slices of a stream's entries, or of those that a group has yet to read."""
        stream, group = stream_and_group(queue)
        after = first[0] - _AFTER_LISTS - 1
        end = entry_number(await self._slots.run(locate(stream, "next")))
        if group and end:
            for each in map(as_dict, await self._read(stream, "XINFO", "GROUPS", self._keys.stream(stream))):
                if each["name"] == group.encode():
                    after = max(after, entry_number(each["last-delivered-id"].decode()))
        while max(0, after) < end:
            entries = await self._slots.run(read_stream(stream, entry_id(after), _ENTRIES, _ENTRY_BYTES))
            yield [
                each for each in map(_found_entry, entries.envelopes) if each.mark[0] <= _AFTER_LISTS + end
            ]
            after = entry_number(entries.last) if entries.more else end

    async def find_newest(self, stream: Destination, first: Mark | None) -> AsyncIterator[list[Found]]:
        """Yields slices of a stream's entries backwards, from the mark `first` or else from its end."""
        before, has_more = entry_id(first[0] - _AFTER_LISTS + 1 if first else 2**128), True
        while has_more and entry_number(before):
            found = await self._slots.run(Call("browse_back", StreamSlice._make, queue=stream, before=before))
            yield [_found_entry(envelope.unpack(item)) for item in found.items]
            before, has_more = found.last.decode(), found.has_more

    async def _slices(
        self, start: int, end: int, priority: int, order: int, **where: object
    ) -> AsyncIterator[list[Found]]:
        """Yields slices of one ready or pending list, and waits for any page that is out of Redis."""
        while start < end:
            bounds = {"from": start, "to": end, "priority": priority}
            if isinstance(answer := await self._slots.call("browse", **where, **bounds), bytes):
                await self._loader.wait_for(answer)
                continue
            found = ListSlice._make(answer)
            start, shift = found.following, found.shift
            yield [
                Found(
                    envelope.unpack(item),
                    {"priority": priority, "shift": shift, "position": position},
                    (order, shift + position, 0),
                )
                for position, item in enumerate(found.items, found.position)
                if item
            ]

    async def stream(self, stream: Destination) -> tuple[int, dict[str, int | None]]:
        """Returns a stream's length, and each group's lag by its name. See lag.py."""
        with masking_trouble():
            return await lag.of_groups(
                partial(self._server.read, self._keys.slot_of(stream)), self._keys.stream(stream)
            )

    async def is_yet_to_come(self, group: Destination, entry: str) -> bool:
        """Returns whether the next entry of the group's stream would come before the one with this id."""
        last = entry_number(await self._slots.run(locate(stream_and_group(group)[0], "next")))
        now = await self._slots.run(clock()) // 1000
        return entry_number(entry) > max(last + 1, entry_number(str(now)))

    async def past_totals(self) -> dict[str, int]:
        """Returns the summed counters of the queues that no longer exist."""
        totals = as_dict(await self._read(None, "HGETALL", self._keys.shared.totals))
        return {name: int(total) for name, total in totals.items() if name != "leases"}

    async def retained(self, pattern: Pattern) -> list[Envelope]:
        """Returns the messages that the matching topics have kept, oldest first."""
        key = self._keys.retained
        if pattern.is_literal:
            items = {"": await self._read(None, "HGET", key, pattern.destination.name) or b""}
        else:
            with masking_trouble():
                kept = self._server.scan_hash(self._keys.home, key, 16)
                items = {
                    name: item async for name, item in kept if pattern.matches(Destination(Kind.TOPIC, name))
                }
        return sorted(envelope.split(b"".join(items.values())), key=lambda kept: (kept.enqueued, kept.id))

    async def memory(self) -> tuple[int, int]:
        """Returns the bytes that Redis uses, and its limit or 0.

        On a Cluster, it gives the fullest shard's.
        """
        with masking_trouble():
            infos = await asyncio.gather(*(shard.info("memory") for shard in self._server.shards))
        figures = [(info["used_memory"], info.get("maxmemory", 0)) for info in infos]
        return max(figures, key=lambda each: (each[0] / (each[1] or math.inf), each[0]))
