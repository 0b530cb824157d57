"""One run of the private redis-server: starting it, hearing what it says, and ending it."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

import structlog

from broker.model.errors import StartupError
from broker.store.private.folder import STOP_TIMEOUT, DataFolder
from broker.store.private.lifeline import STOP_SIGNAL, Lifeline

log = structlog.get_logger()

_HOW_TO_INSTALL = (
    "install Redis 7.0 or later (apt install redis-server, dnf install valkey or brew install redis), "
    "or name a running one with --redis"
)
_POLL_INTERVAL = 0.002
_SLOW_START = 2.0  # seconds after which the operator is told why nothing is listening yet
_LOG_PREFIX = re.compile(r"^\d+:\w+ \d+ \w+ \d+ [\d:.]+ . ")
# What Redis says on any start or stop, and so never the reason for a failure.
_ROUTINE = re.compile(
    r"oO0Oo|\w+ version=|Configuration loaded|Server initialized|WARNING|Warning: no config"
    r"|\d+:signal-handler|User requested shutdown|\w+ is now ready to exit|Reading the configuration file"
)


def find_program(remedy: str = _HOW_TO_INSTALL) -> str:
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if not program:
        raise StartupError(f"redis-server is not on PATH; {remedy}")
    return os.path.abspath(program)


async def check_version(program: str) -> None:
    """Raise if the program is too old. It costs a process, so it is asked only after a failed start."""
    with suppress(OSError, subprocess.SubprocessError):
        answer = await asyncio.to_thread(subprocess.check_output, [program, "--version"], timeout=5)
        if (version := re.search(rb"v=((\d+)[\d.]*)", answer)) and int(version[2]) < 7:
            raise StartupError(f"{program} is version {version[1].decode()}; {_HOW_TO_INSTALL}") from None


class RedisProcess:
    """A child process. Two threads watch it, so the event loop never waits for it.

    The nodes need Redis while they drain, so a signal that stops them must not stop it. It has a process
    group of its own, which Ctrl-C does not reach, and it blocks SIGTERM, which systemd may send to
    every process of a service.
    """

    def __init__(self, command: Sequence[str], folder: DataFolder, lifeline: Lifeline) -> None:
        def prepare_child() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGTERM})  # Redis would undo SIG_IGN
            lifeline.tie_as_redis()
            folder.lock_as_redis()
            # Or Redis, woken by a batch, would take the core from the node that is preparing the next.
            with suppress(AttributeError, OSError):  # only Linux has it
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

        self._folder = folder
        self._name = Path(command[0]).name
        self._loop = asyncio.get_running_loop()
        self._complaints: deque[str] = deque(maxlen=3)
        self._exited = asyncio.Event()
        self._output_ended = asyncio.Event()
        self._is_ready = False
        try:
            # Not the loop's own subprocesses, because uvloop clears the child's signal mask.
            self._child = subprocess.Popen(
                command,
                cwd=folder.path,
                env={**os.environ, "LC_ALL": "C"},  # newer versions refuse a locale that is not installed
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
        """Loading may take minutes, so only Redis's exit ends the wait early."""
        notice = self._loop.call_later(
            _SLOW_START, log.info, "waiting for the private Redis to load its data"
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
        """Wait for the exit, and say how it came."""
        await self._exited.wait()
        status = self._child.returncode
        return f"killed by signal {-status}" if status < 0 else f"exit status {status}"

    async def stop(self) -> None:
        """Have Redis sync its AOF and exit."""
        self._child.send_signal(STOP_SIGNAL)
        self._child.send_signal(signal.SIGCONT)
        try:
            if not await _happens(self._exited, within=STOP_TIMEOUT):
                log.error("private Redis did not stop in time; killing it", seconds=STOP_TIMEOUT)
        finally:
            self._child.kill()
        await _happens(self._exited, within=1)

    async def _answers(self) -> bool:
        with suppress(OSError):
            reader, writer = await asyncio.open_unix_connection(str(self._folder.socket))
            with closing(writer):
                writer.write(b"PING\r\n")
                return await reader.readline() == b"+PONG\r\n"
        return False

    async def _explain_failed_start(self) -> str:
        await _happens(self._output_ended, within=1)
        reason = " ".join(self._complaints) or await self.wait()
        return f"{self._name} did not start in {self._folder.path}: {reason}"

    def _hear(self, complaint: str) -> None:
        if self._is_ready:
            log.warning("private Redis says", text=complaint)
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
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback, *arguments)


async def _happens(event: asyncio.Event, within: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(within):
            await event.wait()
    return event.is_set()
