"""Configures a member's sentinel, and keeps it running."""

import asyncio
import contextlib
import re

import orjson

from broker.store.members.group import SERVICE, Group
from broker.store.members.secret import write_privately
from broker.store.members.sight import User, Verdict
from broker.store.private.folder import SOCKET_NAME
from broker.store.private.keeper import Keeper
from broker.store.private.process import RedisProcess

DOWN_AFTER = 2  # A primary that is silent for so many seconds is replaced.
_FAILOVER_TIMEOUT = 2  # seconds; an election that fails is held again after twice as long
# A sentinel that has been frozen stands aside for 30 s by default, in which the others might have no
# majority. It also reads a replica's state only every 10 s. These are in ms.
TUNING = "SENTINEL", "DEBUG", "TILT-PERIOD", 2000, "INFO-PERIOD", 1000, "PUBLISH-PERIOD", 1000


class PrivateSentinel(Keeper):
    """Runs a sentinel that knows every member from the start, so that it can never make a majority alone.

    Its file is written anew for each run, since the members may have changed. What the sentinel has saved
    there of elections is kept, so it does not vote twice in one.
    """

    def __init__(
        self, group: Group, group_id: str, name: str, addresses: list[str], verdict: Verdict
    ) -> None:
        super().__init__("sentinel", group.folder, ("default", group.secret.password("sentinels")))
        self._group = group
        self._group_id = group_id
        self._name = name
        self._addresses = addresses
        self.verdict = verdict  # This is the latest that the member has heard of.

    async def _launch(self) -> RedisProcess:
        await asyncio.to_thread(self.write_file)
        return await self._run([str(self._group.sentinel_file), "--sentinel"])

    def write_file(self) -> None:
        saved = ""
        with contextlib.suppress(FileNotFoundError):
            saved = self._group.sentinel_file.read_text(errors="replace")
        lines = (" ".join(map(_quoted, words)) + "\n" for words in self._directives(saved))
        write_privately(self._group.sentinel_file, "".join(lines).encode(errors="surrogateescape"))

    def _directives(self, saved: str) -> list[tuple[object, ...]]:
        group = self._group

        def epoch(name: str) -> int:
            found = re.search(rf"(?m)^sentinel {name} (?:{SERVICE} )?(\d+)", saved)
            return int(found[1]) if found else 0

        monitored = re.search(rf'(?m)^sentinel monitor {SERVICE} "?([^ "]+)', saved)
        verdict = (
            max(self.verdict, Verdict(epoch("config-epoch"), monitored[1])) if monitored else self.verdict
        )
        # A primary that is no longer a member is stood in for, and the gate then finds the best one.
        primary = verdict.primary if verdict.primary in group.names else group.names[0]
        own = [
            ("myid", self._id_of(self._name)),
            *(("resolve-hostnames", "yes"), ("announce-hostnames", "yes"), ("announce-ip", self._name)),
            ("current-epoch", max(verdict.epoch, epoch("current-epoch"))),
            ("monitor", SERVICE, primary, group.redis_port, group.majority),
            ("auth-user", SERVICE, User.SENTINEL),
            ("auth-pass", SERVICE, group.secret.password(User.SENTINEL, self._group_id)),
            ("down-after-milliseconds", SERVICE, 1000 * DOWN_AFTER),
            ("failover-timeout", SERVICE, 1000 * _FAILOVER_TIMEOUT),
            ("parallel-syncs", SERVICE, len(group.names)),
            ("config-epoch", SERVICE, verdict.epoch),
            ("leader-epoch", SERVICE, epoch("leader-epoch")),
            *(("known-replica", SERVICE, name, group.redis_port) for name in group.names if name != primary),
            *(
                ("known-sentinel", SERVICE, name, group.sentinel_port, self._id_of(name))
                for name in group.names
                if name != self._name
            ),
        ]
        return [
            *(
                (name, *values)
                for name, values in group.listening(group.sentinel_port, self._addresses).items()
            ),
            *(("unixsocket", SOCKET_NAME), ("unixsocketperm", 600), ("loglevel", "warning")),
            ("requirepass", group.secret.password("sentinels")),
            *(("sentinel", *words) for words in own),
        ]

    def _id_of(self, name: str) -> str:
        """A member that comes back with no data is the same voter as before, and not one more."""
        return self._group.secret.password("sentinel id", name)[:40]


def _quoted(value: object) -> str:
    text = str(value)
    return text if re.fullmatch(r"[\w./:-]+", text, re.ASCII) else orjson.dumps(text).decode()
