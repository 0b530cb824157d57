"""Finding the primary through Redis Sentinel."""

import asyncio
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import MasterNotFoundError, SentinelConnectionPool
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

Address = tuple[str, int]

_SENTINEL_PORT = 26379
_SENTINEL_TIMEOUT = 1  # seconds
_GRACE = 0.1  # seconds for the other sentinels, once most have named a primary


class _Opinion(NamedTuple):
    epoch: int  # rises with each failover
    primary: Address


class _Sentinels:
    """Asks them all, and believes the one that knows of the latest failover.

    The library's class believes the first that answers, which may be cut off from the others, and
    drops sentinels from its list for good when two connections ask at once.
    """

    def __init__(self, addresses: list[Address], **options: Any) -> None:
        self._clients = {f"{host}:{port}": Redis(host=host, port=port, **options) for host, port in addresses}

    async def discover_master(self, service: str) -> Address:
        opinions: list[_Opinion] = []
        troubles: list[str] = []

        async def ask(name: str, client: Redis) -> None:
            try:
                opinions.append(await _opinion_of(client, service))
            except (RedisError, OSError) as trouble:
                troubles.append(f"{name}: {trouble}")

        asking = {asyncio.create_task(ask(*each)) for each in self._clients.items()}
        try:
            while asking and len(opinions) <= len(self._clients) // 2:
                _, asking = await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
            if asking:
                await asyncio.wait(asking, timeout=_GRACE)
        finally:
            for task in asking:
                task.cancel()
        if not opinions:
            raise MasterNotFoundError(f"no sentinel names a primary for {service!r} ({'; '.join(troubles)})")
        return max(opinions).primary

    async def close(self) -> None:
        for client in self._clients.values():
            await client.aclose()


async def _opinion_of(sentinel: Redis, service: str) -> _Opinion:
    # Midway through a failover, MASTER gives the new epoch with the old address.
    pipeline: Any = sentinel.pipeline(transaction=False)
    pipeline.execute_command("SENTINEL", "MASTER", service)
    pipeline.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)
    state, address = await pipeline.execute(raise_on_error=False)
    for reply in (state, address):
        if isinstance(reply, Exception):
            raise reply
    return _Opinion(int(state[state.index(b"config-epoch") + 1]), (address[0].decode(), int(address[1])))


class SentinelPool(SentinelConnectionPool, BlockingConnectionPool):  # type: ignore[misc]
    """Each new connection asks the sentinels where the primary is."""

    @classmethod
    def for_url(cls, url: str, **defaults: Any) -> "SentinelPool":
        """From redis[s]+sentinel://[user:password@]host:port,host:port/service[/db][?options].

        The credentials are the primary's. The options sentinel_username and sentinel_password are the
        sentinels'. Raises ValueError.
        """
        scheme, _, rest = url.partition("+sentinel://")
        rest, _, query = rest.partition("?")
        location, _, path = rest.partition("/")
        credentials, at, hosts = location.rpartition("@")
        service, _, database = path.partition("/")
        places = [urlsplit(f"//{host.strip()}") for host in hosts.split(",")]
        if not (service and all(place.hostname for place in places)):
            raise ValueError("it needs sentinels and a service name")
        options: dict[str, Any] = {
            **defaults,
            **parse_url(f"{scheme}://{credentials}{at}primary/{database}?{query}"),
        }
        for name in ("host", "connection_class"):
            options.pop(name, None)
        options["ssl"] = scheme == "rediss"
        of_sentinels = {
            **{name: value for name, value in options.items() if name.startswith("ssl")},
            **{name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")},
            "protocol": 2,
            "driver_info": None,
            "retry": Retry(NoBackoff(), 0),
            "socket_timeout": _SENTINEL_TIMEOUT,
            "socket_connect_timeout": _SENTINEL_TIMEOUT,
        }
        addresses = [(place.hostname or "", place.port or _SENTINEL_PORT) for place in places]
        return cls(unquote(service), _Sentinels(addresses, **of_sentinels), **options)
