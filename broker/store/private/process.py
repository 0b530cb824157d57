"""Starts one redis-server process, logs what it says, and makes sure that it ends with its broker."""

import asyncio
import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

import structlog

from broker.model.errors import StartupError
from broker.store.private.folder import STOP_SIGNAL, STOP_TIMEOUT, DataFolder

log = structlog.get_logger()

_HOW_TO_INSTALL = (
    "install Redis 7.0 or later (apt install redis-server, dnf install valkey or brew install redis), "
    "or name a running one with --redis"
)
_POLL_INTERVAL = 0.002
_SLOW_START = 2.0  # After so many seconds the operator is told why nothing is listening yet.
_LOG_PREFIX = re.compile(r"^\d+:\w+ \d+ \w+ \d+ [\d:.]+ . ")
# Redis says these on any start or stop, so they are never the reason for a failure.
_ROUTINE = re.compile(
    r"oO0Oo|\w+ version=|Configuration loaded|Server initialized|WARNING|Warning: no config"
    r"|\d+:signal-handler|User requested shutdown|\w+ is now ready to exit|Reading the configuration file"
    # These come with any failover, of which the members and the nodes give their own account.
    r"|[+-][a-z-]+ |Sentinel |Next failover delay|\w+ voted for |Unable to AUTH to MASTER"
    r"|Diskless rdb transfer"
    r"|Connection with (master|replica)|Error condition on socket for SYNC|Master replication ID changed"
    r"|Setting secondary replication ID|Error accepting a client connection.*eof|MASTER aborted replication"
    r"|Unexpected reply to PSYNC from master: -NOAUTH|\(Non critical\)|Timeout connecting to the MASTER"
)


def find_program(remedy: str = _HOW_TO_INSTALL) -> str:
    """Returns the path of redis-server or valkey-server. Raises StartupError if neither is on PATH."""
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if not program:
        raise StartupError(f"redis-server is not on PATH; {remedy}")
    return os.path.abspath(program)


async def check_version(program: str) -> None:
    """Raises StartupError if the program is too old.

    It costs a process, so a node asks only after a failed start.
    """
    with suppress(OSError, subprocess.SubprocessError):
        answer = await asyncio.to_thread(subprocess.check_output, [program, "--version"], timeout=5)
        if (version := re.search(rb"v=((\d+)[\d.]*)", answer)) and int(version[2]) < 7:
            raise StartupError(f"{program} is version {version[1].decode()}; {_HOW_TO_INSTALL}") from None


class Lifeline:
    """Stops the private Redis when the last process of its broker has gone, however that one ended.

    Redis inherits the reading end of a pipe, and the broker and its workers hold the writing end. When the
    last of them closes it, the kernel signals Redis. A parent-death signal would come too early, since the
    workers of a killed supervisor still need Redis to requeue their messages.
    """

    def __init__(self) -> None:
        self.redis_end, self.broker_end = os.pipe()

    def tie_as_redis(self) -> None:
        """Asks the kernel for the signal. The child process calls this just before it becomes Redis."""
        if sys.platform == "linux":  # Elsewhere the signal cannot be chosen, and the next broker stops Redis.
            fcntl.fcntl(self.redis_end, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(self.redis_end, fcntl.F_SETSIG, STOP_SIGNAL)
            fcntl.fcntl(self.redis_end, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        os.close(self.redis_end)
        os.close(self.broker_end)


class RedisProcess:
    """Runs Redis as a child process. Two threads watch it, so the event loop never waits for it.

    The nodes need Redis while they drain, so a signal that stops them must not stop it. It has a process
    group of its own, which Ctrl-C does not reach, and it blocks SIGTERM, which systemd may send to
    every process of a service.
    """

    def __init__(self, command: Sequence[str], title: str, folder: DataFolder, lifeline: Lifeline) -> None:
        def prepare_child() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGTERM})  # Redis would undo SIG_IGN.
            lifeline.tie_as_redis()
            folder.lock_as_redis()
            # Without this, Redis would take the core from the node that is preparing the next batch.
            with suppress(AttributeError, OSError):  # Only Linux has SCHED_BATCH.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

        self._title = title
        self._folder = folder
        self._name = Path(command[0]).name
        self._loop = asyncio.get_running_loop()
        self._complaints: deque[str] = deque(maxlen=3)
        self._exited = asyncio.Event()
        self._output_ended = asyncio.Event()
        self._is_ready = False
        try:
            # The loop's own subprocesses will not do, because uvloop clears the child's signal mask.
            self._child = subprocess.Popen(
                command,
                cwd=folder.path,
                env={**os.environ, "LC_ALL": "C"},  # Newer versions refuse a locale that is not installed.
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[folder.redis_lock, lifeline.redis_end],
                process_group=0,
                preexec_fn=prepare_child,
            )
        except subprocess.SubprocessError:
            raise StartupError(f"another Redis is using {folder.path}") from None
        for watch in (self._watch_output, self._watch_exit):
            threading.Thread(target=watch, daemon=True).start()

    async def wait_until_ready(self) -> None:
        """Waits until Redis answers a PING, and raises StartupError if it exits first.

        There is no timeout, since loading may take minutes.
        """
        notice = self._loop.call_later(
            _SLOW_START, log.info, f"waiting for the {self._title} to load its data"
        )
        try:
            while not await self._answers():
                if self._exited.is_set():
                    raise StartupError(await self._explain_failed_start())
                await asyncio.sleep(_POLL_INTERVAL)
        finally:
            notice.cancel()
        self._is_ready = True
        for complaint in self._complaints:
            self._hear(complaint)

    async def wait(self) -> str:
        """Waits for Redis to exit, and returns how it ended, in words."""
        await self._exited.wait()
        status = self._child.returncode
        return f"killed by signal {-status}" if status < 0 else f"exit status {status}"

    async def stop(self) -> None:
        """Has Redis sync its AOF and exit, and kills it if that takes too long."""
        self._child.send_signal(STOP_SIGNAL)
        self._child.send_signal(signal.SIGCONT)
        try:
            if not await _happens(self._exited, within=STOP_TIMEOUT):
                log.error(f"{self._title} did not stop in time; killing it", seconds=STOP_TIMEOUT)
        finally:
            self._child.kill()
        await _happens(self._exited, within=1)

    async def _answers(self) -> bool:
        with suppress(OSError):
            reader, writer = await asyncio.open_unix_connection(str(self._folder.socket))
            with closing(writer):
                if login := self._folder.login:
                    writer.write("AUTH {} {}\r\n".format(*login).encode())
                    await reader.readline()
                writer.write(b"PING\r\n")
                return await reader.readline() == b"+PONG\r\n"
        return False

    async def _explain_failed_start(self) -> str:
        await _happens(self._output_ended, within=1)
        reason = " ".join(self._complaints) or await self.wait()
        return f"{self._name} did not start in {self._folder.path}: {reason}"

    def _hear(self, complaint: str) -> None:
        """Logs a line of Redis's output. Until Redis is ready, it keeps the line to explain a failure."""
        if self._is_ready:
            log.warning(f"{self._title} says", text=complaint)
        else:
            self._complaints.append(complaint)

    def _watch_output(self) -> None:
        assert self._child.stdout
        with self._child.stdout as output:
            for line in output:
                text = _LOG_PREFIX.sub("", line.decode(errors="replace")).strip()
                if text and not _ROUTINE.match(text):
                    self._tell_loop(self._hear, text)
        self._tell_loop(self._output_ended.set)

    def _watch_exit(self) -> None:
        # The end of the output is no sign of this: a fork that rewrites the AOF keeps the pipe open.
        self._child.wait()
        self._tell_loop(self._exited.set)

    def _tell_loop(self, callback: Callable[..., None], *arguments: str) -> None:
        with suppress(RuntimeError):  # The loop may have closed.
            self._loop.call_soon_threadsafe(callback, *arguments)


async def _happens(event: asyncio.Event, within: float) -> bool:
    """Waits so many seconds at most for the event, and returns whether it is set."""
    with suppress(TimeoutError):
        async with asyncio.timeout(within):
            await event.wait()
    return event.is_set()
