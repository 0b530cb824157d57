"""Runs each bridge on one node at a time, in a process of its own, so that none can hold up the reactor.

A node runs a bridge while it has that bridge's lock in Redis, which ends with its lease. The lock only saves
work: what keeps two processes from moving one backlog is the lock that each drain takes at its source.

The process reads its `Plan` from its standard input, and then a steady beat, without which it ends.
It writes its flows' progress as lines of JSON. It reaches the node by passing sockets through a *door*: on
one that is marked `stomp` it gets a session, and on one that is marked `import` it stores lines in a queue.
"""

import asyncio
import contextlib
import io
import json
import re
import socket
import sys
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any

import structlog

from broker.admin.operations.bridges import QUESTION, backlog_of
from broker.admin.operations.importing import Import
from broker.admin.operations.names import new_queue
from broker.background import Backoff, Outage
from broker.config.bridge_table import BridgeTable
from broker.delivery.broker import Broker
from broker.model.destination import Kind
from broker.model.errors import ClientError
from broker.model.flow import Flow
from broker.stomp.sessions import Sessions
from broker.stomp.transports.private import PrivateProtocol
from broker.store import Route, calls

log = structlog.get_logger()

_LOOK_EVERY, _STOP_PATIENCE = 0.5, 3  # seconds
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 10  # seconds between a bridge's processes
_GRACE = 5  # A process outlasts a silent node's lease by so many seconds.
_LONGEST_REPORT = 2**24  # bytes


@dataclass(slots=True)
class _Progress:
    """What the node knows of one flow, over all the processes that it has started for it."""

    outage: Outage
    state: str = "starting"
    cause: str = ""
    left: int = 0
    carried: int = 0
    carried_before: int = 0  # Earlier processes carried so many.
    caught_up: float = field(default_factory=monotonic)

    @property
    def lag(self) -> int:
        return int(monotonic() - self.caught_up)

    def update(self, state: str, cause: str, carried: int, caught_up: float, left: int) -> None:
        self.state, self.cause, self.left = state, cause, left
        self.carried, self.caught_up = self.carried_before + carried, max(self.caught_up, caught_up)
        if cause:
            self.outage.note(cause)
        elif state == "running":
            self.outage.end()

    def note_end(self, cause: str) -> None:
        self.carried_before = self.carried
        self.update("retrying", cause, 0, 0, self.left)


class Bridges:
    """Competes for each of the settings' bridges, runs those that it wins, and tells other nodes of them."""

    def __init__(self, broker: Broker, sessions: Sessions) -> None:
        self._broker = broker
        self._bridges = [_Bridge(table, broker, sessions) for table in broker.settings.bridges]
        broker.store.peers.answerers[QUESTION] = self._describe

    async def start(self) -> None:
        """Returns once outbound topics are being collected, so that a node that is ready misses none."""
        for bridge in self._bridges:
            with contextlib.suppress(ClientError):  # The bridge tries again before it runs.
                await bridge.subscribe()
            self._broker.store.spawn(bridge.run())
        if self._bridges:
            self._broker.store.spawn(self._watch())

    async def stop(self) -> None:
        await asyncio.gather(*(bridge.stop() for bridge in self._bridges))

    async def _describe(self) -> list[dict[str, object]]:
        return [
            {
                "flow": flow,
                "node": self._broker.store.lease(),
                **{name: getattr(each, name) for name in ("state", "cause", "lag", "carried", "left")},
            }
            for bridge in self._bridges
            for flow, each in bridge.progress.items()
        ]

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            behind = ", ".join(each.table.name for each in self._bridges if each.is_behind)
            sentence = f"a bridge is down, behind or leaving messages: {behind}; see `hoofbeat bridges`"
            self._broker.store.health.note("bridge", sentence, applies=bool(behind))


class _Bridge:
    """One node's side of one bridge."""

    def __init__(self, table: BridgeTable, broker: Broker, sessions: Sessions) -> None:
        self.table = table
        self.progress: dict[Flow, _Progress] = {}  # It is empty unless this node runs the bridge.
        self._broker = broker
        self._store = broker.store
        self._sessions = sessions
        self._lease = ""  # The node has taken the bridge's lock under this lease.
        self._process: asyncio.subprocess.Process | None = None
        self._is_stopping = False

    @property
    def is_behind(self) -> bool:
        return any(each.left or each.lag >= self.table.warn_after for each in self.progress.values())

    async def subscribe(self) -> None:
        """Makes the durable subscriptions that collect outbound topics while the other broker is away."""
        for flow in self.table.flows:
            if flow.destination.kind is Kind.TOPIC and (queue := backlog_of(flow)):
                maker = calls.Maker("", may_share=True)
                await self._store.run(calls.bind(queue, [Route(flow.destination, "")], maker))

    async def run(self) -> None:
        backoff = Backoff(_FIRST_DELAY, _LONGEST_DELAY)
        while not self._is_stopping:
            if not await self._has_lock():
                self.progress = {}
                await asyncio.sleep(_LOOK_EVERY)
                continue
            if not self.progress:
                log.info("running a bridge", bridge=self.table.name)
                self.progress = {flow: _Progress(_outage_of(flow)) for flow in self.table.flows}
            began = monotonic()
            try:
                cause = f"the bridge's process ended with status {await self._run_process()}"
            except OSError as error:
                cause = f"cannot start the bridge's process: {error.strerror}"
            if self._lease and not self._is_stopping:
                for each in self.progress.values():
                    each.note_end(cause)
            if monotonic() > began + _LONGEST_DELAY:
                backoff.reset()
            await backoff.pause()

    async def _has_lock(self) -> bool:
        """Takes the lock if it is free. While Redis cannot tell, the answer stays as it was."""
        lease = self._store.lease()
        if lease != self._lease and self._store.outage is None:
            with contextlib.suppress(ClientError):
                if is_ours := await self._store.run(calls.lock(f"bridge/{self.table.name}", lease)):
                    await self.subscribe()
                self._lease = lease if is_ours else ""
        return bool(self._lease) and not self._is_stopping

    async def _run_process(self) -> int:
        """Runs a process until it ends or the lock is lost, and returns its exit status."""
        loop = asyncio.get_running_loop()
        door, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        with door:
            with theirs:
                plan = self._plan(theirs.fileno())
                process = self._process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", "broker.bridge", self.table.name),
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    limit=_LONGEST_REPORT,
                    start_new_session=True,  # A terminal's Ctrl-C is for the node, which stops it in order.
                )
            door.setblocking(False)
            loop.add_reader(door, self._answer, door)
            beating = asyncio.create_task(self._beat(process, plan))
            try:
                assert process.stdout is not None
                while (report := await process.stdout.readline()).endswith(b"\n"):
                    for each, figures in zip(self.progress.values(), json.loads(report), strict=True):
                        each.update(**figures)
                return await process.wait()
            finally:
                beating.cancel()
                loop.remove_reader(door)

    def _plan(self, door: int) -> dict[str, Any]:
        table, settings = self.table, self._broker.settings
        return table.model_dump(mode="json", exclude={"name", "inbound", "outbound", "warn_after"}) | {
            "url": table.url.get_secret_value(),
            "passcode": table.passcode.get_secret_value() if table.passcode else None,
            "flows": table.flows,
            "virtual_host": settings.virtual_host or "/",
            "door": door,
            "patience": settings.lease + _GRACE,
        }

    async def _beat(self, process: asyncio.subprocess.Process, plan: dict[str, Any]) -> None:
        assert process.stdin is not None
        line = json.dumps(plan).encode() + b"\n"
        while not process.stdin.is_closing():
            process.stdin.write(line)
            line = b"\n"
            await asyncio.sleep(_LOOK_EVERY)
            if not await self._has_lock():
                break
        await self._end_process()

    async def _end_process(self) -> None:
        if (process := self._process) and process.stdin and process.returncode is None:
            process.stdin.close()
            try:
                await asyncio.wait_for(process.wait(), _STOP_PATIENCE)
            except TimeoutError:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()

    async def stop(self) -> None:
        self._is_stopping = True
        await self._end_process()

    # The door

    def _answer(self, door: socket.socket) -> None:
        with contextlib.suppress(BlockingIOError):
            purpose, descriptors, _, _ = socket.recv_fds(door, 16, 1)
            for descriptor in descriptors:  # There is none if the node has run out of them.
                connection = socket.socket(fileno=descriptor)
                connection.set_inheritable(False)
                self._store.spawn(self._serve(purpose, connection))

    async def _serve(self, purpose: bytes, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            if purpose == b"stomp":
                protocol = partial(PrivateProtocol, self._sessions, f"bridge:{self.table.name}")
                await asyncio.get_running_loop().connect_accepted_socket(protocol, connection)
                return
            reader, writer = await asyncio.open_connection(sock=connection)
            with contextlib.closing(writer):
                reports = await self._import(io.BytesIO(await reader.read()))
                if not writer.is_closing():
                    writer.write("".join(json.dumps(each) + "\n" for each in reports).encode())

    async def _import(self, request: io.BytesIO) -> list[dict[str, object]]:
        """Stores the lines that follow a queue's address. Returns how far it got, and why no further."""
        count = 0
        outcome: dict[str, object] = {"done": True}
        try:
            address = request.readline().decode(errors="replace").strip()
            importer = Import(self._broker, new_queue(address, self._broker.settings), "")
            async for stored in importer.run(request, 1, is_last=True):
                count = stored + importer.skipped
        except ClientError as error:
            outcome = {"error": re.sub(r"^line \d+: ", "", str(error))}
        return [{"count": count}, outcome]


def _outage_of(flow: Flow) -> Outage:
    details = {"bridge": flow.bridge, "direction": flow.direction, "destination": str(flow.destination)}
    end = f"the bridge {flow.bridge} carries {flow.destination} {flow.direction} again"
    return Outage("a bridge is held up", end, **details)
