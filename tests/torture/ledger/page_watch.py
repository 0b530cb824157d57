"""Tells, through inotify, when a node begins to write or to read a file of the page store."""

import asyncio
import ctypes
import os
import struct
from pathlib import Path
from time import monotonic as now

from broker.store.paging.page import Name

_IN_OPEN, _IN_CREATE = 0x20, 0x100
_EVENT = struct.Struct("iIII")  # The last is the length of the file's name, which follows.


class PageWatch:
    def __init__(self, folder):
        self._folder = Path(folder)
        self.written, self.read = {}, {}  # when that first began, by page
        self._opened = set()
        self._waiters = {}  # what each future is waiting for

    def start(self):
        """A node must have opened the store by now."""
        libc, [own] = ctypes.CDLL(None, use_errno=True), self._folder.iterdir()
        self._events = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._events < 0 or libc.inotify_add_watch(self._events, bytes(own), _IN_OPEN | _IN_CREATE) < 0:
            raise OSError(ctypes.get_errno(), f"cannot watch {own}")
        asyncio.get_running_loop().add_reader(self._events, self._take_events)

    def files(self):
        return [file.name for file in self._folder.glob("*/*") if file.name != "identity"]

    async def next(self, is_wanted, seconds):
        """Returns the next page for which `is_wanted("writing" or "reading", page)`, or None in the end."""
        self._take_events()  # Those that are waiting are old news.
        future = asyncio.get_running_loop().create_future()
        self._waiters[future] = is_wanted
        await asyncio.wait([future], timeout=seconds)
        del self._waiters[future]
        return future.result() if future.done() else None

    def _take_events(self):
        try:
            data, at = os.read(self._events, 1 << 20), 0
        except BlockingIOError:
            return
        while at < len(data):
            _, kind, _, length = _EVENT.unpack_from(data, at)
            at += _EVENT.size + length
            if Name.of(page := data[at - length : at].rstrip(b"\0").decode()):
                self._note(kind, page)

    def _note(self, kind, page):
        if kind == _IN_OPEN and page not in self._opened:
            self._opened.add(page)  # The first to open it is its writer.
            return
        activity, times = ("writing", self.written) if kind == _IN_CREATE else ("reading", self.read)
        times.setdefault(page, now())
        for future, is_wanted in self._waiters.items():
            if not future.done() and is_wanted(activity, page):
                future.set_result(page)
