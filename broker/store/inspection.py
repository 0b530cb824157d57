"""Looks at the stored data for `hoofbeat check`, with no node running. It changes nothing."""

from functools import partial
from typing import NamedTuple

from broker.config import Register, Settings
from broker.model.errors import StartupError
from broker.store.client.link import REDIS_TROUBLE
from broker.store.client.review import when_ready
from broker.store.client.urls import server_at
from broker.store.hosting import own_folder
from broker.store.keys import FORMAT_VERSION, Keys
from broker.store.members.group import Group, check_is_no_member
from broker.store.upgrade.procedure import earlier_format
from broker.store.upkeep.registrar import read_register


class Stored(NamedTuple):
    """What a node would find in Redis."""

    register: Register | None  # It is None if a private Redis has data, and is not running to be asked.
    warnings: tuple[str, ...] = ()


async def inspect_data(settings: Settings) -> Stored:
    """Raises StartupError if a node would refuse the data."""
    if settings.redis:
        return await _inspect(settings.redis.get_secret_value(), settings)
    of_empty_folder = None if settings.peers else Register()  # A new member is given the others' data.
    if not settings.data_dir.is_dir():
        return Stored(of_empty_folder)
    try:
        if not settings.peers:
            check_is_no_member(settings)
        with own_folder(settings).visit() as folder:
            if folder.is_served():
                return await _inspect(folder.url, settings)
        return Stored(None if any(settings.data_dir.iterdir()) else of_empty_folder)
    except OSError as error:
        raise StartupError(f"cannot use the data folder {settings.data_dir}: {error.strerror}") from None


async def own_member(settings: Settings) -> str:
    """Returns which of the peers this machine is. Raises StartupError if a member could not tell."""
    name, _ = await Group(settings).find_own_place()
    return name


async def _inspect(url: str, settings: Settings) -> Stored:
    server = server_at(url, settings.redis_timeout)
    keys = Keys(settings.namespace, cluster=server.is_cluster)
    try:
        await when_ready(server.discover, server.timeout)
        earlier = await when_ready(partial(earlier_format, server, keys), server.timeout)
        register = await read_register(server, keys, Register())
    except REDIS_TROUBLE as trouble:
        raise StartupError(f"cannot use Redis at {server.address}: {trouble}") from None
    finally:
        await server.close()
    if not earlier:
        return Stored(register)
    upgrade = (
        f"the data has format {earlier[0]}, and the first node to start will raise it to "
        f"{FORMAT_VERSION}, which earlier releases cannot read; take a backup if you may go back"
    )
    return Stored(register, (upgrade,))
