"""Runs several nodes on the same ports and one Redis, and restarts any that dies.

The supervisor owns the listening sockets and the private Redis. A worker is the same command again, and finds
its `Assignment` in an environment variable. Connections that arrive for a dead worker wait in its socket for
the next.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
from dataclasses import dataclass

import structlog

from broker import __version__
from broker.background import Backoff, now
from broker.config import Settings
from broker.model.errors import StartupError
from broker.net import sockets
from broker.net.sockets import Sockets
from broker.store import host_redis

log = structlog.get_logger()

_VARIABLE = "_HOOFBEAT_WORKER"
_FIRST_DELAY, _LONGEST_DELAY = 0.05, 5  # seconds between restarts
_STOP_PATIENCE = 15  # These seconds are more than a node takes to give up draining.


@dataclass(frozen=True, slots=True)
class Assignment:
    """What the supervisor gives a worker: the Redis to use, the sockets to serve, and a line back to it."""

    redis_url: str
    sockets: Sockets
    line: socket.socket  # The worker reports its start on this, and stops if it closes.

    @staticmethod
    def take() -> "Assignment | None":
        """Takes this process's assignment out of its environment. Returns None if it is not a worker."""
        if not (text := os.environ.pop(_VARIABLE, None)):
            return None
        url, descriptors, line = json.loads(text)
        listening = {scheme: socket.socket(fileno=descriptor) for scheme, descriptor in descriptors.items()}
        return Assignment(url, listening, socket.socket(fileno=line))

    def report(self, problem: str = "") -> None:
        """Tells the supervisor that the worker is serving, or why it cannot."""
        with contextlib.suppress(OSError):
            self.line.sendall(problem.encode() + b"\n")


class _Worker:
    """The supervisor's side of one worker. It keeps the worker's sockets while processes come and go."""

    def __init__(self, number: int, redis_url: str, listening: Sockets, lifelines: list[int]) -> None:
        self.number = number
        self.listening = listening
        self.process: asyncio.subprocess.Process | None = None
        self._redis_url = redis_url
        # These descriptors keep the private Redis running until the worker exits.
        self._lifelines = lifelines
        self._line: asyncio.StreamWriter | None = None
        self._is_starting = self._owes_reload = False

    async def start(self) -> None:
        """Starts the worker's process, and returns once it serves. Raises StartupError."""
        self._is_starting, self._owes_reload = True, False
        if self._line:
            self._line.close()
        ours, theirs = socket.socketpair()
        descriptors = {scheme: each.fileno() for scheme, each in self.listening.items()}
        with theirs:
            self.process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "broker", *sys.argv[1:]),
                env={**os.environ, _VARIABLE: json.dumps([self._redis_url, descriptors, theirs.fileno()])},
                pass_fds=[theirs.fileno(), *descriptors.values(), *self._lifelines],
            )
        reader, self._line = await asyncio.open_connection(sock=ours)
        if (report := await reader.readline()) != b"\n":
            await self.process.wait()
            raise StartupError(report.decode().strip() or f"worker {self.number} exited while starting")
        self._is_starting = False
        if self._owes_reload:
            self.reload()

    def reload(self) -> None:
        """Has the worker reload its settings, now or as soon as it has started.

        SIGHUP would kill a worker that is starting, or be ignored after it has read the old settings.
        """
        self._owes_reload = self._is_starting
        if not self._is_starting:
            self.signal(signal.SIGHUP)

    async def keep_running(self) -> None:
        """Restarts the worker whenever it exits, with growing pauses if it keeps exiting soon."""
        backoff = Backoff(_FIRST_DELAY, _LONGEST_DELAY)
        while self.process:
            started = now()
            status = await self.process.wait()
            log.error("a worker exited; restarting it", worker=self.number, status=status)
            if now() - started > _LONGEST_DELAY:
                backoff.reset()
            await backoff.pause()
            try:
                await self.start()
            except (StartupError, OSError) as error:
                log.error("a worker cannot start", worker=self.number, cause=str(error))

    def signal(self, number: int) -> None:
        if self.process and self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self.process.send_signal(number)

    async def stop(self, patience: float) -> None:
        """Asks the worker to stop, and kills it if it has not after `patience` seconds."""
        for each in self.listening.values():
            each.close()
        self.signal(signal.SIGTERM)
        if self.process:
            killer = asyncio.get_running_loop().call_later(patience, self.signal, signal.SIGKILL)
            await self.process.wait()
            killer.cancel()


def run(settings: Settings) -> int:
    """Supervises the workers until SIGTERM or SIGINT, and returns the exit status. Raises StartupError."""

    async def until_signalled() -> None:
        loop, workers = asyncio.get_running_loop(), list[_Worker]()
        supervising = asyncio.create_task(_supervise(settings, workers))

        def stop() -> None:
            if not supervising.cancelling():  # A second signal must not cut the shutdown short.
                supervising.cancel()

        def reload() -> None:
            for worker in workers:
                worker.reload()

        for number, handler in {signal.SIGTERM: stop, signal.SIGINT: stop, signal.SIGHUP: reload}.items():
            loop.add_signal_handler(number, handler)
        with contextlib.suppress(asyncio.CancelledError):
            await supervising

    asyncio.run(until_signalled())
    log.info("stopped")
    return 0


async def _supervise(settings: Settings, workers: list[_Worker]) -> None:
    """Starts the workers, and the private Redis if it is needed, and runs them until it is cancelled.

    The workers are added to `workers`, where the handler of SIGHUP finds them.
    """
    async with host_redis(settings) as (url, lifelines):
        try:
            sets = sockets.listen(settings, settings.workers)
            workers += [
                _Worker(number, url, listening, lifelines) for number, listening in enumerate(sets, 1)
            ]
            for outcome in await asyncio.gather(
                *(worker.start() for worker in workers), return_exceptions=True
            ):
                if outcome:
                    raise outcome
            log.info("ready", version=__version__, workers=len(workers), **sockets.addresses(sets[0]))
            await asyncio.gather(*(worker.keep_running() for worker in workers))
        finally:
            patience = settings.shutdown_notice + settings.shutdown_grace + _STOP_PATIENCE
            await asyncio.gather(*(worker.stop(patience) for worker in workers))
