"""Where Redis is. This is a single primary; sentinel.py and cluster.py have the other shapes."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from broker.store.client.link import Argument, Link
from broker.store.client.replicas import Replicas
from broker.store.client.shard import Shard

T = TypeVar("T")


def as_dict(names_and_values: list[Any]) -> dict[str, Any]:
    pairs = zip(names_and_values[::2], names_and_values[1::2], strict=True)
    return {name.decode(errors="replace"): value for name, value in pairs}


class Server:
    is_cluster = False
    can_fail_over = False
    replicas: Replicas  # The store sets it.

    def __init__(self, address: str, timeout: float, shard: Shard) -> None:
        self.address = address  # for people, with no password in it
        self.timeout = timeout
        self.shards = [shard]

    async def discover(self) -> None:
        """Learn what has to be known before the first call."""

    async def follow_changes(self) -> None:
        """Keep up with failovers, for as long as the node runs."""

    async def is_undisputed(self, link: Link, since: float, namespace: str) -> bool:
        """Whether the link's primary is shown to have been in touch with those who could replace it.

        `since` is a time by `time.monotonic`, and older evidence does not count.
        """
        return True

    def shard_of(self, slot: int) -> Shard:
        return self.shards[0]

    def at(self, slot: int, ask: Callable[[Shard], Awaitable[T]]) -> Awaitable[T]:
        """Ask the shard that has the slot. `ask` is repeated only if Redis ran none of it."""
        return ask(self.shards[0])

    async def read(self, slot: int, *command: Argument) -> Any:
        """For a command whose order among the batches does not matter."""
        return await self.at(slot, lambda shard: shard.read(*command))

    async def names(self, slot: int, command: str, key: str) -> set[str]:
        """What HKEYS or SMEMBERS gives."""
        return {name.decode() for name in await self.read(slot, command, key)}

    async def scan_hash(self, slot: int, key: str, at_once: int) -> AsyncIterator[tuple[str, bytes]]:
        cursor = None
        while cursor != b"0":
            cursor, found = await self.read(slot, "HSCAN", key, cursor or 0, "COUNT", at_once)
            for field in as_dict(found).items():
                yield field

    async def close(self) -> None:
        for shard in self.shards:
            shard.close()
