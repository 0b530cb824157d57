"""Writes bundles into a folder, from a thread of its own. A batch waits for each, so it is made for speed."""

import asyncio
import contextlib
import errno
import mmap
import os
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import NamedTuple

from broker.store.paging.stores import sync_folder

_BLOCK, _BUFFER_SIZE = 4096, 4 * 2**20
_PATIENCE, _NEXT_FILE_KEPT_FOR = 2, 0.1  # seconds
_PATIENCE_STEPS = 4
_MOST_TWINS = 8
# A file that was written over is cut down only if it is more than so many times the size that it needs.
_MOST_SLACK = 1.125


@dataclass(slots=True)
class _Job:
    path: str
    next_path: str
    parts: Sequence[bytes | memoryview]
    identity: Hashable
    on_done: Callable[[OSError | None], None]
    timer: asyncio.TimerHandle | None = None
    is_over: bool = False  # `on_done` has been called.


class _OpenFile(NamedTuple):
    """An open file whose name is synced already, so that filling it takes one write."""

    path: str
    descriptor: int
    size: int  # It has this much of some earlier bundle.


class Writer:
    """Writes and syncs one file after another.

    It bypasses the kernel's cache where it can. Most bodies are never read back, and finding fresh memory for
    them costs more than the write. While files follow closely on each other, it opens the next one ahead,
    as Redis runs the last one's batch.
    """

    def __init__(self) -> None:
        # Files that are about to be deleted may be lent here. Writing over one needs no new room on the disk,
        # which is quicker than making a file, and spares deleting it. Each must be one that this writer has
        # made, since another that has been taken for dead may wake and write into a file that it has open.
        self.spares: deque[str] = deque()
        self._event_loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[_Job | Callable[[], object]] = SimpleQueue()
        self._thread: threading.Thread | None = None
        # The rest belong to the thread.
        self._direct = getattr(os, "O_DIRECT", 0)
        self._written: OrderedDict[Hashable, str] = OrderedDict()  # These are the last few, by identity.
        self._expected = ""  # The last job has said that this path is next.
        self._next_file: _OpenFile | None = None

    def write(
        self,
        path: str,
        next_path: str,
        parts: Sequence[bytes | memoryview],
        identity: Hashable,
        on_done: Callable[[OSError | None], None],
    ) -> None:
        """Begins to write a file. `on_done` is called once it is synced, or with the reason that it is not.

        A file may be opened ahead at `next_path`, and is removed if its bundle does not come soon. Files with
        one `identity` have the same parts, and may share their room on the disk.
        """
        job = _Job(path, next_path, parts, identity, on_done)
        self._jobs.put(job)
        self._wait_for(job, _PATIENCE_STEPS)
        if not self._thread:  # Nothing waits for it, so a store that hangs cannot keep the node alive.
            self._thread = threading.Thread(target=self._work, daemon=True)
            self._thread.start()

    async def tidy(self) -> None:
        """Removes any file that was opened ahead. Raises TimeoutError if the store hangs."""
        if self._thread:
            self._jobs.put((is_tidy := asyncio.Event()).set)
            await asyncio.wait_for(is_tidy.wait(), _PATIENCE)

    def _wait_for(self, job: _Job, steps: int) -> None:
        """Fails a job that takes too long. It waits in steps, so a pause of the whole node counts as one."""
        if steps:
            job.timer = self._event_loop.call_later(
                _PATIENCE / _PATIENCE_STEPS, self._wait_for, job, steps - 1
            )
        else:
            self._finish(job, TimeoutError(f"no answer in {_PATIENCE} s"))

    def _finish(self, job: _Job, error: OSError | None) -> None:
        if job.timer and not job.is_over:
            job.timer.cancel()
            job.is_over = True
            job.on_done(error)

    # The thread

    def _work(self) -> None:
        # A direct write needs memory that is aligned, and is quickest from memory that is in one piece.
        buffer = mmap.mmap(-1, _BUFFER_SIZE, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError, AttributeError):
            buffer.madvise(mmap.MADV_HUGEPAGE)
        while True:
            try:
                self._do(self._jobs.get(timeout=_NEXT_FILE_KEPT_FOR if self._expected else None), buffer)
            except Empty:
                self._expect_nothing()

    def _do(self, job: _Job | Callable[[], object], buffer: mmap.mmap) -> None:
        if not isinstance(job, _Job):
            self._expect_nothing()
            self._tell(job)
            return
        if not (was_expected := job.path == self._expected):
            self._expect_nothing()
        try:
            self._store(job, buffer)
        except OSError as error:
            self._tell(self._finish, job, error)
            return
        self._expected = job.next_path
        if was_expected:
            with contextlib.suppress(OSError):  # If the trouble lasts, the next job reports it.
                self._next_file = self._open(job.next_path)

    def _tell(self, callback: Callable[..., object], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # The node has stopped.
            self._event_loop.call_soon_threadsafe(callback, *arguments)

    def _expect_nothing(self) -> None:
        self._expected = ""
        with contextlib.suppress(OSError):
            self._discard_next_file()

    def _discard_next_file(self) -> None:
        file, self._next_file = self._next_file, None
        if file:
            os.close(file.descriptor)
            _remove(file.path)

    def _store(self, job: _Job, buffer: mmap.mmap) -> None:
        """Gives the job's path its parts, and tells the event loop as soon as they are synced."""
        size = -(-sum(map(len, job.parts)) // _BLOCK) * _BLOCK
        if job.path in self._written.values():  # A twin may share the file of that earlier attempt.
            _remove(job.path)
        if (twin := self._written.get(job.identity)) and self._link(twin, job.path, size):
            self._note_synced(job)
            return
        file, self._next_file = self._next_file or self._open(job.path), None
        try:
            _write_through(buffer, file.descriptor, job.parts)
        except OSError as error:
            if not self._stop_direct_writes(error):
                raise
            self._store(job, buffer)
        else:
            self._note_synced(job)
            if file.size > _MOST_SLACK * size:
                os.ftruncate(file.descriptor, size)
        finally:
            os.close(file.descriptor)

    def _note_synced(self, job: _Job) -> None:
        self._written[job.identity] = job.path
        if len(self._written) > _MOST_TWINS:
            self._written.popitem(last=False)
        if job.is_over:  # Its batch has gone without it, and Redis may have forgotten the name by now.
            _remove(job.path)
        self._tell(self._finish, job, None)

    def _link(self, twin: str, path: str, size: int) -> bool:
        """Gives a twin a second name, unless it has been thinned or deleted. Returns whether it did."""
        self._discard_next_file()
        with contextlib.suppress(OSError):  # Some file systems have no links.
            os.link(twin, path)
            if (found := os.stat(path)).st_size >= size and os.path.samestat(found, os.stat(twin)):
                sync_folder(os.path.dirname(path))
                return True
        _remove(path)
        return False

    def _open(self, path: str) -> _OpenFile:
        try:
            size = self._take_spare(path)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DSYNC | self._direct, 0o600)
            try:
                sync_folder(os.path.dirname(path))
            except OSError:
                os.close(descriptor)
                raise
        except OSError as error:
            _remove(path)
            if not self._stop_direct_writes(error):
                raise
            return self._open(path)
        return _OpenFile(path, descriptor, size)

    def _take_spare(self, path: str) -> int:
        """Moves a spare file to this path, if there is one that nothing shares. Returns its size, or 0."""
        with contextlib.suppress(IndexError, FileNotFoundError):
            os.rename(self.spares.pop(), path)
            if (found := os.stat(path)).st_nlink == 1:
                return found.st_size
            _remove(path)
        return 0

    def _stop_direct_writes(self, error: OSError) -> bool:
        """Goes over to the kernel's cache if the error says that the file system needs it, and says if so."""
        if not (self._direct and error.errno == errno.EINVAL):
            return False
        self._direct = 0
        return True


def _write_through(buffer: mmap.mmap, descriptor: int, parts: Sequence[bytes | memoryview]) -> None:
    """Writes the parts by way of the buffer, with zeros after them up to the end of a block."""

    def empty_buffer() -> None:
        rest = memoryview(buffer)[: buffer.tell()]
        while rest:
            rest = rest[os.write(descriptor, rest) :]
        buffer.seek(0)

    buffer.seek(0)
    for part in parts:
        rest = memoryview(part)
        while len(rest) >= (room := len(buffer) - buffer.tell()):
            buffer.write(rest[:room])
            empty_buffer()
            rest = rest[room:]
        buffer.write(rest)
    buffer.write(bytes(-buffer.tell() % _BLOCK))
    empty_buffer()


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
