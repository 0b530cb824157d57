"""Waits until replicas have a write, so that a failover does not undo it.

Redis replicates after it answers, and a failover may promote any replica. So unless `wait_replicas` gives a
number, a write counts once every *awaited* replica has it. A replica is awaited from when it comes online.

A replica that stops confirming has either failed or is being promoted, and the primary cannot tell which.
Writes therefore stall until the server's topology rules a failover out. Only then is the replica left out,
and it is awaited again once it has caught up.

For example, a primary has the replicas A and B, and Sentinel promotes A. B goes on confirming, but A is
silent, so no write counts. The sentinels report the failover, so A stays awaited, and the node moves to A
with nothing receipted that A lacks.

Members need not rule a failover out, since their gate opens no primary that lacks what most of them have.
They leave a replica out as soon as it has hung up, or has been silent for a moment.
"""

import asyncio
import contextlib
import re
import weakref
from collections import Counter
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple, Protocol

from redis.exceptions import ResponseError

from broker.config import Settings
from broker.store.client.link import REDIS_TROUBLE, Address, Link, is_forbidden, read_info
from broker.store.client.shard import Shard
from broker.store.health import Health

# These are all in seconds.
_STALL = 1.0  # A replica may be silent for so long before the topology is asked about it.
_LEAST_PATIENCE = 3.0  # This is enough for the stall, and for the topology to answer.
_WAIT = 0.1  # Each WAIT is short, so that a write soon notices that a replica has been left out.
_CHECK_PERIOD = 0.25
_FORBIDDEN_RETRY = 5.0
_RECENTLY = 2.5  # Sentinels ping a primary once a second, so they have heard a healthy one within this time.

_UNKNOWN: Address = "", 0  # This stands for the address of a replica that the node has never seen.

_NO_REPLICA = "a Redis primary has no replica that keeps up, so a failover would lose receipted messages"
_NO_WAIT = "Redis forbids WAIT, so a failover can lose receipted messages; grant +wait"


class Doubt(NamedTuple):
    """A doubt is a reason to ask whether a primary is being replaced."""

    link: Link  # It leads to that primary.
    since: float  # Evidence from before this time, by `time.monotonic`, does not count.
    silent: list[Address]  # These replicas have stopped confirming. There may be none.
    namespace: str


class Topology(Protocol):
    """This is what `Replicas` needs of a server. `Server` in server.py describes each member."""

    has_voters: bool
    shards: list[Shard]

    @property
    def longest_doubt(self) -> float: ...

    async def recall_replicas(self, link: Link, info: dict[str, Any], namespace: str) -> int: ...

    async def record_replicas(self, link: Link, history: str, count: int, namespace: str) -> None: ...

    async def meet_replicas(self, replicas: list[Address]) -> None: ...

    async def rules_out_failover(self, doubt: Doubt) -> bool: ...


class Position(NamedTuple):
    """A position is a point in one primary's history of writes."""

    run: str  # This is Redis's run_id, which names the process.
    offset: int


@dataclass(slots=True)
class _Replica:
    """Records whether writes wait for one replica, and whether it has stopped confirming them."""

    is_awaited: bool = True
    silent_since: float | None = None
    mark: int = 0  # It is silent until it has confirmed this replication offset.


# Replicas behind a proxy may all seem to have one address, so a number tells them apart.
_ReplicaName = tuple[Address, int]


@dataclass(slots=True)
class _Primary:
    """Holds what the node knows of one Redis process that has been a primary."""

    run: str
    is_gated: bool = False  # It is a member's.
    replicas: dict[_ReplicaName, _Replica] = field(default_factory=dict)
    history: str = ""  # This is its replication id, by which a promoted replica names its former primary.
    offset: int = 0  # This is its replication offset, which says how much it has written.
    is_joined: bool = False  # Some replica is connected, though it may still be copying the data.
    has_had_replica: bool = False
    # It had so many replicas before the node met it. If fewer are online, one may be being promoted.
    expected: int = 0
    met_at: float = field(default_factory=monotonic)
    recorded: int | None = None  # This node last recorded so many replicas, for the nodes that start later.
    forbidden_at: float | None = None  # This is when it last refused WAIT.

    @property
    def awaited(self) -> list[_Replica]:
        return [each for each in self.replicas.values() if each.is_awaited]

    @property
    def is_unproven(self) -> bool:
        """Returns whether a replica that it had before the node met it is still unaccounted for."""
        return self.expected > 0

    @property
    def is_settled(self) -> bool:
        """Returns whether every replica that it should have is either confirming or has been left out."""
        return not self.is_unproven and all(each.silent_since is None for each in self.awaited)

    def learn(self, info: dict[str, Any]) -> None:
        """Updates the record from the primary's answer to INFO replication."""
        if info["role"] != "master":
            raise ConnectionError("the primary has become a replica")
        self.history, self.offset = str(info.get("master_replid")), info.get("master_repl_offset", 0)
        self.is_joined = bool(info.get("connected_slaves"))
        online = _online_replicas(info)
        for name, offset in online.items():
            if name not in self.replicas or offset >= min(self.replicas[name].mark, self.offset):
                self.replicas[name] = _Replica()
                self.has_had_replica = True
        if len(online) >= self.expected:
            self.expected = 0
        for name in self.replicas.keys() - online.keys():
            if self.replicas[name].is_awaited and not self.is_gated:
                self.doubt(self.replicas[name], monotonic(), self.offset)
            else:
                del self.replicas[name]

    def doubt(self, replica: _Replica, since: float, mark: int) -> None:
        """Counts the replica as silent until it confirms the offset `mark`, unless it is silent already."""
        if replica.silent_since is None:
            replica.silent_since, replica.mark = since, mark


def _online_replicas(info: dict[str, Any]) -> dict[_ReplicaName, int]:
    """Returns the offset that each online replica has confirmed. A frozen one stays online for a minute."""
    offsets, seen = {}, Counter[Address]()
    for name, replica in info.items():
        if re.fullmatch(r"slave\d+", name) and replica["state"] == "online":
            seen[address := (str(replica["ip"]), replica["port"])] += 1
            offsets[address, seen[address]] = replica["offset"]
    return offsets


class Replicas:
    """Knows each primary's replicas. After a write, await `confirm` with the link that wrote."""

    def __init__(self, server: Topology, settings: Settings, health: Health) -> None:
        self._server = server
        self._health = health
        self._namespace = settings.namespace
        self._timeout = settings.redis_timeout
        self._is_private = settings.has_one_redis
        self._fewest = settings.majority - 1  # Members never go on with fewer replicas, whatever has failed.
        self._fixed = 0 if self._is_private else settings.wait_replicas
        self.may_be_wanted = self._fixed != 0  # While this is false, `confirm` would return at once.
        self._by_link: weakref.WeakKeyDictionary[Link, _Primary] = weakref.WeakKeyDictionary()
        self._by_run: dict[str, _Primary] = {}
        # Each is the primary that was last met at the address.
        self._by_address: dict[Address, _Primary] = {}
        self._waits: weakref.WeakKeyDictionary[Link, tuple[asyncio.Future[Any], asyncio.Future[Any]]]
        self._waits = weakref.WeakKeyDictionary()

    @property
    def may_exist(self) -> bool:
        """Whether any primary has replicas, has had some, or has not been looked at yet."""
        if self._is_private:
            return False
        primaries = (self._by_address.get(shard.address) for shard in self._server.shards)
        return any(not each or each.is_joined or each.has_had_replica for each in primaries)

    # Confirming writes

    async def confirm(self, link: Link) -> None:
        """Returns once the link's answered writes may be receipted.

        A short count undoes nothing, so it is treated like a lost reply: the link closes, and this raises.
        """
        if self._fixed == 0:
            return
        if self._fixed is None:
            if await self._confirm_by_all(link):
                return
            cause = "a replica has stopped answering, and the primary may be about to be replaced"
            if self._fewest:
                cause = "most members have not confirmed the write"
        else:
            count, _ = await self._wait(link, self._fixed, self._timeout / 2)
            if count >= self._fixed:
                return
            cause = f"only {count} of {self._fixed} replicas answered (wait_replicas)"
        link.close(cause)
        raise ConnectionError(cause)

    async def _confirm_by_all(self, link: Link) -> bool:
        """Waits until every awaited replica has the link's writes. Returns False if that takes too long."""
        primary = self._by_link.get(link) or await self._look_at(link)
        deadline = monotonic() + max(self._timeout / 2, _LEAST_PATIENCE + self._server.longest_doubt)
        if primary.is_joined and not primary.awaited:  # A replica may have caught up since the last check.
            await self._look_at(link)
        while (primary.awaited or primary.is_unproven or self._fewest) and not self._has_just_refused_wait(
            primary
        ):
            if (began := monotonic()) > deadline:
                return False
            try:
                count, info = await self._wait(link, max(len(primary.awaited), self._fewest, 1), _WAIT)
            except ResponseError as error:
                if not is_forbidden(error):
                    raise
                primary.forbidden_at = monotonic()
                self._report()
                break
            primary.forbidden_at = None
            # WAIT gives only a count. INFO shows whether a newcomer was counted in place of a silent replica.
            primary.learn(read_info(info))
            if count >= max(len(primary.awaited), self._fewest) and primary.is_settled:
                break
            # All are doubted, and the healthy ones are cleared in the next round.
            if count < len(primary.awaited):
                for replica in primary.awaited:
                    primary.doubt(replica, began, primary.offset)
            else:
                await asyncio.sleep(_WAIT / 10)
        return True

    @staticmethod
    def _has_just_refused_wait(primary: _Primary) -> bool:
        """Returns whether the primary has refused WAIT so lately that asking again is of no use."""
        return primary.forbidden_at is not None and monotonic() < primary.forbidden_at + _FORBIDDEN_RETRY

    async def _wait(self, link: Link, count: int, seconds: float) -> tuple[int, bytes]:
        """Returns how many replicas have the link's writes, and the INFO that lists the replicas.

        A WAIT holds up its link, so callers share one. While it is unanswered, it follows all answered
        writes.
        """
        waiting, both = self._waits.get(link, (None, None))
        if not (waiting and both) or waiting.done():
            waiting = link.call("WAIT", count, max(1, round(seconds * 1000)))
            both = asyncio.gather(waiting, link.call("INFO", "replication"), return_exceptions=True)
            self._waits[link] = waiting, both
        replies: tuple[Any, Any] = await asyncio.shield(both)
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies[0], replies[1]

    # Checks before an act that cannot be undone, which apply whatever `wait_replicas` says

    async def position(self, link: Link) -> Position:
        """Returns how far the link's primary has got in its writes, for a later `is_lasting`."""
        primary = await self._look_at(link)
        return Position(primary.run, primary.offset)

    async def is_lasting(self, link: Link, position: Position) -> bool:
        """Returns whether no failover can take Redis back to before this position.

        Replicas report their offsets once a second, so the position should be older than that.
        """
        primary = await self._look_at(link, confirming=position.offset)
        if primary.run != position.run or not primary.is_settled or len(primary.awaited) < self._fewest:
            return False
        if self._is_private:
            return True
        return await self._server.rules_out_failover(
            Doubt(link, monotonic() - _RECENTLY, [], self._namespace)
        )

    # Keeping track of replicas

    async def watch(self) -> None:
        """Checks each shard's replicas at intervals. A shard that is slow does not hold up the others."""
        checks: dict[Shard, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while not self._is_private:
                for shard in self._server.shards:
                    if shard not in checks or checks[shard].done():
                        checks[shard] = group.create_task(self._check(shard))
                await asyncio.sleep(_CHECK_PERIOD)

    async def _check(self, shard: Shard) -> None:
        """Brings one primary's record up to date, and stores its number of replicas for other nodes."""
        with contextlib.suppress(*REDIS_TROUBLE):  # The commit loop reports outages.
            primary = await self._look_at(link := await shard.reads.link())
            await self._server.meet_replicas([address for address, _ in primary.replicas])
            await self._settle_doubts(link, primary)
            if primary.is_settled and primary.recorded != (count := len(primary.awaited)):
                await self._server.record_replicas(link, primary.history, count, self._namespace)
                primary.recorded = count
            if primary.forbidden_at and not self._has_just_refused_wait(primary):
                # An idle shard has no write that would find out that WAIT is allowed again.
                primary.forbidden_at = monotonic()
                await link.call("WAIT", 0, 1)
                primary.forbidden_at = None

    async def _settle_doubts(self, link: Link, primary: _Primary) -> None:
        """Leaves out the replicas that have been silent for a while, if none of them is being promoted."""
        now = monotonic()
        silent = {
            name: (replica, replica.silent_since)
            for name, replica in primary.replicas.items()
            if replica.is_awaited
            and replica.silent_since is not None
            and now - replica.silent_since >= _STALL
        }
        if silent or primary.is_unproven:
            addresses = [address for address, _ in silent]
            times = [since for _, since in silent.values()]
            if primary.is_unproven:  # Voters can vouch for the moments before the node met it.
                addresses.append(_UNKNOWN)
                times.append(now - _RECENTLY if self._server.has_voters else primary.met_at)
            doubt = Doubt(link, max(times), addresses, self._namespace)
            if primary.is_gated or await self._server.rules_out_failover(doubt):
                primary.expected = 0
                for replica, _ in silent.values():  # One that has caught up meanwhile has a new record.
                    replica.is_awaited = False
                self._report()

    async def _look_at(self, link: Link, confirming: int = 0) -> _Primary:
        """Reads a primary's list of replicas, and returns its updated record.

        A replica that has not confirmed the offset `confirming` counts as silent.
        """
        primary = self._by_link.get(link)
        info = await (link.info("replication") if primary else link.info("server", "replication"))
        primary = self._by_link[link] = primary or await self._identify(link, info)
        primary.learn(info)
        for name, offset in _online_replicas(info).items():
            if offset < confirming:
                primary.doubt(primary.replicas[name], monotonic(), confirming)
        if primary.is_unproven:
            await self._settle_doubts(link, primary)
        self._report()
        return primary

    async def _identify(self, link: Link, info: dict[str, Any]) -> _Primary:
        """Finds or makes the record of the process that a new link has reached."""
        run = str(info.get("run_id", link.address))
        earlier = self._by_address.get(link.address)
        if run not in self._by_run:
            expected, is_gated = 0, self._fewest > 0
            if not (self._is_private or is_gated):
                expected = await self._server.recall_replicas(link, info, self._namespace)
            has_had_replica = bool(expected or (earlier and earlier.has_had_replica))
            self._by_run.setdefault(
                run, _Primary(run, is_gated, expected=expected, has_had_replica=has_had_replica)
            )
        primary = self._by_address[link.address] = self._by_run[run]
        return primary

    def _report(self) -> None:
        """Updates `may_be_wanted` and the health warnings about replicas, unless their number is fixed."""
        if self._fixed is not None:
            return
        has_voters = self._server.has_voters
        current = [each for shard in self._server.shards if (each := self._by_address.get(shard.address))]
        self.may_be_wanted = has_voters or any(
            each.replicas or each.is_joined or each.is_unproven for each in self._by_link.values()
        )
        is_alone = any(
            not (each.awaited or each.is_unproven)
            and (has_voters or each.has_had_replica)
            and not self._fewest
            for each in current
        )
        self._health.note("no_replica", _NO_REPLICA, applies=is_alone)
        self._health.note("wait_forbidden", _NO_WAIT, applies=any(each.forbidden_at for each in current))
