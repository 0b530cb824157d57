"""Opens the elected primary once it is shown to be fit, and closes every other member's Redis.

Sentinel elects, but it can elect a replica that lacks receipted writes, and it does not notice a primary that
has come back without its data. So a Redis has no users for replicas or nodes until it has been opened. Every
member tends the gate of them all, since the primary's own may be frozen.
"""

import asyncio

import structlog

from broker.background import now
from broker.store.client.link import Argument
from broker.store.members.group import Group
from broker.store.members.rules import Ruling, is_replicated, rule_on
from broker.store.members.sight import Lookout, Sight, User, Verdict

log = structlog.get_logger()

Command = tuple[Argument, ...]

_SILENCE_WAIT = 3  # After a restart, a silent member is waited for so many seconds.


def let_in(group: Group, group_id: str, user: User) -> Command:
    """Returns the command that makes a user. Only a member of this very group can copy or command a Redis."""
    purpose = (user,) if user is User.NODE else (user, group_id)
    return "ACL", "SETUSER", user, "on", group.secret.rule(*purpose), "~*", "&*", "+@all"


def record(marker_key: str, verdict: Verdict) -> Command:
    return "HSET", marker_key, "epoch", verdict.epoch, "primary", verdict.primary


async def tell(sight: Sight, *commands: Command) -> None:
    await asyncio.gather(*(sight.link.call(*command) for command in commands))


class Gate:
    def __init__(self, group: Group, lookout: Lookout) -> None:
        self._group = group
        self._lookout = lookout
        self._closed: tuple[object, float] = None, 0  # This primary has been closed since this time.

    async def close_others(self, sights: list[Sight], verdict: Verdict) -> None:
        """Shuts out the nodes and replicas of any Redis that is no longer the primary."""
        for sight in sights:
            is_deposed = sight.name != verdict.primary and User.NODE in sight.users
            if is_deposed or (sight.follows and sight.users & {User.NODE, User.REPLICA}):
                await tell(sight, ("ACL", "DELUSER", User.NODE, User.REPLICA))

    async def tend(self, primary: Sight, others: list[Sight], verdict: Verdict, group_id: str) -> Ruling:
        """Takes the primary one step towards being open, or towards being replaced."""
        size = len(self._group.names)
        if User.REPLICA in primary.users and primary.progress[0] == verdict.epoch:
            if User.NODE not in primary.users and is_replicated(primary, others, size):
                await tell(primary, let_in(self._group, group_id, User.NODE))
                log.info("the primary is open", member=primary.name, epoch=verdict.epoch)
            return Ruling.OPEN
        if self._closed[0] != (identity := (verdict, primary.info["run_id"])):
            self._closed = identity, now()
        ruling = rule_on(primary, others, size, has_waited=now() - self._closed[1] > _SILENCE_WAIT)
        if ruling is Ruling.OPEN:
            opening = record(self._lookout.marker_key, verdict), let_in(self._group, group_id, User.REPLICA)
            await tell(primary, *opening, ("ACL", "SETUSER", User.SYNCED))
        elif ruling is Ruling.DEPOSE and User.SENTINEL in primary.users:
            # Another member may have opened it during the look, and a replica then only seems to be ahead.
            if (latest := await self._lookout.sight_of(primary.name)).progress != primary.progress:
                return Ruling.WAIT
            log.warning("the elected primary is not used", member=primary.name, cause="others have more data")
            await tell(
                latest, ("ACL", "DELUSER", User.SENTINEL, User.REPLICA)
            )  # The sentinels take it for dead.
        return ruling
