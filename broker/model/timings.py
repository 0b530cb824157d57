"""This process's histograms of how long things take, which /metrics gathers from every node.

They are on the path of every message, so each is told once for a whole batch or claim. A node is a process,
which lets them be globals.
"""

from bisect import bisect_left
from collections.abc import Sequence
from time import time

from broker.model import envelope

_SENT = slice(envelope.OFFSETS["enqueued"], envelope.OFFSETS["expires"])


class Histogram:
    """Counts durations, in seconds, by the least of some bounds that each does not pass."""

    __slots__ = ("bounds", "counts", "total")

    def __init__(self, *bounds: float) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # The last is for those that pass every bound.
        self.total = 0.0

    def observe(self, seconds: float, count: int = 1) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += count
        self.total += seconds * count


# This has the time from when a batch that changes anything is made until Redis and its replicas have it.
COMMITS = Histogram(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
# This has the time from when a queue's message was sent until it is claimed for a consumer.
WAITS = Histogram(0.001, 0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600, 6 * 3600, 24 * 3600)


def observe_waits(portions: Sequence[tuple[int, int, list[bytes]]]) -> None:
    """Counts all of a claim's messages as having waited as long as the one in its middle has.

    Each portion ends in the messages of one consumer.
    """
    items, count = portions[len(portions) // 2][-1], 0
    for portion in portions:
        count += len(portion[-1])
    item = items[len(items) // 2]
    if item.startswith(envelope.SIGNATURE):  # A raw queue's messages do not say when they were sent.
        WAITS.observe(max(0.0, time() - int.from_bytes(item[_SENT]) / 1000), count)
