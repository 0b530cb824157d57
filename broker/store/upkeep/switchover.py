"""Moves the primary to one of its replicas on purpose, under any Sentinel, so that no client notices.

`SENTINEL FAILOVER` promotes a replica while the primary is still taking writes, and names it only a second
later. So this does the steps itself, in an order that loses nothing:

1. Every node finishes its batch in flight, and sends no more.
2. The primary stops taking writes and pinging its replicas, and the replica catches up.
3. Most sentinels vote for this switchover, as they would for a failover, so that no other has its epoch.
4. The replica is promoted, and the sentinels are told, in the message by which they tell each other.
5. The other servers follow it. Each node finds Redis just as it left it, and so keeps its lease.

If it stops before step 4, the nodes go on as before. After that, the sentinels finish it.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

import structlog
from redis.exceptions import ResponseError

from broker.background import now
from broker.model.errors import ClientError, Conflict, quoted
from broker.store.client.link import REDIS_TROUBLE, Address, Argument, Link, masking_trouble
from broker.store.client.sentinel import WatchedServer
from broker.store.client.server import as_dict
from broker.store.client.shard import Shard
from broker.store.cluster.slots import Slots
from broker.store.events.peers import Peers
from broker.store.members.gate import Command, let_in, record
from broker.store.members.group import Group
from broker.store.members.sight import User, Verdict

log = structlog.get_logger()

T = TypeVar("T")

# These are all in seconds.
_CATCH_UP_TIME = 1  # The sentinels would take a primary that was paused for much longer for dead.
_STAND_STILL_TIME = 3  # A node waits for a new primary for so long.
_LISTENERS_TIME = 0.3  # It then waits for so long for the other nodes, which would miss its topics' messages.
_ANSWER_TIME, _POLL_PAUSE = 0.25, 0.01
_LOCK_TIME = 10
_MOST_BALLOTS = 16
_PING_PERIOD, _HARDLY_EVER = "repl-ping-replica-period", 2**31 - 1


class Switched(NamedTuple):
    old: str
    new: str
    pause: float  # No batch ran for so many seconds.


def _spelt(address: Address) -> str:
    return "{}:{}".format(*address)


async def _run(link: Link, *commands: Command) -> None:
    await asyncio.gather(*(link.call(*command) for command in commands))


async def _configure(link: Link, *words: Argument) -> Any:
    """Runs a CONFIG command. It returns None if Redis refuses, since a switchover can do without."""
    with contextlib.suppress(ResponseError):
        return await link.call("CONFIG", *words)
    return None


@contextlib.asynccontextmanager
async def _without_pings(primary: Link) -> AsyncIterator[None]:
    """Keeps a primary from pinging its replicas, which it does even while it takes no writes.

    A ping counts as data. After the promotion, one would put the other servers ahead of the new primary, and
    each would then have to copy it whole.
    """
    if usual := await _configure(primary, "GET", _PING_PERIOD):
        await _configure(primary, "SET", _PING_PERIOD, _HARDLY_EVER)
    try:
        yield
    finally:
        if usual:
            with contextlib.suppress(*REDIS_TROUBLE):
                await _configure(primary, "SET", *usual)


class Switchover:
    """Leads a switchover, and has its node take part in those that others lead."""

    def __init__(self, slots: Slots, peers: Peers, group: Group | None) -> None:
        self._slots = slots
        self._state = slots.state
        self._peers = peers
        self._group = group
        self._is_called_off = asyncio.Event()
        self._has_moved = asyncio.Event()
        peers.answerers["stand still"] = self._stand_still
        peers.answerers["go on"] = self._go_on

    @property
    def _server(self) -> WatchedServer:
        if not isinstance(server := self._state.server, WatchedServer):
            raise Conflict("a switchover needs members or Sentinel; on a Cluster, use CLUSTER FAILOVER")
        return server

    # Taking part

    async def _stand_still(self, epoch: int) -> None:
        """Answers once the node has no batch in flight. It sends the next to the primary that follows."""
        is_still = asyncio.Event()
        self._is_called_off.clear()
        self._has_moved.clear()

        async def interlude() -> None:
            is_still.set()
            try:
                await self._move_over(epoch)
            finally:
                self._has_moved.set()

        self._slots.home.stand_still(interlude)
        await is_still.wait()

    async def _go_on(self) -> None:
        self._is_called_off.set()

    async def _move_over(self, epoch: int) -> None:
        deadline = now() + _STAND_STILL_TIME
        while (opinion := await self._server.latest_opinion(grace=0)).epoch <= epoch:
            if self._is_called_off.is_set() or now() > deadline:
                return
            await asyncio.sleep(_POLL_PAUSE)
        self._server.leave_all_but(opinion.primary)
        while True:
            try:
                await self._slots.home.move_over()
                break
            except REDIS_TROUBLE:  # The new primary may not be ready for a moment.
                if now() > deadline:
                    raise
                await asyncio.sleep(_POLL_PAUSE)
        deadline = now() + _LISTENERS_TIME
        with contextlib.suppress(ClientError):
            while now() < deadline and not await self._peers.are_all_listening():  # noqa: ASYNC110
                await asyncio.sleep(_POLL_PAUSE)

    # Leading

    async def primary(self) -> Address:
        with masking_trouble():
            return (await self._server.latest_opinion()).primary

    async def lead(self, to: str = "", away_from: str = "") -> Switched | None:
        """Moves the primary to the replica at `to`, or else to the one that is least behind.

        It returns None if `away_from` is given and is not the primary's host. It raises Conflict if the move
        cannot be made, and then nothing has changed.
        """
        server, lock = self._server, self._state.keys.in_slot(self._state.keys.home, "switchover")
        with masking_trouble(), contextlib.ExitStack() as links:
            opinion = await server.latest_opinion()
            if away_from not in ("", opinion.primary[0]):
                return None
            if to in (opinion.primary[0], _spelt(opinion.primary)):
                raise Conflict(f"{quoted(to)} is the primary already")
            if opinion.is_deposing:
                raise Conflict("a failover is under way")
            old = links.enter_context(contextlib.closing(await self._link_to(opinion.primary)))
            replicas = [
                links.enter_context(contextlib.closing(each)) for each in await self._replicas_of(old)
            ]
            new = await self._choose(replicas, to)
            if not await old.call("SET", lock, self._state.node, "NX", "EX", _LOCK_TIME):
                raise Conflict("another switchover is under way")
            began = time.monotonic()
            try:
                others = [each for each in replicas if each is not new]
                async with _without_pings(old):
                    await self._peers.ask_all("stand still", epoch=opinion.epoch)
                    await self._switch(old, new, others, opinion.epoch)
            except (ClientError, *REDIS_TROUBLE):
                await _run(old, ("CLIENT", "UNPAUSE"), ("UNLINK", lock))
                await self._peers.ask_all("go on")
                raise
            await self._has_moved.wait()
            done = Switched(_spelt(old.address), _spelt(new.address), round(time.monotonic() - began, 3))
            if not self._group:  # Each server saves its role, as a sentinel would have had it do.
                saving = (_configure(each, "REWRITE") for each in (old, *replicas))
                await asyncio.gather(*saving, return_exceptions=True)
            await server.read(self._state.keys.home, "UNLINK", lock)
        log.info("the primary was moved", **done._asdict())
        return done

    async def _link_to(self, address: Address) -> Link:
        """A member's replica has no user for nodes, so it is reached as by another member."""
        if self._group:
            return await self._group.redis_of(address[0]).connect()
        return await self._server.link_to(address)

    async def _replicas_of(self, primary: Link) -> list[Link]:
        """Returns a link to each replica that is in step and answers, with the least behind first."""
        found = (
            each
            for name, each in (await primary.info("replication")).items()
            if name.removeprefix("slave").isdecimal()
        )
        online = sorted(
            (each for each in found if each["state"] == "online"), key=lambda each: -each["offset"]
        )
        attempts = (
            asyncio.wait_for(self._link_to((str(each["ip"]), each["port"])), _CATCH_UP_TIME)
            for each in online
        )
        return [
            each for each in await asyncio.gather(*attempts, return_exceptions=True) if isinstance(each, Link)
        ]

    async def _choose(self, replicas: list[Link], to: str) -> Link:
        if self._group and len(replicas) + 1 < self._group.majority:
            raise Conflict("most members are not in step with the primary")
        for link in replicas:
            if to in ("", link.address[0], _spelt(link.address)) and (await link.info("replication")).get(
                "slave_priority"
            ):
                return link
        listed = ", ".join(_spelt(each.address) for each in replicas)
        raise Conflict(
            f"{quoted(to)} is down, behind or unknown; the replicas in step are {listed}"
            if to and replicas
            else "no replica is in step with the primary"
        )

    async def _switch(self, old: Link, new: Link, others: list[Link], epoch: int) -> None:
        await old.call("CLIENT", "PAUSE", 1000 * _STAND_STILL_TIME, "WRITE")
        offset, deadline = (await old.info("replication"))["master_repl_offset"], now() + _CATCH_UP_TIME
        while (await new.info("replication")).get("slave_repl_offset", 0) < offset:
            if now() > deadline:
                raise Conflict(f"{_spelt(new.address)} has not caught up with the primary")
            await asyncio.sleep(_POLL_PAUSE / 10)
        epoch = await self._win_an_epoch(old.address, epoch)

        # A member's marker gets the epoch only once the sentinels have it, or it could pass for the latest.
        opening: list[Command] = []
        opened: list[Command] = []
        if group := self._group:
            key = self._state.keys.members
            group_id = (await new.call("HGET", key, "group")).decode()
            opening = [let_in(group, group_id, User.REPLICA)]
            opened = [record(key, Verdict(epoch, new.address[0])), let_in(group, group_id, User.NODE)]
        hanging_up = ("CLIENT", "KILL", "TYPE", "normal"), ("CLIENT", "KILL", "TYPE", "pubsub")
        await _run(new, ("REPLICAOF", "NO", "ONE"), *opening)
        await self._announce(new.address, epoch)
        await _run(new, *opened)
        following = "REPLICAOF", *new.address
        # The sentinels or the other members may have done some of this already, and closed these links.
        await asyncio.gather(
            _run(old, following, *hanging_up, ("CLIENT", "UNPAUSE")),
            *(_run(each, following) for each in others),
            return_exceptions=True,
        )

    async def _ask_sentinels(self, ask: Callable[[Shard], Awaitable[T]]) -> list[T]:
        """Returns the answers that come in good time."""
        asking = (asyncio.wait_for(ask(each), _ANSWER_TIME) for each in self._server.sentinels.values())
        return [
            each
            for each in await asyncio.gather(*asking, return_exceptions=True)
            if not isinstance(each, BaseException)
        ]

    async def _win_an_epoch(self, primary: Address, epoch: int) -> int:
        """Returns an epoch in which most sentinels have voted for this switchover.

        They do not say which is the next that they would take, so it tries higher and higher ones.
        """
        candidate, needed = secrets.token_hex(20), len(self._server.sentinels) // 2 + 1
        for ballot in range(_MOST_BALLOTS):
            epoch += 1 << ballot
            request = "SENTINEL", "IS-MASTER-DOWN-BY-ADDR", *primary, epoch, candidate
            votes = await self._ask_sentinels(lambda sentinel: sentinel.read(*request))  # noqa: B023
            if sum(vote[1:] == [candidate.encode(), epoch] for vote in votes) >= needed:
                return epoch
            if len(votes) < needed:
                break
        raise Conflict("most sentinels do not answer, or may not be asked for their votes")

    async def _announce(self, primary: Address, epoch: int) -> None:
        """Tells each sentinel of the new primary, in another's name, since a new name would be a voter."""
        service = self._server.service

        async def announce(sentinel: Shard) -> bool:
            other = as_dict((await sentinel.read("SENTINEL", "SENTINELS", service))[0])
            sender = (other[field].decode() for field in ("ip", "port", "runid"))
            hello = ",".join(map(str, (*sender, epoch, service, *primary, epoch)))
            return bool(await sentinel.read("PUBLISH", "__sentinel__:hello", hello))

        if not await self._ask_sentinels(announce):
            raise Conflict("no sentinel could be told of the new primary")
