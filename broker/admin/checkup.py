"""Reviews the settings and the Redis that they name for `hoofbeat check`, with no node running."""

import os
from collections.abc import AsyncIterator, Iterator
from typing import Literal

from broker.archive import check_driver
from broker.config import Register, Settings
from broker.model.errors import StartupError
from broker.model.exchange import BUILT_IN
from broker.net.tls import Certificates
from broker.otel import check_otel
from broker.store import check_version, examine, find_program, inspect_data, own_member

Finding = tuple[Literal["ok", "warning"], str]


async def findings(settings: Settings) -> AsyncIterator[Finding]:
    """Yields what is in order and what is risky. Raises StartupError at anything that would stop a node."""
    for finding in _of_settings(settings):
        yield finding
    if settings.redis:
        found, warnings = await examine(settings.redis.get_secret_value(), settings)
        of_redis: list[Finding] = [("ok", found), *(("warning", text) for text in warnings)]
    else:
        await check_version(program := find_program())
        of_redis = _of_private_redis(settings, program)
    if settings.peers:
        of_redis += _of_member(settings, await own_member(settings))
    for finding in of_redis:
        yield finding
    stored = await inspect_data(settings)
    for text in stored.warnings:
        yield "warning", text
    for finding in *_of_users(settings, stored.register), *_of_exchanges(settings, stored.register):
        yield finding


def _of_settings(settings: Settings) -> Iterator[Finding]:
    yield "ok", f"the settings are valid (users: {len(settings.users)}, policies: {len(settings.queues)})"
    check_driver(settings)
    check_otel(settings)
    if settings.tls_cert:
        Certificates(settings)
        yield "ok", "the certificate and its key load"
    for bridge in settings.bridges:
        for name in "passcode_file", "ca_file", "cert_file":
            if (file := getattr(bridge, name)) and not os.access(file, os.R_OK):
                yield (
                    "warning",
                    f"the {name} of the bridge {bridge.name} cannot be read, so it will not connect",
                )


def _of_users(file: Settings, register: Register | None) -> Iterator[Finding]:
    if register is None and file.is_exposed and not (file.needs_login or file.allow_anonymous):
        yield "warning", f"a node will start on {file.host} only if the data folder has stored users"
        return
    register = register or Register()
    file.check_exposure(has_stored_users=register.has_users)
    if register.entries:
        yield (
            "ok",
            f"Redis has {len(register.users)} stored users and {len(register.policies)} stored policies",
        )
    settings = register.added_to(file)
    if settings.is_exposed and not settings.needs_login:
        yield "warning", f"there are no users, so anyone who can reach {settings.host} is an admin"
    elif settings.is_exposed and (settings.port or settings.http_port or settings.ws_port):
        yield "warning", "port, http_port and ws_port carry passwords unencrypted; prefer their TLS forms"
    if settings.needs_login and not any(user.admin for user in settings.users):
        yield "warning", "no user is an admin, so nobody can purge a queue or retry a dead letter"


def _of_exchanges(file: Settings, register: Register | None) -> Iterator[Finding]:
    """Warns of each policy that sends dead letters to an exchange which is not defined."""
    settings = register.added_to(file) if register else file
    caveat = "" if register else ", unless the data folder has it"
    for table in settings.queues:
        if (name := table.dead_letter_exchange) and name not in {**BUILT_IN, **settings.exchanges}:
            yield "warning", f"the dead_letter_exchange {name} of {table.match} is not defined{caveat}"


def _of_member(settings: Settings, name: str) -> Iterator[Finding]:
    yield "ok", f"this is the member {name}, one of {len(settings.peers)}"
    if settings.page_store is None:
        yield "warning", "paging is off until page_store names a folder or bucket that all members share"
    if not settings.peer_tls:
        yield "warning", "peer_tls is false, so the members' passwords and all messages travel unencrypted"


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
