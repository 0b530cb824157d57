"""Gathers every node's histograms of how long things take."""

from dataclasses import dataclass

from broker.delivery.broker import Broker
from broker.model import timings

HISTOGRAMS = {"commit": timings.COMMITS, "wait": timings.WAITS}


@dataclass(frozen=True, slots=True)
class Timing:
    """One histogram of one node, as it stands."""

    name: str  # This is its name in HISTOGRAMS.
    node: str
    bounds: list[float]  # seconds
    counts: list[int]  # There is one for each bound, and a last one for all that is beyond them.
    total: float


def answer_for(broker: Broker) -> None:
    """Has this node tell its histograms to any node that asks."""

    async def tell() -> list[list[object]]:
        return [
            [name, broker.store.lease(), [*each.bounds], [*each.counts], each.total]
            for name, each in HISTOGRAMS.items()
        ]

    broker.store.peers.answerers["timings"] = tell


async def of_all_nodes(broker: Broker) -> list[Timing]:
    return [Timing(*each) for answer in await broker.store.peers.ask_all("timings") for each in answer]
