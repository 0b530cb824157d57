"""Finds each slot's primary in a Redis Cluster, and follows failovers and slots that move."""

import asyncio
import contextlib
import ipaddress
import random
from collections.abc import Awaitable, Callable, Iterable
from time import monotonic
from typing import Any, TypeVar

from redis.asyncio import SSLConnection
from redis.crc import REDIS_CLUSTER_HASH_SLOTS
from redis.exceptions import AskError, ClusterDownError, MovedError, ResponseError, TryAgainError

from broker.background import Backoff
from broker.store.client.link import REDIS_TROUBLE, Address, Link, is_forbidden
from broker.store.client.replicas import Doubt
from broker.store.client.server import Server, as_dict
from broker.store.client.shard import Options, Shard

T = TypeVar("T")

_NEWS_TIME = 10  # A primary hears within so many seconds that it has lost slots.
_CHECK_PERIOD = 0.5  # seconds
_ASKED_AT_ONCE = 3  # Each check asks so many members for the map of slots.
_FIRST_PAUSE, _LAST_PAUSE = 0.005, 0.1  # These are the seconds between attempts at a slot that is not served.
_UNNAMED = "?"  # Redis gives this as the host of a server that should announce a name and does not.
_NO_SLOTS = "no slots are assigned in the cluster"


def _slots_in(ranges: list[Any]) -> int:
    """Counts the slots in an answer to CLUSTER SLOTS."""
    return sum(last + 1 - first for first, last, *_ in ranges)


def _explain(refusal: Exception) -> str:
    """Says why the cluster does not serve a slot, for an error message."""
    if isinstance(refusal, MovedError):
        return "its servers disagree about which of them has it"
    if isinstance(refusal, ClusterDownError):
        return str(refusal)
    return "it is half moved"


def _is_name(host: str) -> bool:
    """Returns whether the host is a name, and not an IP address."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return True
    return False


class Cluster(Server):
    """Keeps a Redis Cluster's map of slots, and sends each call to the primary that has its slot."""

    is_cluster = has_voters = True

    def __init__(self, address: str, timeout: float, seeds: list[Address], options: Options) -> None:
        self._options = options
        self._seeds = seeds
        # A certificate must have the host that is dialled, and the URL shows which kind these ones have.
        is_tls = options.get("connection_class") is SSLConnection
        self._prefers_names = is_tls and any(_is_name(host) for host, _ in seeds)
        self._members = seeds  # These are the primaries and replicas in the latest map.
        # This has every replica that each primary has ever been listed with.
        self._replicas_of: dict[Address, set[Address]] = {}
        self._by_address: dict[Address, Shard] = {}
        self.timeout = timeout
        super().__init__(address, timeout, self._shard_at(seeds[0]))
        # The first seed is taken to own every slot, since a wrong guess is answered with MOVED.
        self._owners = self.shards * REDIS_CLUSTER_HASH_SLOTS

    def _shard_at(self, address: Address) -> Shard:
        if address not in self._by_address:
            host, port = address
            self._by_address[address] = Shard({**self._options, "host": host, "port": port}, self.timeout)
        return self._by_address[address]

    def shard_of(self, slot: int) -> Shard:
        return self._owners[slot]

    async def at(self, slot: int, ask: Callable[[Shard], Awaitable[T]]) -> T:
        """Calls `ask` with the slot's primary, and again while the cluster turns it away, until the timeout.

        An ASK redirection is not followed. A slot's keys are used together, so this waits until they have all
        moved.
        """
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self.timeout
        backoff: Backoff | None = None
        while True:
            shard = self._owners[slot]
            try:
                return await ask(shard)
            except (AskError, TryAgainError, ClusterDownError) as refusal:
                if isinstance(refusal, MovedError):
                    await self._follow(slot, shard, refusal)
                if loop.time() > deadline:
                    cause = _explain(refusal)
                    raise ConnectionError(f"the cluster does not serve slot {slot}: {cause}") from None
            if backoff:
                await backoff.pause()
            else:  # The second attempt comes at once, since a MOVED has usually just shown where to ask.
                backoff = Backoff(_FIRST_PAUSE, _LAST_PAUSE)
                await asyncio.sleep(0)

    async def _follow(self, slot: int, asked: Shard, moved: MovedError) -> None:
        """Notes the slot's new owner after a MOVED.

        MOVED gives only one form of the owner's host. If that form will not do, the full map is read.
        """
        if not (self._prefers_names or moved.host == _UNNAMED):
            self._owners[slot] = self._shard_at((moved.host or asked.address[0], moved.port))
        elif self._owners[slot] is asked:
            await self._ask([asked.address])

    async def discover(self) -> None:
        await self._ask(self._seeds)

    async def follow_changes(self) -> None:
        """Reads the map again at intervals, and closes the silent links to servers that are not primaries."""
        while True:
            await asyncio.sleep(_CHECK_PERIOD)
            known = list({*self._members, *self._seeds})
            with contextlib.suppress(*REDIS_TROUBLE):
                async with asyncio.timeout(_CHECK_PERIOD):
                    await self._ask(random.sample(known, min(len(known), _ASKED_AT_ONCE)))
            # A server that has only lost its last slot still answers, and its replies must not be lost.
            for shard in set(self._by_address.values()).difference(self.shards):
                for link in [link for link in shard.links if link.silence > 2 * _CHECK_PERIOD]:
                    link.close("the shard has another primary")

    async def recall_replicas(self, link: Link, info: dict[str, Any], namespace: str) -> int:
        return len(self._replicas_of.get(link.address, ()))

    async def record_replicas(self, link: Link, history: str, count: int, namespace: str) -> None:
        """Does nothing, since the cluster keeps its own record of replicas."""

    async def rules_out_failover(self, doubt: Doubt) -> bool:
        """Returns whether most primaries are in touch with the doubted one, and no replica has replaced it.

        A failover takes the votes of most primaries, unless an operator tells a replica to take over. What a
        primary publishes reaches those that are in touch with it.
        """
        link = doubt.link
        channel = "{}:echo:{}:{}".format(doubt.namespace, *link.address)

        # A replica that takes over before it has heard of all its primary's slots gets only some, and both
        # are then primaries. The old one may have taken writes for the slots that it lost. So until those
        # writes have timed out, a replica that has become a primary is a sign of a failover too.
        is_recent = monotonic() < doubt.since + self.timeout + _NEWS_TIME
        rivals = self._replicas_of.get(link.address, set()).union(doubt.silent) if is_recent else set()

        async def is_replaced_for(member: Shard) -> bool:
            """Returns whether this member's map lacks the doubted primary, or has a rival as a primary.

            A member that has been reset knows no primaries at all, and so has no opinion.
            """
            ranges = await member.read("CLUSTER", "SLOTS")
            primaries = {self._address_of(each[2], member.address[0]) for each in ranges}
            return bool(primaries) and (link.address not in primaries or not rivals.isdisjoint(primaries))

        async def has_taken_over(replica: Address) -> bool:
            with contextlib.suppress(*REDIS_TROUBLE):
                async with asyncio.timeout(_CHECK_PERIOD):
                    return await is_replaced_for(self._shard_at(replica))
            return False

        async def backs(voter: Shard) -> bool:
            """Returns whether another primary still lists the doubted one, and hears what it publishes."""
            heard = asyncio.Event()
            try:
                async with asyncio.timeout(_CHECK_PERIOD):
                    if await is_replaced_for(voter):
                        return False
                    with contextlib.closing(await voter.connect()) as other:
                        other.on_message = lambda *_: heard.set()
                        await other.call("SUBSCRIBE", channel)
                        await link.call("PUBLISH", channel, "")
                        return await heard.wait()
            except ResponseError as error:
                return is_forbidden(error)  # Then it has to be enough that this node reaches it.
            except REDIS_TROUBLE:
                return False

        others = [shard for shard in self.shards if shard.address != link.address]
        replicas = self._replicas_of.get(link.address, set())
        if len(others) == len(self.shards) or any(shard.address in rivals for shard in others):
            return False
        if not (replicas or doubt.silent):
            return True
        backing, takeovers = await asyncio.gather(
            asyncio.gather(*map(backs, others)), asyncio.gather(*map(has_taken_over, replicas))
        )
        return 2 * (1 + sum(backing)) > 1 + len(others) and not any(takeovers)

    async def _ask(self, members: list[Address]) -> None:
        """Asks these members for the map of slots, and believes the first that answers.

        If that one is behind, a MOVED or the next check puts it right. A map with gaps would hide whole
        shards from scans and backups, so the fullest is sought first.
        """
        informant, ranges = await self._first_map(members)
        with contextlib.suppress(*REDIS_TROUBLE):
            async with asyncio.timeout(_CHECK_PERIOD / 2):
                while (known := _slots_in(ranges)) < REDIS_CLUSTER_HASH_SLOTS:
                    listed = [self._address_of(each, informant) for _, _, *some in ranges for each in some]
                    informant, ranges = await self._first_map({*self._members, *listed}, known)
        self._learn(informant, ranges)

    async def _first_map(self, members: Iterable[Address], more_than: int = 0) -> tuple[str, list[Any]]:
        """Returns the first host to answer CLUSTER SLOTS with more than so many slots, and its answer."""

        async def ask(address: Address) -> tuple[str, Any]:
            try:
                return address[0], await self._shard_at(address).read("CLUSTER", "SLOTS")
            except REDIS_TROUBLE as trouble:
                return address[0], trouble

        asking = [asyncio.create_task(ask(address)) for address in members]
        try:
            for answer in asyncio.as_completed(asking):
                host, ranges = await answer
                if isinstance(ranges, list) and _slots_in(ranges) > more_than:
                    return host, ranges
            raise ranges if isinstance(ranges, Exception) else ConnectionError(_NO_SLOTS)
        finally:
            for task in asking:
                task.cancel()

    def _learn(self, informant: str, ranges: list[Any]) -> None:
        """Takes in an answer to CLUSTER SLOTS, which the host `informant` gave."""
        members: dict[Address, None] = {}
        primaries: dict[Shard, None] = {}
        for first, last, *servers in ranges:
            addresses = [self._address_of(server, informant) for server in servers]
            primary = self._shard_at(addresses[0])
            self._owners[first : last + 1] = [primary] * (last + 1 - first)
            members.update(dict.fromkeys(addresses))
            primaries[primary] = None
            self._replicas_of.setdefault(addresses[0], set()).update(addresses[1:])
        self._members, self.shards = list(members), list(primaries)

    def _address_of(self, server: list[Any], informant: str) -> Address:
        """Returns the address at which to dial a server that CLUSTER SLOTS lists.

        The entry has the server's preferred host, its port, its id, and then its other hosts.
        """
        preferred, port, _, *more = server
        others = as_dict(more[0]) if more else {}
        if self._prefers_names and others.get("hostname"):
            preferred = others["hostname"]
        elif preferred == _UNNAMED.encode():
            preferred = others.get("ip")
        # With no host, a server is at the same one as the informant.
        return preferred.decode() if preferred else informant, port

    async def close(self) -> None:
        for shard in self._by_address.values():
            shard.close()
