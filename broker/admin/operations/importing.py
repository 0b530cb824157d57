"""Stores lines of JSON as messages and scheduled jobs, in a way that is safe to run again."""

import asyncio
import contextlib
import zlib
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from broker.admin.operations.checkpoints import Checkpoint
from broker.admin.operations.dead_letters import named_origin
from broker.admin.operations.names import address_of
from broker.admin.operations.records import ExportedMessage
from broker.delivery.broker import Broker
from broker.delivery.publishing.broadcast import objection
from broker.delivery.publishing.publisher import Sender
from broker.model import envelope
from broker.model.destination import Destination, Kind
from broker.model.errors import ClientError, Conflict, quoted
from broker.model.job import JOB_ID_HEADER
from broker.model.message import Flag, Message, now_ms
from broker.model.schedule import Schedule, next_cron_time
from broker.model.text import unmarked
from broker.store import Dedupe, Lane, Once, Publish
from frames import FrameError, encode_headers

_LINES_AT_ONCE, _BYTES_AT_ONCE = 250, 2**20
# Each target remembers the keys of so many lines, for so long.
_KEYS_KEPT, _KEYS_KEPT_MS = 10_000, 7 * 86_400_000


@dataclass(frozen=True, slots=True)
class Imported:
    """Says how far an import's job has got."""

    lines: int = 0
    # The checksum is the CRC-32 of those lines end to end, each without the white space around it.
    checksum: int = 0
    forgotten: bool = False  # The job starts afresh, since its queue has been emptied or made anew.
    in_doubt: bool = False  # Some of its messages may have been purged or removed, and others not.

    @staticmethod
    async def load(checkpoint: Checkpoint) -> "Imported":
        lines, checksum = map(int, (await checkpoint.load() or "0 0").split())
        return Imported(lines, checksum, checkpoint.has_forgotten, checkpoint.is_in_doubt)


class _Line(NamedTuple):
    """A line that has been read and checked, and is ready to store."""

    message: Message
    id: bytes
    due: int | None
    key: str


def topic_header(broker: Broker, durable: Destination, given: str) -> str:
    """Returns the `destination` header for a message that is put straight into a durable subscription.

    Its consumers are shown that header, so it is `given` if that is a topic, and otherwise one of the
    subscription's own topics.
    """
    return (
        given
        if given.startswith(("/topic/", "/exchange/"))
        else str(min(broker.bindings.topics_of(durable), default=""))
    )


class Import:
    """One request's import of lines into one target. With a `job`, a checkpoint counts the lines."""

    def __init__(self, broker: Broker, target: Destination, job: str) -> None:
        self.skipped = 0  # This counts the lines that had been imported before.
        self.address = address_of(target)
        self._broker = broker
        self._target = target
        self._checkpoint = Checkpoint(broker.store, target, job and f"import {job}")
        self._has_job = bool(job)

    async def progress(self) -> Imported:
        return await Imported.load(self._checkpoint)

    async def run(
        self, lines: Iterable[bytes], first_number: int, is_last: bool
    ) -> AsyncGenerator[int, None]:
        """Stores the lines, up to any that is wrong, and yields how many it has stored so far.

        Messages keep their ids. If `is_last`, these lines finish the job.
        """
        if self._target.kind.is_stored or self._target.kind is Kind.STREAM:
            await self._broker.store.editor.forget_keys(self._target, _KEYS_KEPT_MS)
        before = await self.progress()
        if self._has_job and not 1 <= first_number <= before.lines + 1:
            raise Conflict(f"the job goes on at line {before.lines + 1}, not {first_number}")
        total, size, last, checksum = 0, 0, before.lines, before.checksum
        waiting: list[_Line] = []
        for number, line in enumerate(lines, first_number):
            if number % _LINES_AT_ONCE == 0:
                await asyncio.sleep(0)  # Lines that are not stored take time too.
            if self._has_job and number <= before.lines:
                self.skipped += bool(line.strip())
                continue
            try:
                text = unmarked(line)  # Any line may have a byte-order mark, since files get joined.
                if text.strip():
                    waiting.append(self._read(text))
            except (ClientError, FrameError) as error:
                if waiting:
                    yield total + await self._store(waiting, last, checksum)
                await self._checkpoint.end_run(is_finished=False)
                raise ClientError(f"line {number}: {error}") from None
            size += len(line)
            last = number
            checksum = zlib.crc32(line.strip(), checksum)
            if len(waiting) >= _LINES_AT_ONCE or size >= _BYTES_AT_ONCE:
                total += await self._store(waiting, last, checksum)
                yield total
                waiting, size = [], 0
        if size:
            total += await self._store(waiting, last, checksum)
        yield total
        await self._checkpoint.end_run(is_finished=is_last)

    def _read(self, line: bytes) -> _Line:
        """Parses a line, and checks it against the broker's limits and the target's policy."""
        settings, target, exported = self._broker.settings, self._target, ExportedMessage.parse(line)
        message, policy = exported.message(), self._broker.policies.of(target)
        if len(message.body) > settings.max_body_size:
            raise ClientError("its body is over max_body_size")
        if len(encode_headers(message.headers)) > 2 * settings.max_header_size:  # the broker adds its own
            raise ClientError("its headers are over max_header_size")
        if target.kind is Kind.DURABLE:
            given = exported.headers.get("destination", "")
            message.headers["destination"] = topic_header(self._broker, target, given)
        if exported.schedule or (exported.due and not target.kind.is_stored):
            message.schedule, message.job_id = _schedule_of(exported), message.headers.get(JOB_ID_HEADER, "")
        elif not target.kind.is_stored:
            raise ClientError(
                f"{quoted(str(target))} is not the plain name of one queue, so it takes only scheduled jobs"
            )
        elif origin := named_origin(message.headers):
            # A virtual topic's copies also name their topic in that header, and they are not dead letters.
            looks_dead = origin.kind is not Kind.TOPIC or policy.retry.dead_letters is None
            if exported.dead or (exported.dead is None and looks_dead):
                message.flags = Flag.DEAD
        if misfit := objection(policy, message):
            raise ClientError(misfit)
        return _Line(
            message, exported.kept_id or next(self._broker.publisher.ids), exported.due, exported.key
        )

    async def _store(self, lines: list[_Line], last_number: int, checksum: int) -> int:
        """Stores all of the lines or none, with the checkpoint. Returns how many were new."""
        before = self.skipped
        async with self._checkpoint.slice(f"{last_number} {checksum}", [self._target]) as lane:
            for line in lines:
                key = Dedupe([line.key], _KEYS_KEPT_MS, self._note_repeat, _KEYS_KEPT)
                once = partial(Once, self._target, key, [lane.frame])
                with lane.atomic(once) if line.key else contextlib.nullcontext():
                    self._record(lane, line)
        return len(lines) - (self.skipped - before)

    def _note_repeat(self, frame: int) -> None:
        self.skipped += 1

    def _record(self, lane: Lane, line: _Line) -> None:
        if line.message.schedule:
            self._broker.publisher.postpone(Sender(lane), [self._target], line.message, line.id)
        else:
            item = envelope.pack(line.message, line.id)
            lane.publish(Publish(self._target, {"at": line.due} if line.due else {}, replaces=False), [item])


def _schedule_of(exported: ExportedMessage) -> Schedule:
    """Returns the schedule of a line that is to become a scheduled job, and checks its cron entry."""
    due, terms = exported.due or 0, exported.schedule.model_dump() if exported.schedule else {}
    if cron := terms.get("cron"):
        due = max(0, due - 1)  # The first turn is the cron time after this one.
        next_cron_time(cron, max(due, now_ms()))
    return Schedule(at=due, **terms)
