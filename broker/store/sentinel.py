"""Finding the primary through Redis Sentinel."""

from typing import Any
from urllib.parse import unquote, urlsplit

from redis.asyncio import BlockingConnectionPool
from redis.asyncio.connection import parse_url
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool

_SENTINEL_PORT = 26379
_SENTINEL_TIMEOUT = 1  # seconds; a silent one is passed over for the next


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
            "socket_timeout": _SENTINEL_TIMEOUT,
            "socket_connect_timeout": _SENTINEL_TIMEOUT,
        }
        addresses = [(place.hostname or "", place.port or _SENTINEL_PORT) for place in places]
        return cls(unquote(service), Sentinel(addresses, sentinel_kwargs=of_sentinels), **options)
