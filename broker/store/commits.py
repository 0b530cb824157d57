"""The way in to the commit loops: one for a single Redis, or one for each slot that a cluster has in use."""

from broker.model.destination import Destination
from broker.store.across.courier import Courier
from broker.store.across.crossing import Crossings
from broker.store.across.router import Router
from broker.store.across.slot_loop import SlotLoop
from broker.store.common import Common
from broker.store.errand import Host
from broker.store.lane import Lane, LaneOwner
from broker.store.lease import Lease


class Commits(Host):
    def __init__(self, common: Common) -> None:
        self.common = common
        self.spawn = common.spawn
        self._loops: dict[int, SlotLoop] = {}
        self.home = self.loop_at(common.keys.home)
        self.lease = self.home.lease  # by which others know that this node lives
        self.crossings = Crossings(common, self.loop_at)
        self.courier = Courier(common, self.loop_at, self.crossings)
        self.router = Router(common, self.loop_at, self.crossings) if common.server.is_cluster else None
        common.send_for_letters = self.courier.send_for

    def loop_at(self, slot: int) -> SlotLoop:
        if slot not in self._loops:
            self._loops[slot] = SlotLoop(slot, self.common)
        return self._loops[slot]

    def lease_for(self, place: Destination | None) -> Lease:
        return self.loop_at(self.common.keys.slot_of(place)).lease

    def doubt_other_leases(self) -> None:
        """If the node was taken for dead, its leases in other slots have been ended too."""
        for loop in self._loops.values():
            if loop is not self.home:
                loop.doubt_lease()

    def lane(self, owner: LaneOwner) -> Lane:
        return (self.router or self.home).lane(owner)

    @property
    def outage(self) -> str | None:
        """Why Redis, or a cluster's home slot, cannot be used just now."""
        return self.common.outages.get(self.home.slot)
