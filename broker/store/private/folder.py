"""Locks the private Redis's data folder, which one broker and one Redis may use at a time.

Each of the two holds a lock that the kernel drops when it dies. Redis's is a POSIX record lock, taken
between fork and exec, because the kernel names the holder of such a lock. That identifies an orphan
whether it is serving, loading or stopped, where a pid file could name a stranger.
"""

import asyncio
import fcntl
import os
import signal
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self
from urllib.parse import quote

import structlog

from broker.model.errors import StartupError

log = structlog.get_logger()

SOCKET_NAME = "redis.sock"
# Redis syncs and exits on this signal or on SIGTERM. `RedisProcess` says why it never hears SIGTERM.
STOP_SIGNAL = signal.SIGINT
STOP_TIMEOUT = 10.0  # Redis has so many seconds to sync and exit before it is killed.
_LEAST_ROOM = 2**16  # The disk must take so many bytes before Redis is started.
_LONGEST_SOCKET_PATH = 103  # macOS allows so many bytes, and Linux 107.


Login = tuple[str, str]  # This is a user and its password.


class DataFolder:
    """Holds the data folder for one broker. Entering creates and locks it, and leaving unlocks it."""

    socket: Path  # This name for Redis's socket is short enough to connect to.
    redis_lock: int  # Redis must inherit this descriptor.

    def __init__(self, path: Path, login: Login | None = None) -> None:
        self.path = path.absolute()
        self.login = login
        self._held = ExitStack()

    @property
    def url(self) -> str:
        credentials = "{}:{}@".format(*self.login) if self.login else ""
        return f"unix://{credentials}{quote(os.fsencode(self.socket))}"

    def __enter__(self) -> Self:
        try:
            self._lock()
        except OSError as error:
            self._held.close()
            if isinstance(error, BlockingIOError):
                raise StartupError(
                    f"another broker is using the data folder {self.path}; stop it or change --data-dir"
                ) from None
            reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise StartupError(f"cannot use the data folder {self.path}: {reason}") from None
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    @contextmanager
    def visit(self) -> Iterator[Self]:
        """Makes `url` usable without locking the folder, which a running broker may have."""
        with self._held:
            self._name_socket()
            yield self

    def is_served(self) -> bool:
        """Returns whether a Redis is listening in the folder."""
        with socket.socket(socket.AF_UNIX) as probe, suppress(FileNotFoundError, ConnectionRefusedError):
            probe.connect(os.fsencode(self.socket))
            return True
        return False

    def lock_as_redis(self) -> None:
        """Takes Redis's lock. The child process calls this just before it becomes Redis."""
        fcntl.lockf(self.redis_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    async def clear_for_redis(self) -> None:
        """Stops a Redis that outlived its broker, and removes the files that a killed one left."""
        if (orphan := _lock_holder(self.redis_lock)) is not None:
            log.warning("stopping a Redis left by an earlier broker", pid=orphan)
            if not (
                await self._stop_orphan(orphan, STOP_SIGNAL, signal.SIGTERM, signal.SIGCONT)
                or await self._stop_orphan(orphan, signal.SIGKILL)
            ):
                raise StartupError(f"a Redis that cannot be stopped (pid {orphan}) is using {self.path}")
        # Each is as large as the data, and Redis never looks at it again.
        for rewrite in [*self.path.glob("temp-rewriteaof-*.aof"), *self.path.glob("temp-*.rdb")]:
            await asyncio.to_thread(rewrite.unlink, missing_ok=True)

    def check_room(self) -> None:
        """Raises StartupError if Redis would load its data only to exit at its first write. It blocks."""
        try:
            with tempfile.TemporaryFile(dir=self.path) as probe:
                probe.write(os.urandom(_LEAST_ROOM))
        except OSError as error:
            raise StartupError(f"cannot write to the disk that holds {self.path}: {error.strerror}") from None

    def _lock(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        fcntl.flock(self._open("broker.lock", os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
        self.redis_lock = self._open("redis.lock", os.O_RDWR | os.O_CREAT)
        self._name_socket()

    def _name_socket(self) -> None:
        self.socket = self.path / SOCKET_NAME
        # redis-py reads the path in a URL as UTF-8.
        if len(os.fsencode(self.socket)) > _LONGEST_SOCKET_PATH or not str(self.socket).isprintable():
            self.socket = self._short_alias() / SOCKET_NAME

    def _open(self, name: str, flags: int) -> int:
        descriptor = os.open(self.path / name, flags, 0o600)
        self._held.callback(os.close, descriptor)
        return descriptor

    def _short_alias(self) -> Path:
        """Returns a short path that leads to the folder, for as long as the folder is held."""
        # /proc is better than a link in /tmp, which a cleaner could remove and a killed broker would leave.
        alias = Path(f"/proc/{os.getpid()}/fd/{self._open('.', os.O_RDONLY)}")
        if not alias.is_dir():
            alias = Path(self._held.enter_context(tempfile.TemporaryDirectory(dir="/tmp")), "data")
            alias.symlink_to(self.path)
        return alias

    async def _stop_orphan(self, pid: int, *signals: signal.Signals) -> bool:
        """Sends the signals to the process that has Redis's lock. Returns whether it let go in time."""
        # A holder in another pid namespace shows as 0, which to kill() means our own group.
        if pid > 0:
            with suppress(ProcessLookupError, PermissionError):
                for number in signals:
                    _signal_holder(self.redis_lock, pid, number)
        deadline = time.monotonic() + STOP_TIMEOUT
        while _lock_holder(self.redis_lock) is not None:
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(0.005)
        return True


def _signal_holder(lock: int, pid: int, number: signal.Signals) -> None:
    """Signals `pid` if it still holds the lock. A pidfd, where there are any, pins it during the check."""
    try:
        pidfd = os.pidfd_open(pid)
    except (AttributeError, OSError):
        if _lock_holder(lock) == pid:
            os.kill(pid, number)
        return
    try:
        if _lock_holder(lock) == pid:
            signal.pidfd_send_signal(pidfd, number)
    finally:
        os.close(pidfd)


def _lock_holder(lock: int) -> int | None:
    """Returns the pid of the process with a record lock on this file. `struct flock` has two layouts."""
    if sys.platform == "linux":
        layout = "hhqqi4x"
        answer = fcntl.fcntl(lock, fcntl.F_GETLK, struct.pack(layout, fcntl.F_WRLCK, 0, 0, 0, 0))
        kind, _, _, _, pid = struct.unpack(layout, answer)
    else:
        layout = "qqihh8x"
        answer = fcntl.fcntl(lock, fcntl.F_GETLK, struct.pack(layout, 0, 0, 0, fcntl.F_WRLCK, 0))
        _, _, pid, kind, _ = struct.unpack(layout, answer)
    return None if kind == fcntl.F_UNLCK else int(pid)
