"""Checks that a Redis is fit to hold messages."""

import asyncio
from collections.abc import Iterator
from typing import Any, NamedTuple

from redis.exceptions import ResponseError

from broker.model.errors import StartupError
from broker.store.keys import Keys
from broker.store.wire.server import Server

OLDEST_VERSION = (7, 0)
_SHARD_PATIENCE = 1  # seconds; only the home shard is needed to start


class Survey(NamedTuple):
    infos: list[dict[str, Any]]  # from each primary that answered, the home shard's first
    warnings: list[str]


async def survey(server: Server, keys: Keys) -> Survey:
    """Raises StartupError, or what a call does."""
    try:
        await server.discover()
    except ResponseError as error:
        if "cluster support disabled" not in str(error):
            raise
        raise StartupError("Redis does not run in cluster mode, so leave +cluster out of its URL") from None
    home = server.shard_of(keys.home)
    infos = [await home.info()]
    if infos[0].get("cluster_enabled") and not server.is_cluster:
        raise StartupError("Redis runs in cluster mode, so its URL must begin with redis+cluster://")
    others = (asyncio.wait_for(shard.info(), _SHARD_PATIENCE) for shard in server.shards if shard is not home)
    infos += [
        info for info in await asyncio.gather(*others, return_exceptions=True) if isinstance(info, dict)
    ]
    return Survey(infos, list(dict.fromkeys(warning for info in infos for warning in _review(info))))


def _review(info: dict[str, Any]) -> Iterator[str]:
    version = str(info.get("redis_version", "0"))
    if tuple(int(part) for part in version.split(".")[:2]) < OLDEST_VERSION:
        raise StartupError(f"Redis is version {version}, and Hoofbeat needs 7.0 or later")
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        yield f"maxmemory-policy is {policy}, so a full Redis may evict messages; set noeviction"
    if not info.get("aof_enabled", True):
        yield (
            "appendonly is off, so there is no persistence between snapshots and a restart of Redis "
            "loses messages; set appendonly yes"
        )
