"""Waiting until replicas have a write, so that a failover does not undo it.

If `wait_replicas` is set, that many must confirm each write. If it is not, a primary that can fail over
waits for one replica whenever it has one. When its replicas stop confirming, either they have failed or the
primary is cut off and about to be replaced. So it goes on alone only once the servers that would vote on a
failover are shown to be in touch with it.
"""

import asyncio
import contextlib
import re
import time
import weakref
from dataclasses import dataclass
from typing import Any, Protocol

from redis.exceptions import ResponseError

from broker.config import Settings
from broker.store.client.link import REDIS_TROUBLE, Address, Link, is_forbidden
from broker.store.client.shard import Shard
from broker.store.health import Health

# These are all in seconds.
_STALL = 1.0  # how long replicas may be silent before the primary goes on without them
_LEAST_PATIENCE = 3.0  # enough for the stall, and for the voters to be asked
_SHORT_WAIT = 0.1  # for each WAIT while the replicas are in doubt
_CHECK_PERIOD = 0.25
_FORBIDDEN_RETRY = 5.0

_NO_REPLICA = "a Redis primary has no replica that keeps up, so a failover would lose receipted messages"
_NO_WAIT = "Redis forbids WAIT, so a failover can lose receipted messages; grant +wait"


class Topology(Protocol):
    can_fail_over: bool
    shards: list[Shard]

    async def is_undisputed(self, link: Link, since: float, namespace: str) -> bool: ...


@dataclass
class _Primary:
    is_alone: bool  # Writes do not wait, since it has no replica that keeps up.
    doubted_since: float | None = None  # when its replicas stopped confirming
    # The replication offset that a replica must reach to count again. None asks the next check to set it.
    mark: int | None = 0
    forbidden_at: float | None = None  # when it last refused WAIT


class Replicas:
    """After a write, ask `wanted`, and unless that is 0, await `confirm`. Both take the link that wrote."""

    def __init__(self, server: Topology, settings: Settings, health: Health) -> None:
        self._server = server
        self._health = health
        self._namespace = settings.namespace
        self._timeout = settings.redis_timeout
        self._fixed = settings.wait_replicas if server.can_fail_over else settings.wait_replicas or 0
        self.may_be_wanted = self._fixed != 0
        # A deposed primary is remembered, so that it is not taken for one that never had a replica.
        self._primaries: dict[Address, _Primary] = {}
        self._waits: weakref.WeakKeyDictionary[Link, asyncio.Future[Any]] = weakref.WeakKeyDictionary()

    def wanted(self, link: Link) -> int:
        """How many replicas a write on this link must wait for just now."""
        if self._fixed is not None:
            return self._fixed
        if not (primary := self._primaries.get(link.address)):
            return 1
        if primary.forbidden_at and time.monotonic() < primary.forbidden_at + _FORBIDDEN_RETRY:
            return 0
        return 0 if primary.is_alone else 1

    async def confirm(self, link: Link) -> None:
        """Return once the link's answered writes may be receipted.

        A short count undoes nothing, so it is treated like a lost reply: the link closes, and this raises.
        """
        if self._fixed is None:
            if await self._confirm_by_any(link):
                return
            cause = "no replica answered, and the primary may be about to be replaced"
        else:
            if (count := await self._wait(link, self._fixed, self._timeout / 2)) >= self._fixed:
                return
            cause = f"only {count} of {self._fixed} replicas answered (wait_replicas)"
        link.close(cause)
        raise ConnectionError(cause)

    async def _confirm_by_any(self, link: Link) -> bool:
        began = time.monotonic()
        if link.address not in self._primaries:
            await self._check(link)
        primary = self._primaries[link.address]
        while self.wanted(link):
            if time.monotonic() - began > max(self._timeout / 2, _LEAST_PATIENCE):
                return False
            patience = _SHORT_WAIT if primary.doubted_since else _STALL
            try:
                count = await self._wait(link, 1, min(patience, self._timeout / 2))
            except ResponseError as error:
                if not is_forbidden(error):
                    raise
                primary.forbidden_at = time.monotonic()
                self._report()
                break
            primary.forbidden_at = None
            if count:
                primary.doubted_since, primary.mark = None, 0
                break
            if not primary.doubted_since:
                primary.doubted_since, primary.mark = began, None
        return True

    async def _wait(self, link: Link, count: int, seconds: float) -> int:
        """A WAIT holds up its link, so callers share one. If unanswered, it follows all answered writes."""
        reply = self._waits.get(link)
        if not reply or reply.done():
            reply = self._waits[link] = link.call("WAIT", count, max(1, round(seconds * 1000)))
        return int(await asyncio.shield(reply))

    # Keeping track of replicas

    async def watch(self) -> None:
        """Runs for as long as the node does. A shard that is slow to answer does not hold up the others."""
        checks: dict[Shard, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while self._fixed is None:
                for shard in self._server.shards:
                    if shard not in checks or checks[shard].done():
                        checks[shard] = group.create_task(self._check_shard(shard))
                await asyncio.sleep(_CHECK_PERIOD)

    async def _check_shard(self, shard: Shard) -> None:
        with contextlib.suppress(*REDIS_TROUBLE):  # The commit loop reports outages.
            primary = await self._check(link := await shard.reads.link())
            if primary.forbidden_at and self.wanted(link):
                await self._probe_permission(link, primary)
            since = primary.doubted_since
            if since and not primary.is_alone and time.monotonic() - since >= _STALL:
                is_safe = await self._server.is_undisputed(link, since, self._namespace)
                primary.is_alone = is_safe and primary.doubted_since == since
                self._report()

    async def _probe_permission(self, link: Link, primary: _Primary) -> None:
        """An idle shard has no write that would find out that WAIT is allowed again."""
        primary.forbidden_at = time.monotonic()
        await link.call("WAIT", 0, 1)
        primary.forbidden_at = None

    async def _check(self, link: Link) -> _Primary:
        info = await link.info("replication")
        if info["role"] != "master":
            raise ConnectionError("the primary has become a replica")
        replicas = (fields for name, fields in info.items() if re.fullmatch(r"slave\d+", name))
        offsets = [each["offset"] for each in replicas if each["state"] == "online"]
        primary = self._primaries.setdefault(link.address, _Primary(is_alone=not offsets))
        # A frozen replica stays online for a minute, so it counts only once it has caught up.
        written = info["master_repl_offset"]
        mark = primary.mark = (
            min(written if primary.mark is None else primary.mark, written) if offsets else 0
        )
        if any(offset >= mark for offset in offsets):
            primary.is_alone, primary.doubted_since, primary.mark = False, None, 0
        elif not primary.doubted_since:
            primary.doubted_since = time.monotonic()
        self._report()
        return primary

    def _report(self) -> None:
        current = [each for shard in self._server.shards if (each := self._primaries.get(shard.address))]
        for name, sentence, applies in (
            ("no_replica", _NO_REPLICA, any(each.is_alone for each in current)),
            ("wait_forbidden", _NO_WAIT, any(each.forbidden_at for each in current)),
        ):
            if applies:
                self._health.warn(name, sentence)
            else:
                self._health.clear(name)
