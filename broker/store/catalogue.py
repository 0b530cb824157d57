"""Reads what Redis holds, in slices, and changes nothing."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from broker.model.destination import Destination, Kind
from broker.model.pattern import Pattern
from broker.store import envelope
from broker.store.commit import CommitLoop
from broker.store.envelope import Envelope
from broker.store.keys import Keys, queue_of, tag_of
from broker.store.link import Server
from broker.store.steps import Call, Key

_PAGE = 250
_EXITS = ("acked", "returned", "retried", "dead_lettered", "expired", "dropped")


@dataclass(frozen=True, slots=True)
class Figures:
    queue: Destination
    ready: int
    delayed: int
    consumers: int
    meta: dict[str, int]  # docs/redis-layout.rst lists its fields

    def total(self, counter: str) -> int:
        return self.meta.get(counter, 0)

    @property
    def pending(self) -> int:
        return self.total("dispatched") + self.total("unclaimed") - sum(map(self.total, _EXITS))


def _figures(queue: Destination, ready: int, delayed: int, consumers: int, meta: list[bytes]) -> Figures:
    fields = {name.decode(): int(value) for name, value in zip(meta[::2], meta[1::2], strict=True)}
    return Figures(queue, ready, delayed, consumers, fields)


class Catalogue:
    def __init__(self, server: Server, keys: Keys, commits: CommitLoop) -> None:
        self._redis: Any = server.client
        self._keys = keys
        self._commits = commits

    async def queues(self, prefix: str = "") -> AsyncIterator[list[Destination]]:
        """Pages of the users' queues whose names begin with `prefix`, in order."""
        # An escape may straddle the end of the prefix, so the range is cut before any.
        start = tag_of(Destination(Kind.QUEUE, prefix)).partition("%")[0].encode()
        after = b"[" + start
        while tags := await self._redis.zrangebylex(
            self._keys.queues, after, b"(" + start + b"\xff", 0, _PAGE
        ):
            found = filter(None, map(queue_of, tags))
            yield [queue for queue in found if queue.kind is Kind.QUEUE and queue.name.startswith(prefix)]
            after = b"(" + tags[-1]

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

    async def messages(self, queue: Destination) -> AsyncIterator[list[Envelope]]:
        """Slices of what is pending and then of what is ready, up to where each list ended at the start."""
        holders, lists = await self._commits.call("outline", queue=queue)
        for holder in sorted(holders, key=lambda holder: (len(holder), holder)):
            key = Key(self._keys.pending(queue, holder.decode()))
            async for envelopes in self._slices(0, await self._redis.llen(key), pending=key):
                yield envelopes
        for rank, start, end in lists:
            async for envelopes in self._slices(start, end, queue=queue, rank=rank):
                yield envelopes

    async def _slices(self, start: int, end: int, **where: object) -> AsyncIterator[list[Envelope]]:
        while start < end:
            start, items = await self._commits.call("browse", **where, **{"from": start, "to": end})
            yield list(map(envelope.unpack, items))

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
