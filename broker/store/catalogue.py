"""Reads what Redis holds, in slices, and changes nothing."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from redis.exceptions import ResponseError

from broker.model.destination import Destination, Kind
from broker.model.message import now_ms
from broker.model.pattern import Pattern
from broker.store import envelope
from broker.store.commit import CommitLoop
from broker.store.envelope import Envelope
from broker.store.keys import Keys, queue_of, tag_of
from broker.store.link import Server
from broker.store.steps import Call, Key

_PAGE = 250
WAYS_OUT = (
    "acked",
    "dead_lettered",
    "expired",
    "dropped",
    "moved",
)  # counters of messages that left for good
_EXITS = (*WAYS_OUT, "returned", "retried")
_STALE_SAMPLE_MS = 10_000


class State(StrEnum):
    PENDING = "pending"
    READY = "ready"
    DELAYED = "delayed"


class Found(NamedTuple):
    envelope: Envelope
    place: dict[str, int]  # by which the `relocate` step finds it again


@dataclass(frozen=True, slots=True)
class Figures:
    queue: Destination
    ready: int
    delayed: int
    consumers: int
    oldest: int  # when the oldest ready message was sent, or 0
    meta: dict[str, int]  # docs/redis-layout.rst lists its fields

    def total(self, counter: str) -> int:
        return self.meta.get(counter, 0)

    def rate(self, counter: str) -> float:
        """A second, lately. See Queue:sample in queue.lua."""
        now = now_ms()
        if now - self.total("sampled") > _STALE_SAMPLE_MS:
            return 0
        recent = self.total(counter) - self.total(f"earlier:{counter}")
        return round(1000 * recent / max(1000, now - self.total("earlier")), 2)

    @property
    def exists(self) -> bool:
        return bool(self.meta or self.ready)

    @property
    def pending(self) -> int:
        return self.total("dispatched") + self.total("unclaimed") - sum(map(self.total, _EXITS))


def _figures(
    queue: Destination, ready: int, delayed: int, consumers: int, oldest: int, meta: list[bytes]
) -> Figures:
    fields = {
        name.decode(): int(value)
        for name, value in zip(meta[::2], meta[1::2], strict=True)
        if name != b"owner"
    }
    return Figures(queue, ready, delayed, consumers, oldest, fields)


class Catalogue:
    def __init__(self, server: Server, keys: Keys, commits: CommitLoop) -> None:
        self._redis: Any = server.client
        self._keys = keys
        self._commits = commits

    async def queues(
        self, prefix: str = "", after: str = "", kind: Kind = Kind.QUEUE
    ) -> AsyncIterator[list[Destination]]:
        """Pages of the users' queues, or streams, whose names begin with `prefix`, in order."""
        index = self._keys.streams if kind is Kind.STREAM else self._keys.queues
        # An escape may straddle the end of the prefix, so the range is cut before any.
        start = tag_of(Destination(Kind.QUEUE, prefix)).partition("%")[0].encode()
        resume = tag_of(Destination(kind, after)).encode() if after else b""
        low = b"(" + resume if resume >= start and after else b"[" + start
        while tags := await self._redis.zrangebylex(index, low, b"(" + start + b"\xff", 0, _PAGE):
            found = filter(None, map(queue_of, tags))
            yield [each for each in found if each.kind is kind and each.name.startswith(prefix)]
            low = b"(" + tags[-1]

    async def matching(self, pattern: Pattern) -> AsyncIterator[list[Destination]]:
        """A name with no wildcard matches itself, whether or not it is in the index."""
        if pattern.is_literal:
            yield [pattern.destination]
            return
        async for page in self.queues(pattern.prefix):
            yield [queue for queue in page if pattern.matches(queue)]

    async def figures(self, queues: list[Destination]) -> list[Figures]:
        calls = [Call("describe", queue=queue) for queue in queues]
        await self._commits.perform(*calls)
        return [_figures(queue, *call.result) for queue, call in zip(queues, calls, strict=True)]

    async def find(self, queue: Destination, state: State) -> AsyncIterator[list[Found]]:
        """Slices of a queue's messages. A list is read up to where it ended at the start."""
        holders, lists = await self._commits.call("outline", queue=queue)
        if state is State.PENDING:
            for holder in sorted(holders, key=lambda holder: (len(holder), holder)):
                key = Key(self._keys.pending(queue, holder.decode()))
                async for found in self._slices(0, await self._redis.llen(key), 0, pending=key):
                    yield found
        elif state is State.READY:
            for rank, start, end in lists:
                async for found in self._slices(start, end, rank, queue=queue):
                    yield found
        else:
            place = {"due": 0, "sequence": 0}
            while members := await self._commits.call("browse_delayed", queue=queue, **place):
                found = [
                    Found(envelope.unpack(item), {"due": due, "sequence": n}) for due, n, item in members
                ]
                yield found
                place = found[-1].place

    async def _slices(self, start: int, end: int, rank: int, **where: object) -> AsyncIterator[list[Found]]:
        while start < end:
            bounds = {"from": start, "to": end, "rank": rank}
            start, shift, first, items = await self._commits.call("browse", **where, **bounds)
            yield [
                Found(envelope.unpack(item), {"rank": rank, "shift": shift, "position": position})
                for position, item in enumerate(items, first)
            ]

    async def stream(self, stream: Destination) -> tuple[int, dict[str, int | None]]:
        """Its length, and each group's lag as Redis counts it."""
        key = self._keys.stream(stream)
        try:
            groups = await self._redis.xinfo_groups(key)
        except ResponseError:  # it has no key just now
            return 0, {}
        return await self._redis.xlen(key), {
            each["name"].decode(errors="replace"): each["lag"] for each in groups
        }

    async def leases(self) -> list[str]:
        return [lease.decode() for lease in await self._redis.hkeys(self._keys.nodes)]

    async def past_totals(self) -> dict[str, int]:
        """The counters of the queues that no longer exist."""
        return {
            name.decode(): int(total)
            for name, total in (await self._redis.hgetall(self._keys.totals)).items()
        }

    async def retained(self, pattern: Pattern) -> list[Envelope]:
        """The messages that the matching topics have kept, oldest first."""
        if pattern.is_literal:
            items = {"": await self._redis.hget(self._keys.retained, pattern.destination.name) or b""}
        else:
            items = {
                name: item
                async for name, item in self._redis.hscan_iter(self._keys.retained, count=16)
                if pattern.matches(Destination(Kind.TOPIC, name.decode()))
            }
        return sorted(envelope.split(b"".join(items.values())), key=lambda kept: (kept.enqueued, kept.id))

    async def memory(self) -> tuple[int, int]:
        """The bytes that Redis uses, and its limit or 0."""
        info = await self._redis.info("memory")
        return info["used_memory"], info.get("maxmemory", 0)
