"""From the `redis` setting to a server.

redis://..., rediss://... or unix://...      as redis-py reads them
redis[s]+sentinel://[user:password@]host:port,host:port/service[/db][?options]
redis[s]+cluster://[user:password@]host:port,host:port[?options]
"""

from urllib.parse import unquote, urlsplit

from redis.asyncio.connection import parse_url
from redis.exceptions import RedisError

from broker.model.errors import StartupError
from broker.store.client.cluster import Cluster
from broker.store.client.sentinel import WatchedServer
from broker.store.client.server import Server
from broker.store.client.shard import Shard

_DEFAULT_PORTS = {"sentinel": 26379, "cluster": 6379}


def server_at(url: str, timeout: float) -> Server:
    try:
        return _read(url, timeout)
    except (ValueError, TypeError, RedisError):
        # The library's text can quote the URL, password included.
        raise StartupError("the Redis URL has a bad host, port, service name or option") from None


def _read(url: str, timeout: float) -> Server:
    schemes, _, rest = url.partition("://")
    scheme, _, shape = schemes.partition("+")
    rest, _, query = rest.partition("?")
    address = rest.rpartition("@")[2]
    if not shape:
        return Server(address, timeout, Shard(dict(parse_url(url)), timeout))

    location, _, path = rest.partition("/")
    credentials, at, hosts = location.rpartition("@")
    places = [urlsplit(f"//{host.strip()}") for host in hosts.split(",")]
    members = [(place.hostname or "", place.port or _DEFAULT_PORTS[shape]) for place in places]
    service, _, database = path.partition("/") if shape == "sentinel" else ("", "", path)
    options = dict(parse_url(f"{scheme}://{credentials}{at}primary/{database}?{query}"))
    if not all(host for host, _ in members) or (shape == "sentinel" and not service):
        raise ValueError("a host or the service is missing")
    if shape == "sentinel":
        return WatchedServer(address, timeout, members, unquote(service), options)
    if options.get("db"):
        raise StartupError("a Redis Cluster has only database 0; set namespace to keep brokers apart")
    return Cluster(address, timeout, members, options)
