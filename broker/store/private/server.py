"""Configures the private Redis, and mends its files if it will not start."""

import asyncio
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from broker.config import Settings
from broker.model.errors import StartupError
from broker.store.private import aof
from broker.store.private.folder import SOCKET_NAME, Login
from broker.store.private.keeper import Keeper
from broker.store.private.process import RedisProcess

_MAY_BE_TORN = re.compile("Bad file format|Unexpected end of file")

# Each directive of Redis's configuration has its values. One that is repeated has its first in its name.
Directives = Mapping[str, list[object]]


class PrivateRedis(Keeper):
    """Runs redis-server in the data folder. A member gives it `more` directives, and a `login`."""

    def __init__(
        self, settings: Settings, more: Directives | None = None, login: Login | None = None
    ) -> None:
        super().__init__("private Redis", settings.data_dir, login)
        self._settings = settings
        self._more = more or {}

    async def _launch(self) -> RedisProcess:
        """Prepares the folder and runs Redis. If a torn tail stops it, this cuts that off and tries again."""
        directives = {**_directives(self._settings), **self._more}
        arguments = [
            str(word) for name, values in directives.items() for word in (*f"--{name}".split(), *values)
        ]
        await asyncio.to_thread(self._folder.check_room)
        await asyncio.to_thread(aof.prepare, self._folder.path)
        try:
            return await self._run(arguments)
        except StartupError as failure:
            await self._mend(failure)
        return await self._run(arguments)

    async def _mend(self, failure: StartupError) -> None:
        """Cuts off a torn tail that has kept Redis from starting. Raises if that was not the cause."""
        if not _MAY_BE_TORN.search(str(failure)):
            raise failure
        try:
            has_cut = await asyncio.to_thread(aof.cut_torn_tail, self._folder.path)
        except StartupError as damage:
            raise StartupError(f"{failure}; {damage}") from None
        if not has_cut:
            raise failure


def _directives(settings: Settings) -> Directives:
    """Returns Redis's whole configuration, which it is given as command-line arguments."""
    # Paths are relative to the data folder, so neither its length nor its spelling matters to Redis.
    return {
        "port": [0],
        "unixsocket": [SOCKET_NAME],
        "unixsocketperm": [600],
        "loglevel": ["warning"],
        "save": [""],
        "appendonly": ["yes"],
        "appendfsync": [settings.fsync],
        # This is the default, but unknown before 7.0, so an older Redis exits and does not start empty.
        "appenddirname": [aof.AOF_FOLDER],
        # Redis would leave the start of a torn script in the file, and replay it at the start after.
        "aof-load-truncated": ["no"],
        # At the default of 64 MB, a Redis that is paging spends much of its time copying the same data.
        "auto-aof-rewrite-min-size": ["256mb"],
        "repl-diskless-sync-delay": [0],  # Neither a backup nor a replica need wait for another.
        # The other half is for the node, and for the pages that an AOF rewrite copies.
        "maxmemory": [settings.max_memory or usable_memory() // 2],
        "maxmemory-policy": ["noeviction"],
        # These make room for the largest body and the largest transaction that the settings allow.
        "proto-max-bulk-len": ["1gb"],
        "client-query-buffer-limit": ["2gb"],
        "client-output-buffer-limit": ["pubsub", "1gb", 0, 0],
    }


def usable_memory(root: Path = Path("/")) -> int:
    """Returns the machine's memory in bytes, or the tightest limit of a control group if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _limit_files(root):
        with suppress(OSError, ValueError):  # The file may be absent, or say "max".
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(root: Path) -> Iterator[Path]:
    """Yields the files in which the control groups of this process may have a memory limit."""
    try:
        memberships = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        # A parent's limit binds too, and a container sees its own group at the top.
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            if not controllers:  # This is version 2 of control groups.
                yield root / "sys/fs/cgroup" / ancestor / "memory.max"
            elif "memory" in controllers.split(","):
                yield root / "sys/fs/cgroup/memory" / ancestor / "memory.limit_in_bytes"
