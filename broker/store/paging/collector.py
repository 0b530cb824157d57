"""Deletes the pages that Redis no longer names."""

import asyncio
import contextlib
import itertools

from broker.store.client.link import REDIS_TROUBLE
from broker.store.commit.state import NodeState
from broker.store.paging.pages import Pages, PageTrouble

# A Redis that fails may lose its last writes, and so name a page again. These are seconds.
_GRACE, _GRACE_UNSYNCED = 4, 40
_SWEEP_PERIOD = 600
_AT_ONCE = 500


class Collector:
    def __init__(self, state: NodeState, pages: Pages) -> None:
        self._state = state
        self._pages = pages
        self._grace = _GRACE_UNSYNCED if state.settings.fsync == "no" else _GRACE
        self._unnamed: set[str] = set()
        self._must_sweep = False
        self._has_work = asyncio.Event()

    def note_unnamed(self, page: str) -> None:
        self._unnamed.add(page)
        self._has_work.set()

    def sweep_soon(self) -> None:
        """Have it go through the whole store, for what a deleted queue or a dead node has left."""
        self._must_sweep = True
        self._has_work.set()

    async def sweep_forever(self) -> None:
        while True:
            self.sweep_soon()
            await asyncio.sleep(_SWEEP_PERIOD)

    async def run(self) -> None:
        while await self._has_work.wait():
            with contextlib.suppress(PageTrouble, *REDIS_TROUBLE):
                await self._sweep()
            due, self._unnamed = self._unnamed, set()
            await asyncio.sleep(self._grace if due or self._must_sweep else 0)
            with contextlib.suppress(PageTrouble, *REDIS_TROUBLE):
                await self._delete(due)
            self._unnamed |= due
            if not (self._unnamed or self._must_sweep):
                self._has_work.clear()

    async def _sweep(self) -> None:
        if self._must_sweep:
            self._must_sweep = False
            try:
                names = await self._pages.names()
                self._unnamed |= {*names} - {*await self._pages.segments_naming(names)}
            except BaseException:
                self._must_sweep = True
                raise

    async def _delete(self, due: set[str]) -> None:
        """A backup that begins once pages are unnamed has no use for them, so it is looked for last."""
        keys = self._state.keys
        while some := {*itertools.islice(due, _AT_ONCE)}:
            rubbish = some - {*await self._pages.segments_naming(some)}
            if await self._state.server.read(keys.home, "EXISTS", keys.backup):
                return
            if await self._pages.is_pinned():  # Otherwise this is not the Redis that named them.
                await self._pages.delete(rubbish)
            due -= some
