"""Deletes the pages and bundles that Redis has given up, and thins the bundles that it has given up part of.

The script that stops using a page also enters its name in the slot's `given_up` hash, and only such a name is
ever deleted. What Redis merely does not name proves nothing, since a deposed primary or a copy names too
little. A page is deleted once all of these hold:

- Redis gave it up some seconds ago, or syncs every write, so a crash will not undo that;
- no failover can undo it either (see client/replicas.py);
- this Redis holds the page store's token, and the page is of its own branch (see token.py);
- no backup is running.
"""

import asyncio
import itertools
import math
import re
from time import monotonic
from typing import NamedTuple

import structlog
from redis.crc import key_slot

from broker.background import Job, Retries
from broker.model.errors import ClientError
from broker.store.bundles import Excerpt, slot_of
from broker.store.client.link import REDIS_TROUBLE
from broker.store.client.replicas import Position
from broker.store.cluster.slots import Slots
from broker.store.paging.pages import Pages, PageTrouble, is_anything_paged
from broker.store.paging.token import Token

log = structlog.get_logger()

# A Redis that fails may lose its last writes, and so name a page again. These are seconds.
_GRACE, _GRACE_UNSYNCED = 4, 40
_ROUND, _QUICK_ROUND = 0.1, 0.005  # seconds
_SURVEY_PERIOD = 600
_AT_ONCE, _MOST_IN_A_ROUND = 100, 20_000
_TROUBLES = PageTrouble, ClientError, *REDIS_TROUBLE  # Each is reported where it arises.
_CANNOT_DELETE = "the page store does not delete pages, so it is filling; the log says why"


class _GivenUp(NamedTuple):
    """Lists the pages that one slot had given up by a certain position in its primary's history."""

    pages: list[str]
    position: Position


class Collector:
    """Runs the jobs that delete given-up pages, find the slots that have any, and survey the whole store."""

    def __init__(self, slots: Slots, pages: Pages, token: Token) -> None:
        self._slots = slots
        self._state = slots.state
        self._server = slots.state.server
        self._pages = pages
        self._token = token
        self._grace = _GRACE_UNSYNCED if slots.state.settings.fsync == "no" else _GRACE
        self._is_synced = slots.state.settings.has_one_redis and slots.state.settings.fsync == "always"
        self._first_seen: dict[str, float] = {}  # Each was found among the given up at this time.
        self._strays: set[str] = set()  # These are the files that nothing named at the last survey.
        retries = Retries(_TROUBLES, self._grace)
        self._collecting = Job(slots.spawn, self._collect, retries)
        self._searching = Job(slots.spawn, self._search, retries)
        self.surveying = Job(slots.spawn, self._survey, Retries(_TROUBLES, _SURVEY_PERIOD), _SURVEY_PERIOD)

    def note_given_up(self, slot: int) -> None:
        """Has the slot's given-up pages deleted in the background."""
        if self._pages.store:
            self._collecting.run_soon(slot)

    def search_soon(self) -> None:
        """Has every slot searched for the pages that a node which has gone was about to delete."""
        if self._pages.store:
            self._searching.run_soon()

    async def _search(self) -> None:
        keys = self._state.keys
        if not self._server.is_cluster:
            self.note_given_up(keys.home)
            return
        for role, shard in itertools.product(("given_up", "abandoned"), self._server.shards):
            is_ours = re.compile(re.escape(f"{keys.namespace}:{role}").encode() + rb":\{\d+\}").fullmatch
            async for names in shard.scan(f"{keys.namespace}:{role}:*"):
                for name in filter(is_ours, names):
                    self.note_given_up(key_slot(name))

    async def _collect(self, slot: int) -> None:
        """Deletes what the slot has given up so far, and comes back for as long as it finds any."""
        while await self._server.read(slot, "EXISTS", self._state.keys.abandoned(slot)):
            await self._slots.loop_at(slot).call("count_off_abandoned")
        if not (given_up := await self._find_given_up(slot)):
            return
        pages = given_up.pages
        if self._is_synced:  # New bundles are quicker written over old ones, so those are not kept waiting.
            await asyncio.sleep(_QUICK_ROUND if self._pages.is_writing_bundles else _ROUND)
            pages = self._those_due(pages)
        else:
            await asyncio.sleep(self._grace)
        for start in range(0, len(pages), _AT_ONCE):
            if not await self._may_delete(slot, given_up.position):
                break
            await self._delete(slot, pages[start : start + _AT_ONCE])
        self.note_given_up(slot)

    def _those_due(self, pages: list[str]) -> list[str]:
        """Leaves out what has only just been given up, apart from whole bundles.

        Most bundles that have just become sparse will soon go altogether, and need not be thinned.
        """
        now = monotonic()
        self._first_seen = {page: self._first_seen.get(page, now) for page in pages if slot_of(page) is None}
        return [page for page in pages if self._first_seen.get(page, -math.inf) < now - self._grace]

    async def _find_given_up(self, slot: int) -> _GivenUp | None:
        pages = []
        async for page, _ in self._server.scan_hash(slot, self._state.keys.given_up(slot), 1000):
            pages.append(page)
            if len(pages) == _MOST_IN_A_ROUND:
                break
        pages.sort(
            key=lambda page: bool(Excerpt.of(page))
        )  # Thinning needs room on the disk, so deleting goes first.
        if not pages:
            return None
        self._token.note_use()
        link = await self._server.shard_of(slot).reads.link()
        return _GivenUp(pages, await self._server.replicas.position(link))

    async def _may_delete(self, slot: int, position: Position) -> bool:
        """Returns whether Redis, the token and any backup allow deleting what was given up by this position.

        A backup that begins once pages are given up has no use for them, so it is looked for last.
        """
        keys, shard = self._state.keys, self._server.shard_of(slot)
        return (
            await self._server.replicas.is_lasting(await shard.reads.link(), position)
            and await self._pages.is_pinned()
            and await self._token.may_delete()
            and not await self._server.read(keys.home, "EXISTS", keys.backup)
        )

    async def _delete(self, slot: int, pages: list[str]) -> None:
        """Deletes those of the pages that are of this Redis's branch, and has Redis forget them all.

        The names are read once more, since Redis may have been replaced while they waited.
        """
        branches = await self._server.read(slot, "HMGET", self._state.keys.given_up(slot), *pages)
        given_up = {page: int(branch) for page, branch in zip(pages, branches, strict=True) if branch}
        own = {page: Excerpt.of(page) for page, branch in given_up.items() if branch >= self._token.branch}
        try:
            await self._pages.recycle([page for page, excerpt in own.items() if not excerpt])
            for excerpt in filter(None, own.values()):
                await self._pages.thin(excerpt)
        except PageTrouble as trouble:
            if "page_store_undeleted" not in self._state.health.warnings:
                log.error("cannot delete from the page store", cause=str(trouble))
            self._state.health.warn("page_store_undeleted", _CANNOT_DELETE)
            raise
        self._state.health.clear("page_store_undeleted")
        if given_up:
            await self._slots.loop_at(slot).call("forget_pages", pages=[*given_up])

    # Looking over the whole store

    async def _survey(self) -> None:
        """Lets the token rest if nothing is paged, and reports the files that Redis does not name."""
        self.search_soon()
        if not await is_anything_paged(self._server, self._state.keys):
            await self._token.rest()
        # A page may have come just before the rest began.
        if await is_anything_paged(self._server, self._state.keys):
            self._token.note_use()
        strays = await self._pages.strays_among(await self._pages.names())
        if strays:
            # A bundle is written just before Redis hears of it, and a page may have been deleted meanwhile.
            await asyncio.sleep(self._grace)
            strays = await self._pages.strays_among([*strays]) & {*await self._pages.names()}
        if strays - self._strays:
            log.warning(
                "the page store has files that Redis does not name",
                count=len(strays),
                example=self._pages.address_of(min(strays)),
                effect="they are left, since another Redis with the same history may need them",
            )
        self._strays = strays
