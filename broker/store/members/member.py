"""Runs this machine's part of the group: its Redis, its sentinel, and the loop that keeps them in line."""

import asyncio
import contextlib
import math
import secrets
from typing import Self

import structlog

from broker.background import Outage, now
from broker.config import Settings
from broker.store.client.link import REDIS_TROUBLE
from broker.store.members.gate import Gate, let_in, tell
from broker.store.members.group import Group
from broker.store.members.rules import FOUND, Ruling, group_to_join, is_stranded, may_be_elected
from broker.store.members.sentinel import DOWN_AFTER, TUNING, PrivateSentinel
from broker.store.members.sight import Lookout, Sight, User, Verdict, View
from broker.store.private.keeper import cancel
from broker.store.private.server import Directives, PrivateRedis, usable_memory
from broker.store.script import COMMIT, COMMIT_IF_ROOM

log = structlog.get_logger()

_QUICK_LOOK, _SLOW_LOOK = 0.1, 0.5  # seconds between looks, while something is amiss and while all is well
_SENTINELS_TURN = (
    2.5  # A Redis in a role that the sentinels may just have given it is left for so many seconds.
)
_USUAL_PRIORITY = 100
_COPY = "temp-copy.rdb"  # A replica receives all the data in this file, loads it, and never reads it again.
_NO_PAGING = "queues must fit in Redis's memory; set page_store to a folder or bucket that all members share"


class Member:
    """Starts and supervises a member's processes."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._group = Group(settings)
        self._cleanup = contextlib.AsyncExitStack()
        self._group_id = self._name = ""
        self._addresses: list[str] = []
        self._is_open = asyncio.Event()  # The group has had a primary that nodes may use.
        self._astray: tuple[object, float] = None, 0  # Its Redis has had this wrong role since this time.
        self._stranded = -math.inf, -math.inf  # It was found stranded, on and off, between these times.
        self._waiting = Outage("waiting for other members", "the members have found each other")
        self.url = self._group.url
        self.lifelines: list[int] = []

    async def __aenter__(self) -> Self:
        """Joins the group, and returns once that has a primary. Raises StartupError."""
        group = self._group
        if self._settings.page_store is None:
            log.warning("paging is off", effect=_NO_PAGING)
        self._name, self._addresses = await group.find_own_place()
        await asyncio.to_thread(group.prepare)
        async with contextlib.AsyncExitStack() as cleanup:
            redis = PrivateRedis(
                self._settings, self._directives(), ("member", group.secret.password("member"))
            )
            await cleanup.enter_async_context(redis)
            self._lookout = cleanup.enter_context(contextlib.closing(Lookout(group)))
            self._gate = Gate(group, self._lookout)
            self._sentinel = await self._join()
            await cleanup.enter_async_context(self._sentinel)
            self.lifelines = [redis.lifeline.broker_end, self._sentinel.lifeline.broker_end]
            cleanup.push_async_callback(cancel, tending := asyncio.create_task(self._tend_forever()))
            cleanup.push_async_callback(cancel, opening := asyncio.create_task(self._wait_for_primary()))
            for done in (await asyncio.wait([tending, opening], return_when=asyncio.FIRST_COMPLETED))[0]:
                done.result()
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    def _directives(self) -> Directives:
        memory = self._settings.max_memory or usable_memory() // 2
        return {
            **self._group.listening(self._group.redis_port, self._addresses),
            # Nobody can log in as this user. But Redis 7.0 replays its append-only file with this user's
            # permissions, and would leave out every script's writes.
            "user default": ["off", "~*", "&*", "+@all"],
            "user member": ["on", self._group.secret.rule("member"), "~*", "&*", "+@all"],
            "dbfilename": [_COPY],
            "masteruser": [User.REPLICA],
            "replica-announce-ip": [self._name],
            "replica-priority": [0],
            "repl-ping-replica-period": [1],
            "repl-timeout": [15],  # A link that a partition has left dead is made anew after so many seconds.
            "repl-backlog-size": [min(64 * 2**20, memory // 32)],
            "client-output-buffer-limit replica": [max(memory // 2, 2**30), 0, 0],
        }

    # Joining

    async def _join(self) -> PrivateSentinel:
        """Waits until the member's data is known to be the group's. Returns its sentinel, unstarted."""
        group, lookout = self._group, self._lookout
        was_member = await asyncio.to_thread(group.sentinel_file.exists)
        while True:
            view = await lookout.look()
            own, others = view.sights.get(self._name), self._others_in(view)
            with contextlib.suppress(*REDIS_TROUBLE):
                if own and own.marker and not was_member:  # It has been a broker of its own since it left.
                    await tell(own, ("UNLINK", lookout.marker_key))
                elif own and (group_id := group_to_join(own, others, group.names)):
                    return await self._enter(own, view, group_id)
            self._report_silence(view)
            await asyncio.sleep(_QUICK_LOOK)

    async def _enter(self, own: Sight, view: View, group_id: str) -> PrivateSentinel:
        is_founder = group_id == FOUND
        self._group_id = secrets.token_hex(8) if is_founder else group_id
        verdict = Verdict(1, self._name) if is_founder else view.verdict(group_id)
        assert verdict is not None  # Whoever has told it of the group has a marker.
        sentinel = PrivateSentinel(self._group, self._group_id, self._name, self._addresses, verdict)
        await asyncio.to_thread(sentinel.write_file)
        if is_founder:
            fields = "group", self._group_id, "epoch", verdict.epoch, "primary", self._name
            await tell(own, ("HSET", self._lookout.marker_key, *fields))
        log.info(
            "founded a group" if is_founder else "joined the group",
            member=self._name,
            peers=len(self._group.names),
        )
        return sentinel

    def _report_silence(self, view: View) -> None:
        silent = [name for name in self._group.names if name not in view.sights]
        causes = (f"{name} ({self._lookout.why_silent(name)})" for name in silent if name != self._name)
        self._waiting.note(", ".join(causes) or "they have yet to agree on whose data to use")

    def _others_in(self, view: View) -> list[Sight]:
        return [sight for name, sight in view.sights.items() if name != self._name]

    async def _wait_for_primary(self) -> None:
        await self._is_open.wait()
        self._waiting.end()

    # Keeping in line

    async def _tend_forever(self) -> None:
        while True:
            view, is_well = await self._lookout.look(), False
            with contextlib.suppress(*REDIS_TROUBLE):  # The next look will show what has become of it.
                is_well = await self._tend(view)
            if not (is_well or self._is_open.is_set()) and len(view.sights) < self._group.majority:
                self._report_silence(view)
            await asyncio.sleep(_SLOW_LOOK if is_well else _QUICK_LOOK)

    async def _tend(self, view: View) -> bool:
        """Does what one look calls for. Returns whether there is a primary, and this member is in step."""
        verdict = self._sentinel.verdict = max(
            self._sentinel.verdict, view.verdict(self._group_id) or self._sentinel.verdict
        )
        # A member that has yet to be admitted may be empty. It is left out only if its data is another's.
        sights = {
            name: sight
            for name, sight in view.sights.items()
            if (
                sight.marker.group == self._group_id
                if sight.marker
                else not sight.has_data or sight.is_loading
            )
        }
        own, primary = sights.get(self._name), sights.get(verdict.primary)
        await self._gate.close_others([*sights.values()], verdict)
        ruling = None
        if primary and not primary.follows and not primary.is_loading:
            others = [each for each in sights.values() if each is not primary]
            ruling = await self._gate.tend(primary, others, verdict, self._group_id)
        if is_open := bool(primary and User.NODE in primary.users):
            self._is_open.set()
        if own and not own.is_loading:
            others = [each for each in sights.values() if each is not own]
            await self._follow(own, verdict, is_voting=any(each.is_deposing for each in view.opinions))
            if own is primary and self._has_bad_link(own, others):
                await self._hide(own)
            else:
                await self._show(own, is_deposed=own is primary and ruling is Ruling.DEPOSE)
            await self._stand_for_election(own, others, verdict, is_needed=not is_open)
            if own.is_linked:
                with contextlib.suppress(OSError):
                    await asyncio.to_thread((self._settings.data_dir / _COPY).unlink)
        await self._lookout.tune_sentinel(self._name, TUNING)
        return is_open and bool(own and (own is primary or own.is_linked))

    async def _follow(self, own: Sight, verdict: Verdict, *, is_voting: bool) -> None:
        """Makes its Redis a replica of the primary, sooner than a sentinel would."""
        if User.ADMITTED not in own.users:
            password = self._group.secret.password(User.REPLICA, self._group_id)
            await tell(own, ("CONFIG", "SET", "masterauth", password), ("ACL", "SETUSER", User.ADMITTED))
            # Every node would otherwise send these to a new primary, while its clients wait.
            await tell(own, *(("SCRIPT", "LOAD", script.source) for script in (COMMIT, COMMIT_IF_ROOM)))
        if own.is_linked and User.SYNCED not in own.users:
            await tell(own, ("ACL", "SETUSER", User.SYNCED))
        if verdict.primary in (self._name, own.follows):
            self._astray = None, 0
            return
        if self._astray[0] != (role := (verdict, own.follows)):
            self._astray = role, now()
        was_primary = not own.follows and own.marker and own.marker.primary == self._name
        is_unseen = User.SENTINEL not in own.users
        if was_primary or is_unseen or (not is_voting and now() - self._astray[1] > _SENTINELS_TURN):
            log.info("following a primary", member=verdict.primary, epoch=verdict.epoch)
            following = "REPLICAOF", verdict.primary, self._group.redis_port
            closing = "ACL", "DELUSER", User.NODE, User.REPLICA
            await tell(own, closing, following, ("CLIENT", "KILL", "USER", "member"))

    def _has_bad_link(self, own: Sight, others: list[Sight]) -> bool:
        """Whether the primary has been stranded, on and off, for as long as it may be silent.

        The sentinels can miss that. Their new connections get through whenever the link is up, while TCP
        waits ever longer on the old ones of the replicas and the nodes.
        """
        first, last = self._stranded
        is_over = now() - last > DOWN_AFTER
        if is_stranded(own, others, len(self._group.names)):
            self._stranded = first, last = now() if is_over else first, now()
        return not is_over and last - first >= DOWN_AFTER - _SLOW_LOOK

    async def _hide(self, own: Sight) -> None:
        """Has the sentinels take its Redis for dead, so that they elect one that can get writes confirmed."""
        if User.SENTINEL in own.users:
            log.warning("the primary is standing down", cause="its link to most members keeps failing")
            await tell(own, ("ACL", "DELUSER", User.SENTINEL))

    async def _show(self, own: Sight, *, is_deposed: bool) -> None:
        """Lets the sentinels see its Redis. They log in only when they connect, so they have to again."""
        if User.SENTINEL not in own.users and not is_deposed:
            letting_in = let_in(self._group, self._group_id, User.SENTINEL)
            await tell(own, letting_in, ("CLIENT", "KILL", "USER", "default"))

    async def _stand_for_election(
        self, own: Sight, others: list[Sight], verdict: Verdict, *, is_needed: bool
    ) -> None:
        """Tells the sentinels whether to consider its Redis, if that is a replica."""
        if not own.follows:
            return
        priority = _USUAL_PRIORITY if may_be_elected(own, others, verdict.primary) else 0
        if own.info.get("slave_priority") != priority:
            await tell(own, ("CONFIG", "SET", "replica-priority", priority))
        # Sentinel passes over a replica that has long been cut off, though it may have the most. Following
        # the primary afresh starts that clock again.
        is_overlooked = int(own.info.get("master_link_down_since_seconds", 0)) > 5 * DOWN_AFTER
        if priority and is_needed and is_overlooked and len(others) + 1 >= self._group.majority:
            following = "REPLICAOF", own.follows, self._group.redis_port
            await tell(own, ("MULTI",), ("REPLICAOF", "NO", "ONE"), following, ("EXEC",))
