"""Gives back what dead nodes held, and repairs the indexes."""

import asyncio
from collections.abc import Sequence
from typing import Any

import structlog

from broker.model.destination import Destination
from broker.model.errors import ClientError
from broker.store.commit import CommitLoop
from broker.store.holding import Release
from broker.store.keys import Keys, queue_of, tag_of
from broker.store.link import REDIS_TROUBLE, Server
from broker.store.pending import lease_of
from broker.store.steps import Call, Key, Tend
from broker.store.timing import Alarm

log = structlog.get_logger()

_PAGE = 250
_MOST_TOUCHED, _ADOPTION_PAUSE = 10_000, 0.1
_SCAN_PAUSE = 0.5  # seconds between pages, which keeps a walk of a large Redis cheap


class Janitor:
    def __init__(self, server: Server, keys: Keys, commits: CommitLoop, period: float) -> None:
        self.scan_alarm = Alarm(2 * period)
        self._redis: Any = server.client
        self._keys = keys
        self._commits = commits
        self._lapsed: set[str] = set()
        self._lapse_heard = asyncio.Event()
        self._touched: set[Destination] = set()
        self._touch_heard = asyncio.Event()

    def note_lapsed(self, leases: set[str]) -> None:
        self._lapsed |= leases
        self._lapse_heard.set()

    async def clear_lapsed_leases(self) -> None:
        while True:
            await self._lapse_heard.wait()
            self._lapse_heard.clear()
            while self._lapsed:
                await self.clear(self._lapsed.pop())

    async def clear(self, lease: str) -> None:
        """Give back everything in a lapsed lease's record. Several nodes may do so at once.

        If some of it cannot be done yet, the lease stays on the list, and the next renewal names it again.
        """
        record, cursor, whole = self._keys.lease(lease), None, True
        try:
            while cursor != 0:
                cursor, fields = await self._redis.hscan(record, cursor or 0, count=_PAGE)
                held = [field.partition(b":") for field in fields]
                queues = [queue_of(name) for kind, _, name in held if kind == b"queue"]
                whole &= await self._release_orphans([queue for queue in queues if queue])
                names = [name.decode() for kind, _, name in held if kind == b"lock"]
                await self._commits.perform(*(Call("unlock", name=name, owner=lease) for name in names))
            await self._commits.call("listen", lease=lease, routes={})
            if whole:
                await self._commits.call("forget", lease=lease, lease_key=Key(record))
        except (*REDIS_TROUBLE, ClientError) as trouble:
            log.debug("lease not cleared yet", cause=str(trouble))

    def note_touched(self, queue: Destination) -> None:
        if len(self._touched) < _MOST_TOUCHED:  # the scan finds the rest
            self._touched.add(queue)
        self._touch_heard.set()

    async def adopt_native_keys(self) -> None:
        """List what other programs have created, and hold their streams to the retention policy."""
        while True:
            await self._touch_heard.wait()
            await asyncio.sleep(_ADOPTION_PAUSE)
            touched = [self._touched.pop() for _ in range(min(len(self._touched), _PAGE))]
            if not self._touched:
                self._touch_heard.clear()
            try:
                listed = await self._redis.zmscore(self._keys.queues, list(map(tag_of, touched)))
                unlisted = (queue for queue, score in zip(touched, listed, strict=True) if score is None)
                await self._commits.perform(*map(Tend, unlisted))
            except (*REDIS_TROUBLE, ClientError) as trouble:
                log.debug("adoption cut short", cause=str(trouble))

    async def scan_forever(self) -> None:
        """Walk the keys themselves, since an index is only a hint."""
        while True:
            try:
                await self._scan()
            except (*REDIS_TROUBLE, ClientError) as trouble:
                log.debug("scan cut short", cause=str(trouble))
            await self.scan_alarm.wait()

    async def _scan(self) -> None:
        cursor = 0
        while True:
            cursor, names = await self._redis.scan(cursor, self._keys.of_any_queue, _PAGE)
            found = [parsed for name in names if (parsed := self._keys.parse(name))]
            # A queue with holders is in use, and is tended when the last of them goes.
            in_use = {queue for role, queue, _ in found if role == "holders"}
            others = {queue for role, queue, _ in found if role in ("queue", "stream", "delayed", "meta")}
            await self._commits.perform(*(Tend(queue) for queue in others))
            lists = [(queue, holder) for role, queue, holder in found if role == "pending"]
            await self._release_orphans(list(in_use), lists)
            if not cursor:
                return
            await asyncio.sleep(_SCAN_PAUSE)

    async def _release_orphans(
        self, queues: list[Destination], lists: Sequence[tuple[Destination, str]] = ()
    ) -> bool:
        """Release the holders of these queues, and these pending lists, whose lease is not live.

        Returns whether all went well. One damaged queue does not hold up the others.
        """
        # The leases are read last: one that is missing after its holder was seen is gone for good.
        async with self._redis.pipeline(transaction=False) as pipeline:
            for queue in queues:
                pipeline.hkeys(self._keys.queue(queue).holders)
            pipeline.hkeys(self._keys.nodes)
            *replies, leases = await pipeline.execute(raise_on_error=False)
        if isinstance(leases, Exception):
            raise leases
        holders = {
            queue: names for queue, names in zip(queues, replies, strict=True) if isinstance(names, list)
        }
        held = {(queue, name.decode()) for queue, names in holders.items() for name in names}.union(lists)
        live = {lease.decode() for lease in leases}
        # Newest first, so that what the oldest consumer held ends up at the front.
        orphans = sorted(held, key=lambda pair: (len(pair[1]), pair[1]), reverse=True)
        try:
            await self._commits.perform(
                *(
                    Release(queue, holder, held=100)
                    for queue, holder in orphans
                    if lease_of(holder) not in live
                )
            )
        except ClientError:
            return False
        return len(holders) == len(queues)
