"""Chooses what a broker runs for itself: nothing, a private Redis, or a member's Redis and sentinel."""

import contextlib
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import NamedTuple

from broker.config import Settings
from broker.store.members.group import Group, check_is_no_member
from broker.store.members.member import Member
from broker.store.private.folder import DataFolder
from broker.store.private.server import PrivateRedis


class Hosted(NamedTuple):
    url: str  # Nodes are to use this.
    lifelines: list[int]  # A process that inherits these descriptors keeps the servers running.


@contextlib.asynccontextmanager
async def host_redis(settings: Settings) -> AsyncIterator[Hosted]:
    """Runs whatever servers the settings call for during the block. Raises StartupError."""
    if settings.redis:
        yield Hosted(settings.redis.get_secret_value(), [])
    elif settings.peers:
        async with Member(settings) as member:
            yield Hosted(member.url, member.lifelines)
    else:
        check_is_no_member(settings)
        async with (private := PrivateRedis(settings)) as url:
            yield Hosted(url, [private.lifeline.broker_end])


@contextlib.contextmanager
def own_redis(settings: Settings) -> Iterator[str]:
    """Gives the URL of the Redis that is running in the data folder, whatever its role."""
    with own_folder(settings).visit() as folder:
        yield folder.url


def own_folder(settings: Settings) -> DataFolder:
    """Returns the data folder, with the login that its Redis asks for if it is a member's."""
    login = ("member", Group(settings).secret.password("member")) if settings.peers else None
    return DataFolder(settings.data_dir, login)


@contextlib.contextmanager
def running_redis(settings: Settings) -> Iterator[str | None]:
    """Gives the URL of a Redis that the broker does not run alone, by which a command can reach it."""
    if not settings.peers:
        yield settings.redis.get_secret_value() if settings.redis else None
        return
    # The certificate gets a folder of its own, since a wrong secret would spoil that of a running member.
    with tempfile.TemporaryDirectory() as folder:
        (group := Group(settings.model_copy(update={"data_dir": Path(folder)}))).prepare()
        yield group.url
