"""Keeps room on the private Redis's disk, since Redis stops when it cannot write.

Draining a backlog makes the append-only file (AOF) grow too, and for small messages by more than they
took to send. Only a rewrite gives room back, and it needs room for a copy of the data. So SENDs are
refused while the disk lacks room for that copy and a reserve, and the AOF is rewritten before
consumers use the reserve up.
"""

import asyncio
import math
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import redis

from broker.config import Settings
from broker.store.health import Health

_WARNING = "the disk of data_dir is nearly full, so SENDs are refused until it has room again"
_REFUSAL = "the broker's disk is nearly full, so the message was not stored; consumers can still drain it"

_RESERVE = 64 * 2**20  # So many bytes are kept free, besides room for the largest single write.
_FASTEST_WRITING = 2**30  # The next look comes before writing so many bytes a second could reach the reserve.
# These are the seconds between looks.
_SHORTEST_PAUSE, _PAUSE_WHILE_REFUSING, _LONGEST_PAUSE = 0.002, 0.05, 1.0
_REWRITE_RETRY = 10  # After a rewrite that failed, the next waits so many seconds.


@dataclass(frozen=True, slots=True)
class Room:
    """Describes the disk at one look. Every figure is in bytes."""

    free: int  # This includes what an unfinished rewrite has taken, since `copy` allows for that.
    copy: int  # A rewrite would write at most this much.
    reserve: int  # This is kept for what is written between two looks, and during a rewrite.
    stale: int  # A rewrite may give back this much.

    @property
    def for_sends(self) -> int:
        return self.free - self.copy - self.reserve

    @property
    def for_pages(self) -> int:
        """Returns the room that pages may take, if the page store is on this disk.

        They stop while the data can still double, so that Redis's memory and not its disk fills next.
        """
        return self.for_sends - 2 * self.copy - self.reserve // 2

    @property
    def calls_for_rewrite(self) -> bool:
        """Returns whether a rewrite fits, and may win more room than is left.

        One that does not fit would fill the disk.
        """
        return self.free > self.copy and self.stale > max(self.for_sends, self.reserve // 4)


class DiskWatch:
    """Watches the private Redis's disk, has SENDs refused while it is nearly full, and starts rewrites.

    Each node that uses the private Redis has one. It looks from a thread of its own.
    """

    def __init__(self, url: str, settings: Settings, health: Health) -> None:
        self._folder = settings.data_dir.absolute()
        self._largest_write = max(settings.max_body_size, settings.max_transaction_size)
        self._has_pages = _is_on_disk_of(self._folder, settings.page_store_address)
        self._health = health
        self._nodes = settings.workers
        self._redis: Any = redis.Redis.from_url(url, socket_timeout=1, protocol=2)
        self._thread = ThreadPoolExecutor(1, "disk")
        self._figures = defaultdict[str, Any](int)  # These are the latest fields of Redis's INFO.
        self._last_asked: tuple[int, int] | None = None
        self._last_rewrite = -math.inf

    async def run(self) -> None:
        try:
            while True:
                pause = await self.look()
                await asyncio.sleep(pause)
        finally:
            self._thread.submit(self._redis.close)
            self._thread.shutdown(wait=False)

    async def look(self) -> float:
        """Measures the disk, and starts or stops refusing SENDs. Returns the seconds until the next look."""
        health, sent = self._health, self._health.bytes_sent
        try:
            room = await asyncio.get_running_loop().run_in_executor(self._thread, self._measure_and_rewrite)
        except OSError as error:
            health.warn("disk", f"the disk of data_dir cannot be watched: {error.strerror}")
            return _LONGEST_PAUSE
        health.bytes_allowed = sent + (room.for_sends + room.reserve // 2) / self._nodes
        health.room_for_pages = room.for_pages if self._has_pages else math.inf
        # It takes a little more room to stop refusing than to start, or the two would alternate.
        if room.for_sends < (room.reserve // 8 if health.no_room else 0):
            health.no_room = _REFUSAL
            health.warn("disk", _WARNING)
            return _PAUSE_WHILE_REFUSING
        health.no_room = ""
        health.clear("disk")
        return min(max(room.for_sends / _FASTEST_WRITING, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def _measure_and_rewrite(self) -> Room:
        """Measures the disk, and starts a rewrite if that is called for. It blocks."""
        self._ask_redis()
        figures = self._figures
        is_rewriting = figures["aof_rewrite_in_progress"]
        unfinished = _size(self._folder.glob("temp-rewriteaof-*")) if is_rewriting else 0
        disk = shutil.disk_usage(self._folder)
        aof = figures["aof_current_size"]
        copy = min(aof, figures["used_memory_dataset"])
        room = Room(
            free=disk.free + unfinished,
            copy=copy,
            # A larger copy takes longer to write, and consumers go on meanwhile.
            reserve=min(disk.total // 4, _RESERVE + self._largest_write) + copy // 4,
            stale=aof - min(copy, figures["aof_base_size"]),
        )
        if room.calls_for_rewrite and not is_rewriting:
            self._rewrite()
        return room

    def _ask_redis(self) -> None:
        """Reads Redis's figures again, if a second has passed or the disk's free room has changed.

        While Redis is away its last figures stand.
        """
        occasion = shutil.disk_usage(self._folder).free, int(time.monotonic())
        if occasion != self._last_asked:
            self._last_asked = occasion
            with suppress(redis.RedisError):  # The commit loop reports outages.
                self._figures.update(self._redis.info("memory", "persistence"))

    def _rewrite(self) -> None:
        has_failed = self._figures["aof_last_bgrewrite_status"] != "ok"
        if time.monotonic() > self._last_rewrite + (_REWRITE_RETRY if has_failed else 0):
            self._last_rewrite, self._last_asked = time.monotonic(), None
            with suppress(redis.RedisError):  # Another worker may have just begun one.
                self._redis.bgrewriteaof()


def _is_on_disk_of(folder: Path, page_store: str) -> bool:
    """Returns whether the page store is on the folder's file system, or will be once it is made."""
    if not page_store or page_store.startswith("s3://"):
        return False
    path = Path(page_store).absolute()
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    return nearest.stat().st_dev == folder.stat().st_dev


def _size(files: Iterable[Path]) -> int:
    size = 0
    for file in files:
        with suppress(FileNotFoundError):  # A rewrite may have just ended.
            size += file.stat().st_size
    return size
