"""Looks at every member's Redis and sentinel, which is all that the members know of each other."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Generic, NamedTuple, TypeVar

from redis.exceptions import AuthenticationError, BusyLoadingError

from broker.store.client.link import REDIS_TROUBLE, Argument, Link, read_info
from broker.store.client.sentinel import Opinion, opinion_of
from broker.store.client.server import as_dict
from broker.store.client.shard import Shard
from broker.store.keys import Keys
from broker.store.members.group import SERVICE, Group

T = TypeVar("T")

_PATIENCE = 0.5  # A member that answered last time has so many seconds to answer again.


class User(StrEnum):
    """One of the users of a member's Redis. A Redis starts with none of them, so each also marks a stage."""

    ADMITTED = (
        "admitted"  # Its data has been found to be the group's, or it has none. Nobody logs in as this.
    )
    SYNCED = "synced"  # It has had the primary's data since it started. Nobody logs in as this either.
    SENTINEL = "sentinel"  # The sentinels can see it, and so can promote it or tell it whom to follow.
    REPLICA = "replica"  # Other members may copy it.
    NODE = "node"  # Nodes may use it.


class Marker(NamedTuple):
    """A hash in the data itself, which says whose it is and how far it has got.

    Redis's own offsets would not do, since they start again when it does.
    """

    group: str
    epoch: int  # This is Sentinel's number for the election of the last primary that was opened.
    primary: str
    batches: int  # So many batches have changed the data.

    @property
    def progress(self) -> tuple[int, int]:
        return self.epoch, self.batches


class Verdict(NamedTuple):
    """The outcome of an election. The greatest is the latest."""

    epoch: int
    primary: str


@dataclass(frozen=True, slots=True, eq=False)
class Sight:
    """One member's Redis, as it was a moment ago."""

    name: str
    # Whoever changes the role of a Redis also closes its connections. So what is sent on this link reaches it
    # in the role in which it was seen, or not at all.
    link: Link
    info: dict[str, Any]
    users: frozenset[str]
    marker: Marker | None

    @property
    def is_loading(self) -> bool:
        return bool(self.info.get("loading"))

    @property
    def has_data(self) -> bool:
        return "db0" in self.info

    @property
    def follows(self) -> str:
        """The member that it is a replica of, or "" if it is none's."""
        return str(self.info.get("master_host", ""))

    @property
    def is_linked(self) -> bool:
        return self.info.get("master_link_status") == "up"

    @property
    def replicas(self) -> dict[str, dict[str, Any]]:
        """What it says of each member that is connected to it as a replica, by the latest connection."""
        return {each["ip"]: each for key, each in self.info.items() if key.removeprefix("slave").isdecimal()}

    @property
    def progress(self) -> tuple[int, int]:
        return self.marker.progress if self.marker else (-1, 0)


class View(NamedTuple):
    """What one look has found. A member that did not answer is not in it."""

    sights: dict[str, Sight]
    opinions: list[Opinion]

    def verdict(self, group: str) -> Verdict | None:
        """Returns the latest election that any sentinel knows of, or that any of the group's data records."""
        markers = (each.marker for each in self.sights.values())
        verdicts = [Verdict(each.epoch, each.primary) for each in markers if each and each.group == group]
        return max(
            [*verdicts, *(Verdict(each.epoch, each.primary[0]) for each in self.opinions)], default=None
        )


class _Poll(Generic[T]):
    """Asks one question of every member, and does not wait again for one that has fallen silent."""

    def __init__(self, shards: dict[str, Shard], ask: Callable[[str, Shard], Awaitable[T]]) -> None:
        self.shards = shards
        self.troubles: dict[str, Exception] = {}  # Each member that failed to answer has the reason here.
        self._ask = ask
        self._asking: dict[str, asyncio.Task[T | None]] = {}
        self._is_silent: set[str] = set()

    async def answers(self) -> dict[str, T]:
        idle = (name for name in self.shards if name not in self._asking or self._asking[name].done())
        fresh = {name: asyncio.create_task(self._answer_of(name)) for name in idle}
        self._asking |= fresh
        awaited = [task for name, task in fresh.items() if name not in self._is_silent] or [*fresh.values()]
        if awaited:
            await asyncio.wait(awaited, timeout=_PATIENCE)
        self._is_silent |= {name for name, task in fresh.items() if not task.done()}
        return {name: answer for name, task in fresh.items() if task.done() and (answer := task.result())}

    async def _answer_of(self, name: str) -> T | None:
        try:
            answer = await self._ask(name, self.shards[name])
        except REDIS_TROUBLE as trouble:
            self.troubles[name] = trouble
            return None
        self._is_silent.discard(name)
        self.troubles.pop(name, None)
        return answer

    def close(self) -> None:
        for task in self._asking.values():
            task.cancel()
        for shard in self.shards.values():
            shard.close()


class Lookout:
    """Keeps a link to each member's Redis and sentinel, and looks at them all when it is asked to."""

    def __init__(self, group: Group) -> None:
        self.marker_key = Keys(group.settings.namespace, cluster=False).members
        self._redises = _Poll({name: group.redis_of(name) for name in group.names}, self.sight_of)
        self._sentinels = _Poll(
            {name: group.sentinel_of(name) for name in group.names},
            lambda _, sentinel: opinion_of(sentinel, SERVICE),
        )
        self._tuned: Link | None = None
        self._looking = asyncio.Lock()

    async def look(self) -> View:
        """Asks the sentinels last, so that no Redis is seen to follow a primary that they have not named."""
        async with self._looking:
            return View(await self._redises.answers(), [*(await self._sentinels.answers()).values()])

    async def sight_of(self, name: str, shard: Shard | None = None) -> Sight:
        link = await (shard or self._redises.shards[name]).reads.link()
        info, users, fields = await asyncio.gather(
            link.call("INFO", "server", "persistence", "stats", "replication", "keyspace"),
            link.call("ACL", "USERS"),
            link.call("HGETALL", self.marker_key),
            return_exceptions=True,
        )
        is_loading = isinstance(fields, BusyLoadingError)
        for reply in info, users, [] if is_loading else fields:
            if isinstance(reply, BaseException):
                raise reply
        assert isinstance(info, bytes)
        assert isinstance(users, list)
        figures = read_info(info) | ({"loading": 1} if is_loading else {})
        marker = _marker_in(as_dict(fields)) if isinstance(fields, list) else None
        return Sight(name, link, figures, frozenset(map(bytes.decode, users)), marker)

    async def tune_sentinel(self, name: str, command: tuple[Argument, ...]) -> None:
        """Sends a command once on each link to a member's sentinel, and so again after it has restarted."""
        link = await self._sentinels.shards[name].reads.link()
        if link is not self._tuned:
            self._tuned = link
            await link.call(*command)

    def has_sentinel(self, name: str) -> bool:
        return name not in self._sentinels.troubles

    def why_silent(self, name: str) -> str:
        """Says, for an operator, why a member's Redis has not answered."""
        trouble = self._redises.troubles.get(name)
        if isinstance(trouble, AuthenticationError) or "CERTIFICATE_VERIFY_FAILED" in str(trouble):
            return "it has another peer_secret"
        return str(trouble or "it does not answer")

    def close(self) -> None:
        self._redises.close()
        self._sentinels.close()


def _marker_in(fields: dict[str, bytes]) -> Marker | None:
    with contextlib.suppress(KeyError, ValueError):
        group, primary = fields["group"].decode(), fields["primary"].decode()
        return Marker(group, int(fields["epoch"]), primary, int(fields.get("batches", 0)))
    return None
