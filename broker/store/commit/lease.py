"""The node's lease in one slot: its right to hold messages there, and the number that fences it."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from broker.background import now
from broker.model.envelope import new_incarnation
from broker.store.client.link import Link
from broker.store.client.server import as_dict
from broker.store.keys import FORMAT_VERSION, Keys
from broker.store.script import BEAT, TAKE_LEASE

_WATCH_PAUSE = 0.1  # seconds


class Fenced(Exception):
    """Redis has refused a batch, because it named a lease or a serial number that is not current."""

    def __init__(self) -> None:
        super().__init__("this node's lease has lapsed, or Redis has lost recent writes")


class FormatError(Exception):
    """Redis holds data that this release cannot read."""


def node_of(lease: str) -> str:
    return lease.partition("-")[0]


async def still_leases(
    read: Callable[..., Awaitable[Any]], keys: Keys, own: str = ""
) -> dict[str, bytes] | None:
    """Watches the other leases at home for a whole period. Returns their beats, or None if any node runs."""

    async def beats() -> dict[str, bytes]:
        found = as_dict(await read("HGETALL", keys.shared.nodes))
        return {lease: beat for lease, beat in found.items() if lease != own}

    first = await beats()
    periods = [int(await read("HGET", keys.lease(keys.home, lease), "period") or 0) for lease in first]
    for _ in range(round(max(periods, default=0) / 1000 / _WATCH_PAUSE)):
        await asyncio.sleep(_WATCH_PAUSE)
        if not (latest := await beats()).items() <= first.items():
            return None
        first = latest
    return first


class _Progress(NamedTuple):
    """How far Redis is known to have got."""

    lease_key: str
    serial: int
    leases_taken: int  # This is for all nodes together, and only the home slot counts it.


class Lease:
    """The node's lease in one slot. Its name changes whenever the last one has ended."""

    def __init__(self, keys: Keys, slot: int, node: str, period: float) -> None:
        self.serial = 0  # This is as of the last batch whose reply came.
        self.is_registered = False
        self.id_prefix = ""  # This is for the messages that get their ids in Redis.
        self.bundle_count = 0  # The node has written so many in this slot, for batches that are over.
        self.bundle_in_doubt = ""  # This was written for a batch whose reply never came.
        self.renewed_at = -math.inf  # The last renewal that succeeded was asked for at this time.
        self._keys = keys
        self._slot = slot
        self._node = node
        self._period_ms = round(period * 1000)
        self._generation = 0
        self._leases_taken = 0
        # While the node reconnects, this is the last state of Redis on which a client may have had a RECEIPT.
        self._last_confirmed: _Progress | None = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._generation += 1
        self.id = f"{self._node}-{self._generation}"
        self.key = self._keys.lease(self._slot, self.id)
        self.is_registered = False

    @property
    def may_have_lapsed(self) -> bool:
        """Whether a whole period has passed with no renewal. Only the lease at home is renewed."""
        return now() - self.renewed_at > self._period_ms / 1000 and self._slot == self._keys.home

    async def renew(self, link: Link) -> None:
        """Renews the lease at once, with no batch. Raises Fenced if it has lapsed."""
        asked_at = now()
        if not await link.run(BEAT, [self._keys.shared.nodes.encode()], [self.id.encode()]):
            raise Fenced
        self.renewed_at = asked_at

    async def has_gone_back(self, link: Link) -> bool:
        """Whether Redis has lost writes that it had confirmed to this node. Call it before `take`."""
        known = self._last_confirmed = self._last_confirmed or _Progress(
            self.key, self.serial, self._leases_taken
        )
        if not known.serial:
            return False
        serial, taken = await asyncio.gather(
            link.call("HGET", known.lease_key, "serial"),
            link.call("HGET", self._keys.common(self._slot).totals, "leases"),
        )
        # A record that is missing may only have been cleared, after the node was taken for dead.
        return int(serial or known.serial) < known.serial or int(taken or 0) < known.leases_taken

    def note_confirmed(self) -> None:
        """Notes that the replicas have what `take` wrote, so Redis should never again be found without it."""
        self._last_confirmed, self.bundle_in_doubt = None, ""

    async def take(self, link: Link) -> None:
        """Keeps the lease if the slot is just as this node last saw it, and otherwise takes a new one."""
        common, format_key = self._keys.common(self._slot), self._keys.in_slot(self._slot, "format")
        version = FORMAT_VERSION if self._slot == self._keys.home else ""
        while True:
            keys = [format_key, common.nodes, common.lapsed, self.key, common.totals, common.absent]
            keys += self._keys.bundles(self._slot), self._keys.given_up(self._slot)
            terms = (
                version,
                self.id,
                self.serial,
                int(self.is_registered),
                self._period_ms,
                self.bundle_count,
                self.bundle_in_doubt,
            )
            reply = await link.run(
                TAKE_LEASE, [*map(str.encode, keys)], [str(term).encode() for term in terms]
            )
            if isinstance(reply, bytes):
                raise FormatError(self._keys.explain_format(reply))
            if reply:
                self.serial, self._leases_taken = reply
                self.is_registered, self.id_prefix = True, new_incarnation()
                return
            self._start_afresh()
