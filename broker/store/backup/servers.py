"""Opens the Redis servers that backing up and restoring both use, and finds the broker's keys in them.

One is the broker's own. The others are *scratch* servers, each of which loads one snapshot so that it can be
read, and saves nothing.
"""

import contextlib
import re
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from redis.asyncio.connection import parse_url
from redis.exceptions import RedisError

from broker.config import Settings
from broker.model.errors import StartupError
from broker.store.client.review import survey
from broker.store.client.server import Server
from broker.store.client.shard import Shard
from broker.store.client.urls import server_at
from broker.store.keys import Keys
from broker.store.private.folder import SOCKET_NAME, DataFolder
from broker.store.private.process import Lifeline, RedisProcess, find_program

_SCRATCH_TIMEOUT = 600  # seconds
_DATABASES = 1024  # A scratch Redis has to have every database that the snapshot does.
_HEADER_SIZE = 64  # So many bytes hold the server's version, which is a snapshot's first field.


@contextlib.asynccontextmanager
async def connected(url: str, settings: Settings) -> AsyncIterator[tuple[Server, Keys]]:
    """Connects to the broker's Redis for the block, and turns its errors into StartupError."""
    server = server_at(url, settings.redis_timeout)
    keys = Keys(settings.namespace, cluster=server.is_cluster)
    try:
        try:
            found = await survey(server, keys)
        except OSError as trouble:
            raise RedisError(trouble) from None
        if found.infos[0].get("role") == "slave":
            raise StartupError(f"Redis at {server.address} is a replica; name its primary")
        yield server, keys
    except (RedisError, ConnectionError) as trouble:
        raise StartupError(f"cannot use Redis at {server.address}: {trouble}") from None
    finally:
        await server.close()


async def nested_namespaces(shards: list[Shard], namespace: str) -> set[bytes]:
    """Returns the key prefixes of other brokers that begin with this one's, as `hb:test:` does with `hb:`."""
    format_key = re.compile(rb"([\w.:-]+:)format(:\{\d+\})?")
    return {
        match[1]
        for shard in shards
        async for names in shard.scan(f"{namespace}:*:format*")
        for name in names
        if (match := format_key.fullmatch(name))
    }


async def keys_of(shard: Shard, namespace: str, nested: set[bytes]) -> AsyncIterator[bytes]:
    """Yields the shard's keys in the namespace, except those with a nested prefix. A key may come twice."""
    others = tuple(nested)
    async for names in shard.scan(f"{namespace}:*"):
        for name in names:
            if not name.startswith(others):
                yield name


@contextlib.asynccontextmanager
async def scratch_redis(snapshot: Path, database: int) -> AsyncIterator[Shard]:
    """Runs a scratch Redis with the snapshot's data for the block.

    Raises StartupError if it does not load.
    """
    options = ["--port", "0", "--unixsocket", SOCKET_NAME, "--save", "", "--loglevel", "warning"]
    options += ["--databases", str(max(_DATABASES, database + 1))]
    if sys.platform == "linux":  # If memory runs out, the kernel is to kill this and not the broker's Redis.
        options += ["--oom-score-adj", "absolute", "--oom-score-adj-values", "1000", "1000", "1000"]
    async with contextlib.AsyncExitStack() as cleanup:
        folder = cleanup.enter_context(DataFolder(Path(cleanup.enter_context(tempfile.TemporaryDirectory()))))
        (folder.path / "dump.rdb").symlink_to(snapshot)
        lifeline = cleanup.enter_context(contextlib.closing(Lifeline()))
        try:
            process = RedisProcess(
                [find_program("install one as new as the broker's"), *options],
                "private Redis",
                folder,
                lifeline,
            )
            cleanup.push_async_callback(process.stop)
            await process.wait_until_ready()
        except StartupError as error:
            raise StartupError(
                f"cannot load {snapshot}, made by {_maker_of(snapshot)}, into a scratch Redis, which must be "
                f"at least as new: {error}"
            ) from None
        address = {**parse_url(folder.url), "db": database}
        yield cleanup.enter_context(contextlib.closing(Shard(address, _SCRATCH_TIMEOUT)))


async def name_of(shard: Shard) -> str:
    """Returns the server's kind and version. Valkey also gives a Redis version, which is always 7.2.4."""
    info = await shard.info("server")
    if "valkey_version" in info:
        return f"Valkey {info['valkey_version']}"
    return f"Redis {info.get('redis_version', 'of an unknown version')}"


def _maker_of(snapshot: Path) -> str:
    """Returns the kind and version of the server that made a snapshot."""
    with snapshot.open("rb") as file:
        found = re.search(rb"(redis|valkey)-ver.(\d[\d.]*)", file.read(_HEADER_SIZE), re.DOTALL)
    return f"{found[1].decode().title()} {found[2].decode()}" if found else "an unknown server"
