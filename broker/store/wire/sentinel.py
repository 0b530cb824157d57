"""Finding the primary through Redis Sentinel."""

import asyncio
import contextlib
from typing import NamedTuple

from redis.asyncio.sentinel import MasterNotFoundError

from broker.store.wire.link import REDIS_TROUBLE
from broker.store.wire.server import Server
from broker.store.wire.shard import Address, Options, Shard

_SENTINEL_TIMEOUT = 1  # seconds
_GRACE = 0.1  # seconds for the other sentinels, once most have named a primary
_CHECK_PERIOD = 0.25  # seconds


class _Opinion(NamedTuple):
    epoch: int  # rises with each failover
    primary: Address


class WatchedServer(Server):
    """Asks all the sentinels, and believes the one that knows of the latest failover.

    The library's class believes the first that answers, which may be cut off from the others, and
    drops sentinels from its list for good when two connections ask at once.
    """

    def __init__(
        self, address: str, timeout: float, sentinels: list[Address], service: str, options: Options
    ) -> None:
        """The options sentinel_username and sentinel_password are the sentinels'."""
        theirs = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
        self._service = service
        self._sentinels = {
            f"{host}:{port}": Shard(
                {**options, **theirs, "host": host, "port": port, "db": 0}, _SENTINEL_TIMEOUT
            )
            for host, port in sentinels
        }
        super().__init__(address, timeout, Shard(options, timeout, self._find_primary))

    async def follow_changes(self) -> None:
        """A deposed primary may go on taking writes for a while, so connections to it are cut."""
        while True:
            await asyncio.sleep(_CHECK_PERIOD)
            with contextlib.suppress(*REDIS_TROUBLE):
                primary = await self._find_primary()
                for link in [link for link in self.shards[0].links if link.address != primary]:
                    link.close("Sentinel has named another primary")

    async def _find_primary(self) -> Address:
        opinions: list[_Opinion] = []
        troubles: list[str] = []

        async def ask(name: str, sentinel: Shard) -> None:
            try:
                opinions.append(await self._opinion_of(sentinel))
            except REDIS_TROUBLE as trouble:
                troubles.append(f"{name}: {trouble}")

        asking = {asyncio.create_task(ask(*each)) for each in self._sentinels.items()}
        try:
            while asking and len(opinions) <= len(self._sentinels) // 2:
                _, asking = await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
            if asking:
                await asyncio.wait(asking, timeout=_GRACE)
        finally:
            for task in asking:
                task.cancel()
        if not opinions:
            causes = "; ".join(troubles)
            raise MasterNotFoundError(f"no sentinel names a primary for {self._service!r} ({causes})")
        return max(opinions).primary

    async def _opinion_of(self, sentinel: Shard) -> _Opinion:
        # Midway through a failover, MASTER gives the new epoch with the old address.
        state = await sentinel.read("SENTINEL", "MASTER", self._service)
        host, port = await sentinel.read("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)
        return _Opinion(int(state[state.index(b"config-epoch") + 1]), (host.decode(), int(port)))

    async def close(self) -> None:
        for shard in (*self.shards, *self._sentinels.values()):
            shard.close()
