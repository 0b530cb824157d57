"""The node's lease: its right to hold messages, and the number that fences it."""

from broker.store.envelope import new_incarnation
from broker.store.keys import FORMAT_VERSION, Keys
from broker.store.link import Link
from broker.store.script import TAKE_LEASE


class Fenced(Exception):
    def __init__(self) -> None:
        super().__init__("this node's lease has lapsed, or Redis has lost recent writes")


class FormatError(Exception):
    """Redis holds data that this release cannot read."""


class Lease:
    def __init__(self, keys: Keys, period: float) -> None:
        self.id = ""
        self.serial = 0  # as of the last batch whose reply came
        self._keys = keys
        self._period_ms = round(period * 1000)

    async def take(self, link: Link) -> None:
        """Keep the lease if Redis is just as this node last saw it, and otherwise take a new one."""
        await link.call("PING")  # attempts must not pile up in a stalled Redis, to be run when it wakes
        keys, fresh = self._keys, new_incarnation()
        lease, number = await link.run(
            TAKE_LEASE,
            [keys.format, keys.nodes, keys.lapsed, keys.lease(self.id), keys.lease(fresh), keys.totals],
            [FORMAT_VERSION, self.id, self.serial, fresh, self._period_ms],
        )
        if lease == b"format":
            raise FormatError(
                f"{keys.format} is {number.decode(errors='replace')!r} and this release reads format "
                f"{FORMAT_VERSION}; the data needs a newer Hoofbeat"
            )
        self.id, self.serial = lease.decode(), number
