"""Makes a backup, by taking snapshots of Redis and then copying the pages that they name.

No page is deleted while a backup runs (see `_holding_pages`), and none is thinned or changed. So the pages
that the snapshots name are still in the page store afterwards, however long the copying takes. Each snapshot
is loaded once, as a restore will load it, since a snapshot that was whole on the wire can still be of no use.
"""

import asyncio
import contextlib
import re
import secrets
from collections.abc import AsyncIterator, Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import orjson

from broker.config import Settings
from broker.model.errors import StartupError
from broker.store.backup.folder import (
    PAGES,
    BackupFolder,
    Manifest,
    broker_folders,
    copy_pages,
    create,
    is_inside,
)
from broker.store.backup.servers import connected, scratch_redis
from broker.store.backup.snapshot import take_snapshots
from broker.store.bundles import Excerpt
from broker.store.client.link import REDIS_TROUBLE
from broker.store.client.server import Server
from broker.store.client.shard import Shard
from broker.store.hosting import running_redis
from broker.store.keys import READABLE_FORMATS, Keys
from broker.store.members.group import check_is_no_member
from broker.store.paging.pages import is_anything_paged, slot_of
from broker.store.paging.stores import PageStore, open_page_store
from broker.store.private import aof
from broker.store.private.folder import DataFolder
from broker.store.private.server import PrivateRedis

_HOLD_SCRIPT = (files(__package__) / "hold.lua").read_bytes()
_HOLD_LIFETIME, _HOLD_RENEWAL_PERIOD = 30, 2  # seconds


async def back_up(settings: Settings, path: Path, *, verify: bool = True) -> int:
    """Writes a backup to `path`, and returns how many pages it has.

    Without `verify`, the snapshots are loaded only if they may name pages. It raises StartupError, or OSError
    for a file.
    """
    for name, source in broker_folders(settings).items():
        if is_inside(path, source):
            raise StartupError(f"{path} is inside {name}, and would be lost with it; name a folder elsewhere")
    folder, store = BackupFolder(path), open_page_store(settings)
    async with _redis_of(settings) as url, connected(url, settings) as (server, keys):
        stored_format = await server.read(keys.home, "GET", keys.format)
        if stored_format is None:
            raise StartupError(f"Redis at {server.address} has no broker with the namespace {keys.namespace}")
        if stored_format not in READABLE_FORMATS:
            raise StartupError(
                f"{keys.format} shows an unfinished restore, or data that needs a newer Hoofbeat"
            )
        with folder.being_written():
            async with _holding_pages(server, keys):
                had_segments = await is_anything_paged(server, keys)
                database = await _database_of(server)
                slots = await take_snapshots(server, folder.snapshot)
                manifest = Manifest(
                    namespace=keys.namespace,
                    database=database,
                    is_cluster=server.is_cluster,
                    format=int(stored_format),
                    shards=len(slots),
                    slots=slots if server.is_cluster else [],
                )
                identity = (await server.read(keys.home, "GET", keys.page_store) or b"").decode()
                create(folder.index).close()
                # A page was named before the snapshots, or else written under the hold and is still there.
                if (
                    verify
                    or had_segments
                    or (identity and await asyncio.to_thread(_may_have_pages, store, identity))
                ):
                    manifest.pages = await _list_pages(folder, manifest, keys)
                if manifest.pages:
                    if not store:
                        raise StartupError("some messages are in a page store, and page_store is not set")
                    await copy_pages(folder.pages(), store, identity, folder.files, PAGES)
            await asyncio.to_thread(folder.finish, manifest)
    return manifest.pages


@contextlib.asynccontextmanager
async def _redis_of(settings: Settings) -> AsyncIterator[str]:
    """Gives the URL of the Redis to back up. A private Redis that is not running is run for the block."""
    with running_redis(settings) as url:
        if url:
            yield url
            return
    if not aof.exists(settings.data_dir):
        raise StartupError(f"{settings.data_dir.absolute()} has no broker's data; give --data-dir or --redis")
    with DataFolder(settings.data_dir).visit() as folder:
        if folder.is_served():
            check_is_no_member(settings)
            yield folder.url
            return
    async with PrivateRedis(settings) as url:
        yield url


@contextlib.asynccontextmanager
async def _holding_pages(server: Server, keys: Keys) -> AsyncIterator[None]:
    """Takes the *hold* for the block, which is a key in Redis. No node deletes a page while it exists.

    It raises StartupError on entry if another backup has the hold, and on exit if it lapsed meanwhile.
    """
    token = secrets.token_hex(16)

    async def ask(action: str) -> bool:
        terms = action, token, _HOLD_LIFETIME * 1000
        return bool(await server.read(keys.home, "EVAL", _HOLD_SCRIPT, 1, keys.backup, *terms))

    async def renew_forever() -> None:
        while True:
            await asyncio.sleep(_HOLD_RENEWAL_PERIOD)
            with contextlib.suppress(*REDIS_TROUBLE):
                await ask("renew")

    if not await ask("take"):
        raise StartupError(f"another backup is running, or was killed less than {_HOLD_LIFETIME} s ago")
    renewing = asyncio.create_task(renew_forever())
    try:
        yield
        # Renewing never brings a lapsed hold back, so one that is there now has been there throughout.
        if not await ask("renew"):
            raise StartupError(f"the key {keys.backup} lapsed, so pages may have been deleted; try again")
    finally:
        renewing.cancel()
        with contextlib.suppress(*REDIS_TROUBLE):
            await ask("end")


async def _database_of(server: Server) -> int:
    """Returns the number of the database that the broker's connections use."""
    if server.is_cluster:
        return 0
    about = await server.shards[0].read("CLIENT", "INFO")
    return int(re.findall(rb" db=(\d+)", about)[0])


def _may_have_pages(store: PageStore | None, identity: str) -> bool:
    """Returns False only if the broker's own page store can be listed, and has no page."""
    try:
        names = store.files(identity) if store else []
    except OSError:
        return True
    return not names or any(slot_of(name) is not None for name in names)  # The right one has its marker.


async def _list_pages(folder: BackupFolder, manifest: Manifest, keys: Keys) -> int:
    """Writes the index of the pages that the snapshots depend on, and returns how many those are.

    Raises StartupError if a snapshot does not load.
    """
    count = 0
    with create(folder.index) as index:
        for number in range(manifest.shards):
            async with scratch_redis(folder.snapshot(number), manifest.database) as shard:
                async for name in _written_pages(shard, keys, partial(manifest.is_owned, shard=number)):
                    index.write(name.encode() + b"\n")
                    count += 1
    return count


async def _written_pages(shard: Shard, keys: Keys, is_owned: Callable[[bytes], bool]) -> AsyncIterator[str]:
    """Yields each page that has been written for a segment in this snapshot, and what it needs of bundles.

    A resident segment's page counts too, since the segment may leave Redis without being written again.
    """

    async def entries(pattern: str, ending: bytes) -> AsyncIterator[tuple[bytes, dict[str, Any]]]:
        is_ours = re.compile(re.escape(keys.namespace).encode() + ending).fullmatch
        async for names in shard.scan(pattern):
            for key in filter(is_owned, filter(is_ours, names)):
                cursor = None
                while cursor != b"0":
                    cursor, found = await shard.read("HSCAN", key, cursor or 0, "COUNT", 1000)
                    for field, value in zip(found[::2], found[1::2], strict=True):
                        yield field, orjson.loads(value)

    async for _, segment in entries(keys.segments_of_any_queue, rb":segments(:\{\d+\})?:[0-9a-f]{40}"):
        if segment.get("is_written"):
            yield segment["page"]
    async for name, record in entries(keys.bundles_of_any_slot, rb":bundles(:\{\d+\})?"):
        needed = frozenset(number for number, count in enumerate(record["counts"], 1) if count)
        yield str(Excerpt(name.decode(), needed))
