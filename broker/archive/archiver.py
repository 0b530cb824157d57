"""Moves the feed into MySQL. Every node has an archiver, and they share the feed as any consumers do.

A batch is ACKed after its commit, so a crash in between repeats it, which the primary key makes harmless.
While MySQL fails it, a node holds nothing, so that a node which can reach MySQL gets it all.
"""

import asyncio
import time
from functools import partial

import structlog

from broker.archive import schema, writing
from broker.archive.database import Pool
from broker.archive.intake import Intake, Lost
from broker.archive.records import Unavailable
from broker.config.archive import ArchiveTable
from broker.delivery.broker import Broker

log = structlog.get_logger()

_WRITERS = 2  # one prepares a batch while MySQL commits the other's
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2  # seconds between attempts


class Archiver:
    def __init__(self, broker: Broker, settings: ArchiveTable) -> None:
        self._broker = broker
        self._settings = settings
        self._pool = Pool(settings.address, _WRITERS)
        self._intake: Intake | None = None
        self._stopping = False
        self._troubled_since: float | None = None
        self._last_trouble = ""
        self._pause = _FIRST_PAUSE

    async def run(self) -> None:
        while not self._stopping:
            try:
                await self._pool.run(partial(schema.prepare, settings=self._settings))
                if not self._stopping:
                    await self._consume()
            except* Unavailable as troubles:
                self._note_trouble(str(troubles.exceptions[0]))
            except* Lost:
                pass  # the store reports trouble with Redis
            await asyncio.sleep(self._pause)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def stop(self) -> None:
        """It does not wait for MySQL, since a batch in flight can be written again."""
        self._stopping = True
        if self._intake:
            self._intake.fail("the node is stopping")

    async def _consume(self) -> None:
        self._intake = intake = Intake(self._broker)
        try:
            async with asyncio.TaskGroup() as writers:
                for _ in range(_WRITERS):
                    writers.create_task(self._write_from(intake))
        finally:
            intake.fail("MySQL is unavailable")

    async def _write_from(self, intake: Intake) -> None:
        while batch := await intake.take():
            refused = await self._pool.run(partial(writing.write, copies=[held.copy for held in batch]))
            intake.settle(batch, refused)
            self._note_success()
            if refused:
                place, cause = next(iter(refused.items()))
                log.error(
                    "messages cannot be archived",
                    count=len(refused),
                    first=batch[place].copy.id.decode(),
                    cause=cause,
                    effect="their copies are dead-lettered",
                )

    def _note_trouble(self, cause: str) -> None:
        self._troubled_since = self._troubled_since or time.monotonic()
        if cause != self._last_trouble:
            where = str(self._settings.address)
            log.warning("the archive is unavailable", mysql=where, cause=cause, effect="the feed waits")
        self._last_trouble = cause

    def _note_success(self) -> None:
        if self._troubled_since:
            log.info("the archive is back", seconds=round(time.monotonic() - self._troubled_since, 1))
        self._troubled_since, self._last_trouble, self._pause = None, "", _FIRST_PAUSE
