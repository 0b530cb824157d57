"""Keeps the trend in Redis, as one hash, and reads it back. admin/operations/sampler.py says what is in it.

One node at a time is the *sampler*, which alone may write the hash. It stays so for as long as its lease.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from broker.store.client.link import masking_trouble
from broker.store.cluster.slots import Slots
from broker.store.ops.batch import Batch
from broker.store.ops.calls import Call, Key


class Turn(NamedTuple):
    """Says whether this node may write the trend, and which version of it there is."""

    is_mine: bool
    version: int


class TrendLog:
    """Reads and writes the fields of the trend's hash. Trouble with Redis is raised as ClientError."""

    def __init__(self, slots: Slots) -> None:
        self.backlogs = b""  # This is the node's copy of the field of that name, which the sampler refreshes.
        self._slots = slots
        self._server = slots.state.server
        self._keys = slots.state.keys
        self._key = Key(self._keys.in_slot(self._keys.home, "trend"))

    async def _read(self, *command: str) -> Any:
        with masking_trouble():
            return await self._server.read(self._keys.home, *command)

    async def now(self) -> int:
        """Returns Redis's time in ms since 1970, which is the one clock that all nodes share."""
        seconds, microseconds = await self._read("TIME")
        return 1000 * int(seconds) + int(microseconds) // 1000

    async def memory_limit(self) -> int:
        """Returns the `maxmemory` of the server that has the trend, or 0."""
        with masking_trouble():
            return int((await self._server.shard_of(self._keys.home).info("memory")).get("maxmemory", 0))

    async def read(self, fields: Sequence[str]) -> list[bytes]:
        """Returns the value of each field, which is empty if the hash lacks it."""
        return [value or b"" for value in await self._read("HMGET", self._key, *fields)]

    async def turn(self) -> Turn:
        """Finds out who the sampler is. The turn is this node's also if no live node has it."""
        sampler, version = await self.read(["sampler", "version"])
        lease = sampler.decode(errors="replace")
        is_mine = lease == self._slots.lease.id or not await self._read(
            "HEXISTS", self._keys.shared.nodes, lease
        )
        return Turn(is_mine, int(version) if version.isdigit() else 0)

    async def write(self, version: int, values: Mapping[str, bytes]) -> bool:
        """Makes this node the sampler, writes some fields, and raises the version by one.

        It does nothing and returns False if another node is the sampler, or the hash is not at `version`.
        """

        def add_values(batch: Batch) -> int:
            first = len(batch.payloads) + 2  # ARGV counts from 1, and begins with the request.
            batch.payloads += values.values()
            return first

        return await self._slots.run(
            Call("keep_trend", bool, key=self._key, version=version, fields=[*values], first=add_values)
        )
