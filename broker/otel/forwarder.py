"""The node's side of the export: a bounded backlog of events, and the process that they are sent to."""

import asyncio
import contextlib
import pickle
import socket
import subprocess
import sys
from collections import Counter, deque

import structlog

from broker.background import Backoff, Outage, now
from broker.model.destination import Destination
from broker.model.errors import StartupError
from broker.model.events import Event, What
from broker.otel.line import LENGTH, Report, packed
from broker.otel.stages import NEEDED
from broker.store import Store

log = structlog.get_logger()

_MOST_WAITING, _BEHIND, _MOST_AT_ONCE = 16 * 2**20, 4 * 2**20, 2**18  # bytes
_EVENT_SIZE, _HEAD_SIZE = 400, 50  # Python needs about so many bytes besides those of the heads.
_GATHERING_TIME, _STOP_PATIENCE, _LOG_INTERVAL = 0.25, 5, 10  # seconds
_SAMPLING_TIME = 30  # The trace's sampling applies for so many seconds after the exporter was last behind.


def _size_of(event: Event) -> int:
    return _EVENT_SIZE + _HEAD_SIZE * len(event.heads) + sum(map(len, event.heads))


class _ExporterProcess:
    """A running `broker.otel.exporter`. Its methods raise OSError or EOFError if it has ended."""

    def __init__(self) -> None:
        self._line, theirs = socket.socketpair()
        self._line.setblocking(False)
        with theirs:
            command = [sys.executable, "-P", "-m", "broker.otel.exporter"]
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)

    async def send(self, events: list[Event]) -> None:
        await asyncio.get_running_loop().sock_sendall(self._line, packed(events))

    async def report(self) -> Report:
        (size,) = LENGTH.unpack(await self._read(LENGTH.size))
        report: Report = pickle.loads(await self._read(size))
        return report

    async def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await asyncio.get_running_loop().sock_recv(self._line, size - len(data))):
                raise EOFError
            data += more
        return data

    async def end(self) -> None:
        self._process.kill()
        self._line.close()
        await asyncio.to_thread(self._process.wait)


class Forwarder:
    """Listens to the tracer, and passes its events to the exporter as fast as that takes them.

    While the exporter keeps up, the trace's own sampling is lifted, so that only OpenTelemetry's sampler
    decides what is exported. Otherwise that sampling pauses the destinations that flood, which leaves room
    for the rest.
    """

    def __init__(self, store: Store) -> None:
        self._tracer = store.tracer
        self._exporter: _ExporterProcess | None = None
        self._task: asyncio.Task[None] | None = None
        self._backlog = deque[Event]()
        self._size = 0
        self._in_flight: list[Event] = []
        self._is_dropping = False  # It lasts until there is ample room, so that gaps are few.
        self._gaps: set[Destination] = set()  # These queues have lost events to that.
        self._behind_until = 0.0
        self._stopping = asyncio.Event()
        self._losses = Counter[str]()  # These have yet to be logged.
        self._next_log: asyncio.TimerHandle | None = None
        self._outage = Outage("spans cannot be exported", "spans are exported again")

    async def start(self) -> None:
        """Raises StartupError."""
        self._exporter = _ExporterProcess()
        try:
            report = await self._exporter.report()
        except (OSError, EOFError):
            report = Report("its exporter has ended")
        if report.trouble:
            raise StartupError(f"otel cannot start: {report.trouble}")
        for warning in report.warnings:
            log.warning("OpenTelemetry reports", text=warning)
        self._tracer.modes.wants_everything = True
        self._tracer.listeners.append(self._hear)
        self._task = asyncio.create_task(self._forward())

    async def stop(self) -> None:
        """Exports what is left, as far as the deadline allows, and ends the exporter."""
        self._stopping.set()
        if self._task:
            self._tracer.listeners.remove(self._hear)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._task, _STOP_PATIENCE)
        if self._exporter:
            await self._exporter.end()
        self._note_lost([*self._in_flight, *self._backlog])
        self._log_losses()

    def _hear(self, event: Event) -> None:
        # A destination whose trace is off has events while it is watched.
        if event.what not in NEEDED or not self._tracer.modes.is_kept(event.destination):
            return
        if "job" in event.details:  # It is about the scheduler's job, which never waits for a consumer.
            return
        if event.what is What.UNRECORDED:
            self._count(pauses=1)
        if self._size > _BEHIND:
            self._behind_until = now() + _SAMPLING_TIME
            self._tracer.modes.wants_everything = False
        if self._is_dropping or self._size + _size_of(event) > _MOST_WAITING:
            self._is_dropping = True
            self._note_lost([event])
            if event.destination.kind.is_stored:
                self._gaps.add(event.destination)
        else:
            self._append(event)

    def _append(self, event: Event) -> None:
        self._backlog.append(event)
        self._size += _size_of(event)

    def _review(self) -> None:
        """Undoes the measures against a long backlog once it has shrunk."""
        if self._is_dropping and self._size < _MOST_WAITING // 2:
            self._is_dropping = False
            while self._gaps:  # The exporter is told what it has missed.
                self._append(Event(0, What.UNRECORDED, self._gaps.pop(), {}, []))
        if self._size <= _BEHIND and now() > self._behind_until:
            self._tracer.modes.wants_everything = True

    async def _forward(self) -> None:
        backoff = Backoff(1, 30)
        while self._backlog or not self._stopping.is_set():
            if self._size < _MOST_AT_ONCE:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._stopping.wait(), _GATHERING_TIME)
            self._review()
            if not self._backlog:
                continue
            try:
                await self._export_some()
                backoff.reset()
            except (OSError, EOFError):
                self._outage.note("the exporter's process has ended, and will be started again")
                self._note_lost(self._in_flight)
                self._in_flight = []
                if self._exporter:
                    await self._exporter.end()
                    self._exporter = None
                await backoff.pause()

    async def _export_some(self) -> None:
        if not self._exporter:
            self._exporter = _ExporterProcess()
            await self._exporter.report()
        size_after = self._size - _MOST_AT_ONCE
        while self._backlog and self._size > size_after:
            self._in_flight.append(event := self._backlog.popleft())
            self._size -= _size_of(event)
        await self._exporter.send(self._in_flight)
        report = await self._exporter.report()
        self._in_flight = []
        self._count(spans=report.lost, events=report.forgotten)
        if report.trouble:
            self._outage.note(report.trouble)
        elif report.sent:
            self._outage.end()

    # Losses

    def _note_lost(self, events: list[Event]) -> None:
        self._count(events=sum(len(event.heads) for event in events))

    def _count(self, **losses: int) -> None:
        if any(losses.values()):
            self._losses.update(losses)
            if not self._next_log:
                self._next_log = asyncio.get_running_loop().call_later(_LOG_INTERVAL, self._log_losses)

    def _log_losses(self) -> None:
        if self._next_log:
            self._next_log.cancel()
            self._next_log = None
            counts = {name: self._losses.pop(name, 0) for name in ("spans", "events", "pauses")}
            log.warning("spans were dropped", **counts)
