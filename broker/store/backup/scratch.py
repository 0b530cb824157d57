"""Reads a snapshot by loading it into a Redis of its own, which saves nothing."""

import contextlib
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from redis.asyncio.connection import parse_url

from broker.model.errors import StartupError
from broker.store.client.shard import Shard
from broker.store.private.folder import SOCKET_NAME, DataFolder
from broker.store.private.lifeline import Lifeline
from broker.store.private.process import RedisProcess, find_program

_TIMEOUT = 600  # seconds
_DATABASES = 1024  # It has to have each one that the snapshot does.


@contextlib.asynccontextmanager
async def loaded(snapshot: Path, database: int) -> AsyncIterator[Shard]:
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
                [find_program("install one as new as the broker's"), *options], folder, lifeline
            )
            cleanup.push_async_callback(process.stop)
            await process.wait_until_ready()
        except StartupError as error:
            raise StartupError(f"cannot load {snapshot} into a scratch Redis: {error}") from None
        address = {**parse_url(folder.url), "db": database}
        yield cleanup.enter_context(contextlib.closing(Shard(address, _TIMEOUT)))
