"""A node's *profile*, which sums up what has to be the same on all of a broker's nodes.

Nodes compare their profiles, and warn of any difference. A profile has digests in place of values, so it
gives no secret away.
"""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import SecretStr

from broker import __version__
from broker.config.bridge_table import WAY_THERE
from broker.config.settings import Settings
from broker.model.pattern import GlobPattern

# Each item, such as "dialect" or "[[queues]] max_rate for /queue/orders", has a digest of its value.
Profile = dict[str, str]

_VERSION, _USERS, _QUEUES = "version", "[[users]]", "[[queues]]"
# These settings describe a node's machine or its part in the broker, so they may differ. All others may not.
_OWN_TO_A_NODE = {
    *("host", "port", "http_port", "ws_port", "tls_port", "wss_port", "https_port"),
    *("http_hosts", "ws_origins", "trusted_proxies", "allow_anonymous"),
    *("tls_cert", "tls_key", "tls_client_ca", "tls_login"),
    *("redis", "redis_timeout", "lease", "allow_volatile_redis", "data_dir", "fsync", "max_memory"),
    *("page_store", "workers", "shutdown_notice", "shutdown_grace", "peer_name", "peer_secret"),
    *("max_connections", "max_connection_memory", "max_node_memory"),
    *("metrics_destinations", "log_format", "log_level"),
}


def digest_of(value: object) -> str:
    """Returns a digest that is too short to confirm a guess at a secret."""
    return hashlib.blake2b(repr(value).encode(), digest_size=4).hexdigest()


def user_item(name: str) -> str:
    return f"{_USERS} {name}"


def _as_meant(name: str, value: Any) -> object:
    """Returns a value as it is compared: a secret as its text, and grants in one spelling and order."""
    if name in ("read", "write", "manage"):
        return sorted(str(GlobPattern.parse(text).destination) for text in value)
    return value.get_secret_value() if isinstance(value, SecretStr) else value


def _items(file: Settings) -> Iterator[tuple[str, object]]:
    for name, value in file:
        if name not in (*_OWN_TO_A_NODE, "users", "queues", "exchanges", "tokens", "archive", "bridges"):
            yield name, str(value)
    for user in file.users:
        yield user_item(user.name), ({name: _as_meant(name, value) for name, value in user}, user.hashes)
    for table in reversed(file.queues):  # Of two tables for one pattern, the first wins.
        for rule in sorted(table.model_fields_set - {"match"}):
            yield f"{_QUEUES} {rule} for {table.key}", getattr(table, rule)
    for name, kind in file.exchanges.items():
        yield f"[exchanges] type for {name}", kind
    for name, value in file.tokens or ():
        yield f"[tokens] {name}", _as_meant(name, value)
    for name, value in file.archive or ():
        if name != "url":  # Each machine may have its own way to MySQL.
            yield f"[archive] {name}", value
    for bridge in file.bridges:
        yield f"[[bridges]] {bridge.name}", [each for each in bridge if each[0] not in WAY_THERE]


def profile_of(file: Settings) -> Profile:
    return {_VERSION: __version__, **{item: digest_of(value) for item, value in _items(file)}}


def differences(one: Profile, other: Profile) -> list[str]:
    return sorted(item for item in one.keys() | other.keys() if one.get(item) != other.get(item))


def in_public(items: Iterable[str]) -> list[str]:
    """Returns the items without the names of users and destinations, which not everybody may know."""
    return sorted({_USERS if item.startswith(_USERS) else item.partition(" for ")[0] for item in items})
