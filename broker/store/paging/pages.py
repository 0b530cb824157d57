"""Gives a node the use of its page store, off the event loop, and watches that store for trouble.

Redis holds a random *identity*, and the store has a folder of that name with a marker in it. So a node can
tell that it sees the same store as the others, and brokers that share a store leave each other's pages alone.
"""

import asyncio
import contextlib
import itertools
import math
import secrets
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import Any, TypeVar

import orjson
import structlog

from broker.model.errors import ClientError, StartupError
from broker.store import bundles
from broker.store.client.link import REDIS_TROUBLE
from broker.store.client.server import Server
from broker.store.cluster.slots import Slots
from broker.store.commit.lease import still_leases
from broker.store.keys import Keys
from broker.store.ops import calls
from broker.store.paging import page
from broker.store.paging.stores import PageStore
from broker.store.paging.writer import Writer

log = structlog.get_logger()

T = TypeVar("T")

MARKER = "identity"
_TRIAL = "trial"
_SLOW, _PATIENCE, _PATIENCE_AT_START, _RETRY = 2, 60, 3, 1  # seconds
_SPARES_WAIT, _SPARES_CHECK = 0.1, 0.005  # seconds
_LOOKED_UP_AT_ONCE = 500
_UNWRITABLE = "the page store cannot be written, so a backlog has only Redis's memory; the log says why"
_IS_SLOW = "the page store is slow, which holds up the producers and consumers of deep queues"


class PageTrouble(Exception):
    """This is raised when the page store cannot do what was asked. Its text says why."""


def slot_of(name: str) -> int | None:
    """Returns the slot that a page or bundle belongs to, or None if the name is that of neither."""
    return parts.slot if (parts := page.Name.of(name)) else bundles.slot_of(name)


async def is_anything_paged(server: Server, keys: Keys) -> bool:
    """Returns whether there are any bundles, or segments in Redis or out of it. It scans every primary."""
    for shard, pattern in itertools.product(
        server.shards, (keys.bundles_of_any_slot, keys.segments_of_any_queue)
    ):
        async for names in shard.scan(pattern):
            if names:
                return True
    return False


class Pages:
    """Reads, writes and deletes pages in threads, once it has checked that the store is the broker's own.

    Trouble with the store is raised as PageTrouble. After a failed write, `is_writable` is false until
    `mend_forever` has seen a write succeed.
    """

    def __init__(self, store: PageStore | None, slots: Slots) -> None:
        self.store = store
        self.identity = ""  # It is empty until the store is known to have the identity's marker.
        self.is_writable = False
        self.is_used_by_others = False  # This node has no store, and runs beside some that have one.
        self._slots = slots
        self._state = slots.state
        self._health = slots.state.health
        self._failed = asyncio.Event()
        self._writer = Writer()
        self._bundle_written_at = -math.inf
        self._late = 0  # So many calls to the store are overdue just now.

    # Which store it is

    async def open(self) -> None:
        """Checks the store's identity as the node starts, and raises StartupError if it is the wrong store.

        A store that cannot be reached is tried again later.
        """
        try:
            await self._identify(_PATIENCE_AT_START)
        except PageTrouble as trouble:
            self._note_failure(trouble)
        self.is_writable = bool(self.identity)

    async def _identify(self, patience: float) -> None:
        """Makes sure that the identity in Redis has its marker in the store, and then adopts it.

        If there is no identity, or it may be changed, this makes a new one. Nodes that do so at once agree on
        whichever reaches Redis first.
        """
        keys, store = self._state.keys, self.store
        pinned = (await self._state.server.read(keys.home, "GET", keys.page_store) or b"").decode()
        while (pinned or store) and not (pinned and await self._has_marker(pinned, patience)):
            if pinned and not await self._may_change_store(pinned):
                self.is_used_by_others = True
                return
            new = secrets.token_hex(8) if store else ""
            if store:
                await self._call(store.prepare, new, patience=patience)
                await self._call(store.write, f"{new}/{MARKER}", new.encode(), patience=patience)
            pinned = await self._slots.home.run(calls.swap(keys.page_store, pinned, new))
            if store and pinned != new:
                await self._call(store.delete, [f"{new}/{MARKER}"], patience=patience)
        self.identity = pinned

    async def check_identity(self) -> None:
        """Stops writing until Redis is seen to have the same identity.

        Redis may have come back with other data. If it is empty, the old pages are left as they are.
        """
        self.is_writable = False
        with contextlib.suppress(*REDIS_TROUBLE):
            if await self.is_pinned():
                self.is_writable = not self._failed.is_set()
                return
        self.identity = ""
        self._failed.set()

    async def is_pinned(self) -> bool:
        """Returns whether Redis still has the identity that this node uses."""
        keys = self._state.keys
        return bool(
            await self._state.server.read(keys.home, "GET", keys.page_store) == self.identity.encode()
        )

    async def _has_marker(self, identity: str, patience: float = _PATIENCE) -> bool:
        def look(store: PageStore) -> bool:
            with contextlib.suppress(FileNotFoundError):
                return store.read(f"{identity}/{MARKER}") is not None
            return False

        return self.store is not None and await self._call(look, self.store, patience=patience)

    async def _may_change_store(self, pinned: str) -> bool:
        """Returns whether this node may replace an identity whose marker it does not see.

        It may if nothing is paged and no other node runs. A node that has no store may run beside those that
        have one, and gets False. Any other case raises StartupError.
        """
        state = self._state
        wrong = f"{self.store.address} has no {pinned}/{MARKER}" if self.store else "page_store is not set"
        if await is_anything_paged(state.server, state.keys):
            raise StartupError(
                f"some messages are in a page store that this node does not see: {wrong}. If that store is "
                f"lost for good, make the file {pinned}/{MARKER} in a new one, and purge the queues that stop"
            )
        read = partial(state.server.read, state.keys.home)
        is_shared = (
            not state.settings.has_one_redis
            and await still_leases(read, state.keys, self._slots.lease.id) is None
        )
        if is_shared and self.store:
            raise StartupError(f"the other nodes have another page store: {wrong}")
        return not is_shared

    async def is_reachable(self) -> bool:
        with contextlib.suppress(PageTrouble):
            return await self._has_marker(self.identity)
        return False

    # Using it

    def _opened(self) -> PageStore:
        if not (self.store and self.identity):
            raise PageTrouble("the page store is not open" if self.store else "page_store is not set")
        return self.store

    def address_of(self, name: str) -> str:
        return f"{self.store.address}/{self.identity}/{name}" if self.store and self.identity else name

    async def write(self, name: str, items: list[bytes]) -> None:
        try:
            await self._write(name, lambda: page.encode(name, items))
        except PageTrouble as trouble:
            self._note_failure(trouble)
            raise

    async def _write(self, name: str, make: Callable[[], bytes]) -> None:
        store, path = self._opened(), f"{self.identity}/{name}"
        if self._health.room_for_pages <= 0:
            raise PageTrouble("the room that is left on its disk is kept for the private Redis")
        await self._call(lambda: store.write(path, make()))

    def write_bundle(self, bundle: bundles.Bundle, on_done: Callable[[bool], None]) -> None:
        """Begins to write a bundle into the folder. `on_done` is told whether that has worked."""

        def finish(error: OSError | None) -> None:
            if error:
                self._note_failure(PageTrouble(error.strerror or str(error)))
            on_done(not error)

        self._bundle_written_at = monotonic()
        path, next_path = self.address_of(bundle.name), self.address_of(bundles.name_after(bundle.name))
        self._writer.write(path, next_path, bundle.contents(), bundle.identity, finish)

    async def stop_writing_bundles(self) -> None:
        """Leaves no file in the folder for a bundle that will never come, unless the store hangs."""
        with contextlib.suppress(TimeoutError):
            await self._writer.tidy()

    @property
    def is_writing_bundles(self) -> bool:
        return monotonic() < self._bundle_written_at + _SPARES_WAIT

    async def recycle(self, names: list[str]) -> None:
        """Deletes files. While this node is writing bundles, it may first write those over its old ones."""
        if self.is_writing_bundles and not (spares := self._writer.spares):
            spares += (self.address_of(name) for name in names if bundles.author_of(name) == self._state.node)
            deadline = monotonic() + _SPARES_WAIT
            try:
                while spares and monotonic() < deadline:  # noqa: ASYNC110
                    await asyncio.sleep(_SPARES_CHECK)
            finally:
                spares.clear()
        await self.delete(names)

    async def thin(self, excerpt: bundles.Excerpt) -> None:
        """Has a bundle keep only some of its bodies. One that is missing or damaged is left as it is."""

        def thin(store: PageStore, identity: str) -> None:
            with contextlib.suppress(FileNotFoundError, ValueError):
                store.rewrite(
                    f"{identity}/{excerpt.bundle}",
                    lambda read_at: bundles.Reader(read_at).thinned(excerpt.numbers),
                )

        await self.use(thin)

    async def exists(self, name: str) -> bool:
        def look(store: PageStore, identity: str) -> bool:
            with contextlib.suppress(FileNotFoundError), store.open(f"{identity}/{name}"):
                return True
            return False

        return await self._call(look, self._opened(), self.identity, patience=_SLOW)

    async def use(self, blocking: Callable[[PageStore, str], T]) -> T:
        """Calls a function in a thread, with the store and its identity."""
        return await self._call(blocking, self._opened(), self.identity)

    async def read(self, name: str) -> list[bytes]:
        store, path = self._opened(), f"{self.identity}/{name}"
        try:
            return await self._call(lambda: page.decode(name, store.read(path)))
        except ValueError as damage:
            raise PageTrouble(str(damage)) from None

    async def delete(self, names: Iterable[str]) -> None:
        await self._call(self._opened().delete, [f"{self.identity}/{name}" for name in names])

    async def read_note(self, name: str) -> bytes:
        """Reads a small file that is no page. One that is missing is empty."""
        store, path = self._opened(), f"{self.identity}/{name}"

        def read() -> bytes:
            with contextlib.suppress(FileNotFoundError):
                return store.read(path)
            store.read(f"{self.identity}/{MARKER}")  # It raises if the whole store has gone.
            return b""

        return await self._call(read)

    async def write_note(self, name: str, text: str) -> None:
        await self._call(self._opened().overwrite, f"{self.identity}/{name}", text.encode())

    async def names(self) -> list[str]:
        """Returns the names of all the pages and bundles in the store."""
        files = await self._call(self._opened().files, self.identity)
        return [name for name in files if slot_of(name) is not None]

    async def segments_naming(self, names: Iterable[str]) -> dict[str, dict[str, Any]]:
        """Returns those of these pages that Redis names, each with its segment (see lua/segments.lua)."""
        state, found = self._state, {}
        known = sorted((parts, name) for name in names if (parts := page.Name.of(name)))
        for (slot, digest), of_queue in itertools.groupby(known, lambda each: each[0][:2]):
            while slot in state.keys.slots and (some := [*itertools.islice(of_queue, _LOOKED_UP_AT_ONCE)]):
                numbers = (parts.segment for parts, _ in some)
                entries = await state.server.read(slot, "HMGET", state.keys.segments(slot, digest), *numbers)
                for (_, name), entry in zip(some, entries, strict=True):
                    if entry and (segment := orjson.loads(entry)).get("page") == name:
                        found[name] = segment
        return found

    async def strays_among(self, names: list[str]) -> set[str]:
        """Returns those of these pages and bundles that Redis neither names nor has given up."""
        state, strays = self._state, {*names} - {*await self.segments_naming(names)}
        known = sorted((slot, name) for name in strays if (slot := slot_of(name)) is not None)
        for slot, in_slot in itertools.groupby(known, lambda each: each[0]):
            while slot in state.keys.slots and (some := [*itertools.islice(in_slot, _LOOKED_UP_AT_ONCE)]):
                files = [name for _, name in some]
                for key in state.keys.bundles(slot), state.keys.given_up(slot):
                    entries = await state.server.read(slot, "HMGET", key, *files)
                    strays -= {name for name, entry in zip(files, entries, strict=True) if entry}
        return strays

    async def _call(self, blocking: Callable[..., T], *arguments: object, patience: float = _PATIENCE) -> T:
        """Runs a blocking call in a thread, and raises PageTrouble if it fails or outlasts `patience`.

        Each call has a thread that nothing waits for, so a store that hangs cannot keep the node alive.
        """
        outcome: Future[T] = Future()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                outcome.set_result(blocking(*arguments))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        waiting = asyncio.wrap_future(outcome)
        try:
            if not (await asyncio.wait([waiting], timeout=_SLOW))[0]:
                await self._wait_longer(waiting, patience - _SLOW)
            return waiting.result()
        except OSError as error:
            raise PageTrouble(error.strerror or str(error) or f"no answer in {patience} s") from None
        finally:
            waiting.cancel()

    async def _wait_longer(self, waiting: asyncio.Future[T], patience: float) -> None:
        """Goes on waiting for a slow call, with a health warning for as long as any call is slow."""
        self._late += 1
        self._health.warn("page_store_slow", _IS_SLOW)
        try:
            await asyncio.wait_for(waiting, patience)
        finally:
            self._late -= 1
            if not self._late:
                self._health.clear("page_store_slow")

    # Trouble

    def _note_failure(self, trouble: Exception) -> None:
        if not self._failed.is_set():
            address = self.store and self.store.address
            log.error("cannot write to the page store", address=address, cause=str(trouble))
        self.is_writable = False
        self._health.warn("page_store", _UNWRITABLE)
        self._failed.set()

    async def mend_forever(self) -> None:
        """Tries to write a trial page each second after a failure, and allows writing once that works."""
        size, cause = self._state.settings.page_size, ""
        while await self._failed.wait():
            await asyncio.sleep(_RETRY)
            try:
                if not self.identity:
                    await self._identify(_PATIENCE)
                await self._write(_TRIAL, lambda: secrets.token_bytes(size))
            except StartupError as error:
                if str(error) != cause:
                    cause = str(error)
                    log.error("cannot use the page store", cause=cause)
            except (PageTrouble, ClientError, *REDIS_TROUBLE):
                pass
            else:
                self._failed.clear()
                self._health.clear("page_store")
                self.is_writable = True
            with contextlib.suppress(PageTrouble):  # A store that cannot delete can still take pages.
                await self.delete([_TRIAL])
