"""What backing up and restoring both need: a way to Redis, and the keys in it that are the broker's."""

import contextlib
import re
from collections.abc import AsyncIterator

from redis.exceptions import RedisError

from broker.config import Settings
from broker.model.errors import StartupError
from broker.store.client.review import survey
from broker.store.client.server import Server
from broker.store.client.shard import Shard
from broker.store.client.urls import server_at
from broker.store.keys import Keys


@contextlib.asynccontextmanager
async def connected(url: str, settings: Settings) -> AsyncIterator[tuple[Server, Keys]]:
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
    """The key prefixes of other brokers that begin with this one's, as `hb:test:` does with `hb:`."""
    format_key = re.compile(rb"([\w.:-]+:)format(:\{\d+\})?")
    return {
        match[1]
        for shard in shards
        async for names in shard.scan(f"{namespace}:*:format*")
        for name in names
        if (match := format_key.fullmatch(name))
    }


async def keys_of(shard: Shard, namespace: str, nested: set[bytes]) -> AsyncIterator[bytes]:
    """A key may come more than once."""
    others = tuple(nested)
    async for names in shard.scan(f"{namespace}:*"):
        for name in names:
            if not name.startswith(others):
                yield name
