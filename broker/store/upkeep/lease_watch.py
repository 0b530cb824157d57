"""Renews this node's lease at home, and revokes the leases that stand still."""

from collections.abc import Callable

import structlog

from broker import background
from broker.store.client.server import as_dict
from broker.store.cluster.slots import Slots
from broker.store.ops.calls import Key
from broker.store.records import Renewal
from broker.store.upkeep.janitor import Janitor
from broker.store.upkeep.registrar import Registrar

log = structlog.get_logger()

_RENEWALS_PER_PERIOD = 5


class LeaseWatch:
    def __init__(
        self, slots: Slots, janitor: Janitor, registrar: Registrar, on_lapse: Callable[[], None]
    ) -> None:
        self._state = slots.state
        self._home = slots.home
        self._janitor = janitor
        self._registrar = registrar
        self._on_lapse = on_lapse
        self._period = slots.state.settings.lease
        self.looking = background.Job(slots.spawn, self._look, period=self._period / _RENEWALS_PER_PERIOD)
        self._still_since: dict[tuple[str, int], float] = {}  # Each lease has had this beat since then.
        self._last_look = 0.0
        self._last_time = 0  # This is by Redis's clock.

    async def revoke_others(self) -> set[str]:
        """Ends all other leases, for a node that knows itself to be alone. Returns those to be cleared."""
        beats, lapsed = await self._renew()
        for lease in beats:
            await self._home.call("revoke", lease=lease, beat=False)
        return lapsed.union(beats)

    async def _renew(self) -> tuple[dict[str, int], set[str]]:
        asked_at = background.now()
        renewal = Renewal._make(await self._home.call("renew", stamp=self._registrar.stamp))
        self._home.lease.renewed_at = max(self._home.lease.renewed_at, asked_at)
        self._registrar.note_renewal(renewal, asked_at)
        self._state.listed = renewal.queue_count
        if renewal.time < self._last_time:
            self._state.clock_stepped_back.set()
        self._last_time = renewal.time
        beats = {lease: int(beat) for lease, beat in as_dict(renewal.beats).items()}
        beats.pop(self._home.lease.id, None)
        return beats, {lease.decode() for lease in renewal.lapsed}

    async def _look(self) -> None:
        beats, lapsed = await self._renew()
        now = background.now()
        # After a gap the others may have been as unable to reach Redis as this node was.
        if now - self._last_look > self._period / 2:
            self._still_since.clear()
        self._last_look = now
        self._still_since = {seen: self._still_since.get(seen, now) for seen in beats.items()}
        for (lease, beat), since in self._still_since.items():
            if now - since >= self._period and await self._revoke(lease, beat, now - since):
                log.warning("lease lapsed", lease=lease, effect="its messages are requeued")
                lapsed.add(lease)
        for lease in lapsed:
            self._janitor.note_lapsed(self._home.slot, lease)
            self._on_lapse()

    async def _revoke(self, lease: str, beat: int, waited: float) -> bool:
        record = Key(self._state.keys.lease(self._home.slot, lease))
        return bool(
            await self._home.call("revoke", lease=lease, beat=beat, lease_key=record, waited=waited * 1000)
        )
