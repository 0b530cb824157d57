"""Reviews settings and the Redis that they name, with no node running."""

import os
from collections.abc import AsyncIterator, Iterator
from typing import Literal

from broker.config import Settings
from broker.model.errors import StartupError
from broker.store.keys import FORMAT_VERSION, Keys
from broker.store.private.process import check_version, find_program
from broker.store.wire.link import REDIS_TROUBLE
from broker.store.wire.review import survey
from broker.store.wire.server import Server
from broker.store.wire.urls import server_at
from broker.tls.certificates import Certificates

Finding = tuple[Literal["ok", "warning"], str]

_NEARLY_FULL = 0.8


async def findings(settings: Settings) -> AsyncIterator[Finding]:
    """Raises StartupError at anything that would stop a node from starting."""
    for finding in _of_settings(settings):
        yield finding
    if settings.redis:
        server = server_at(settings.redis.get_secret_value(), settings.redis_timeout)
        of_redis = await _of_redis(server, Keys(settings.namespace, cluster=server.is_cluster))
    else:
        await check_version(program := find_program())
        of_redis = _of_private_redis(settings, program)
    for finding in of_redis:
        yield finding


def _of_settings(settings: Settings) -> Iterator[Finding]:
    yield "ok", f"the settings are valid (users: {len(settings.users)}, policies: {len(settings.queues)})"
    if settings.tls_cert:
        Certificates(settings)
        yield "ok", "the certificate and its key load"
    if settings.is_exposed and not settings.users:
        yield "warning", f"there are no users, so anyone who can reach {settings.host} is an admin"
    elif settings.is_exposed and (settings.port or settings.http_port or settings.ws_port):
        yield "warning", "port, http_port and ws_port carry passwords unencrypted; prefer their TLS forms"
    if settings.users and not any(user.admin for user in settings.users):
        yield "warning", "no user is an admin, so nobody can purge a queue or retry a dead letter"


def _of_private_redis(settings: Settings, program: str) -> list[Finding]:
    folder = settings.data_dir.absolute()
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise StartupError(
            f"cannot keep data in {folder}: {nearest} is not a folder that this user may write"
        )
    found: list[Finding] = [("ok", f"a private Redis will run from {program}, in {folder}")]
    if settings.fsync != "always":
        found.append(("warning", f"fsync is {settings.fsync}, so a power cut can lose receipted messages"))
    return found


async def _of_redis(server: Server, keys: Keys) -> list[Finding]:
    try:
        infos, warnings = await survey(server, keys)
        stored_format = await server.read(keys.home, "GET", keys.shared.format)
        await server.read(keys.home, "EVAL", "return 1", 0)  # an ACL may forbid scripts
    except REDIS_TROUBLE as trouble:
        raise StartupError(f"cannot use Redis at {server.address}: {trouble}") from None
    finally:
        await server.close()
    if infos[0].get("role") == "slave":
        raise StartupError(f"Redis at {server.address} is a replica; name its primary")
    if stored_format not in (None, b"%d" % FORMAT_VERSION):
        raise StartupError(f"{keys.shared.format} is not {FORMAT_VERSION}; the data needs a newer Hoofbeat")
    for info in infos:
        if not (limit := info.get("maxmemory")):
            warnings.append("maxmemory is not set, so a backlog can exhaust the machine's memory")
        elif (share := info["used_memory"] / limit) > _NEARLY_FULL:
            warnings.append(f"Redis is {share:.0%} full, and a full one refuses SENDs")
    if silent := len(server.shards) - len(infos):
        warnings.append(f"{silent} of the cluster's {len(server.shards)} primaries did not answer")
    return [
        ("ok", f"Redis {infos[0]['redis_version']} answers at {server.address}"),
        *(("warning", text) for text in dict.fromkeys(warnings)),
    ]
