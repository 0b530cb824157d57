"""Finds the primary through Redis Sentinel, and follows its failovers."""

import asyncio
import contextlib
import time
from typing import NamedTuple

from redis.asyncio.sentinel import MasterNotFoundError
from redis.exceptions import MasterDownError

from broker.store.client.link import REDIS_TROUBLE, Address, Link
from broker.store.client.replicas import Doubt
from broker.store.client.server import Server, as_dict
from broker.store.client.shard import Options, Shard

_SENTINEL_TIMEOUT = 1  # seconds
_GRACE = 0.1  # Once most sentinels have named a primary, the others get so many seconds more.
_CHECK_PERIOD = 0.25  # seconds


class Opinion(NamedTuple):
    """Holds what one sentinel says of the primary. The greatest opinion is of the latest failover."""

    epoch: int  # It rises with each failover.
    primary: Address
    heard_at: float  # The primary last answered this sentinel at this time, or later.
    is_deposing: bool  # The sentinel has begun a failover, and has not yet named the new primary.


async def opinion_of(sentinel: Shard, service: str) -> Opinion:
    # Midway through a failover, MASTER gives the new epoch with the old address.
    asked_at = time.monotonic()
    state = as_dict(await sentinel.read("SENTINEL", "MASTER", service))
    host, port = await sentinel.read("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)
    is_promoted = (host, port) != (state["ip"], state["port"])  # If so, the state is of the old primary.
    return Opinion(
        epoch=int(state["config-epoch"]),
        primary=(host.decode(), int(port)),
        heard_at=asked_at - (0 if is_promoted else int(state["last-ok-ping-reply"]) / 1000),
        is_deposing=b"failover_in_progress" in state["flags"] and not is_promoted,
    )


class WatchedServer(Server):
    """Asks all the sentinels, and believes the one that knows of the latest failover.

    The library's class believes the first that answers, which may be cut off from the others, and
    drops sentinels from its list for good when two connections ask at once.
    """

    has_voters = True

    def __init__(
        self, address: str, timeout: float, sentinels: list[Address], service: str, options: Options
    ) -> None:
        """Takes the sentinels' login from the option `sentinel_login`. Their other options are Redis's."""
        theirs = {"login": options.pop("sentinel_login")}
        self.service = service
        self.sentinels = {
            f"{host}:{port}": Shard(
                {**options, **theirs, "host": host, "port": port, "db": 0}, _SENTINEL_TIMEOUT
            )
            for host, port in sentinels
        }
        self._options = options
        super().__init__(address, timeout, Shard(options, timeout, self._find_primary))

    async def link_to(self, address: Address) -> Link:
        """Opens a link to the primary or to any of its replicas."""
        host, port = address
        return await Shard({**self._options, "host": host, "port": port}, self.timeout).connect()

    async def latest_opinion(self, grace: float = _GRACE) -> Opinion:
        return max(await self._gather_opinions(grace))

    async def follow_changes(self) -> None:
        """Closes the links to a deposed primary, which may go on taking writes for a while."""
        while True:
            await asyncio.sleep(_CHECK_PERIOD)
            with contextlib.suppress(*REDIS_TROUBLE):
                self.leave_all_but((await self.latest_opinion()).primary)

    def leave_all_but(self, primary: Address) -> None:
        for link in [link for link in self.shards[0].links if link.address != primary]:
            link.close("Sentinel has named another primary")

    async def rules_out_failover(self, doubt: Doubt) -> bool:
        """Returns whether half of the sentinels have heard from the primary, and none is deposing it.

        Half will do, since a URL that lists two must bear the loss of one. But any one sentinel can be told
        to fail over, so each is given its full time to answer.
        """
        opinions = await self._gather_opinions(grace=_SENTINEL_TIMEOUT if doubt.silent else _GRACE)
        backers = [each for each in opinions if each.primary == doubt.link.address]
        if max(opinions) not in backers or any(each.is_deposing for each in backers):
            return False
        return 2 * sum(each.heard_at > doubt.since for each in backers) >= len(self.sentinels)

    async def _find_primary(self) -> Address:
        """Returns the primary's address, for a new link.

        It raises during a failover, since a new link would not learn of the replica that is being promoted.
        """
        opinions = await self._gather_opinions()
        primary = max(opinions).primary
        if any(each.is_deposing and each.primary == primary for each in opinions):
            raise MasterDownError("Sentinel is in the course of a failover")
        return primary

    async def _gather_opinions(self, grace: float = _GRACE) -> list[Opinion]:
        """Asks all the sentinels, and returns their answers, waiting only `grace` once most have come."""
        opinions: list[Opinion] = []
        troubles: list[str] = []

        async def ask(name: str, sentinel: Shard) -> None:
            try:
                opinions.append(await opinion_of(sentinel, self.service))
            except REDIS_TROUBLE as trouble:
                troubles.append(f"{name}: {trouble}")

        asking = {asyncio.create_task(ask(*each)) for each in self.sentinels.items()}
        try:
            while asking and len(opinions) <= len(self.sentinels) // 2:
                _, asking = await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
            if asking:
                await asyncio.wait(asking, timeout=grace)
        finally:
            for task in asking:
                task.cancel()
        if not opinions:
            causes = "; ".join(troubles)
            raise MasterNotFoundError(f"no sentinel names a primary for {self.service!r} ({causes})")
        return opinions

    async def close(self) -> None:
        for shard in (*self.shards, *self.sentinels.values()):
            shard.close()
