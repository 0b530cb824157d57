"""Whether a message costs more when there is ten times as much of something. Linux only.

The cost is CPU time, which other work on the machine disturbs far less than it does a rate. Each size gets a
fresh Redis and node. A ratio near 1 means that the cost does not grow.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.harness import cpu_seconds, servers, stompload
from broker.net import descriptors
from tests.support.servers import Broker, Redis, eventually

_FACTOR = 10
_BACKLOG = 10_000
_WARM_UP = 0.5  # seconds
_QUEUE = "-d /queue/growth"


class Cost(NamedTuple):
    """CPU microseconds for each message."""

    node: float
    redis: float


@dataclass
class Rig:
    redis: Redis
    node: Broker
    seconds: float  # how long a steady load runs

    def load(self, options: str) -> float:
        """Returns how many messages were sent."""
        return stompload(self.node.port, options)["messages"]

    def cost(self, work: Callable[[], float], overhead: Callable[[], object] = lambda: None) -> Cost:
        """`work` returns its number of messages. What `overhead` takes is not counted against them."""
        start = self._clocks()
        overhead()
        middle = self._clocks()
        count = work()
        readings = zip(start, middle, self._clocks(), strict=True)
        spent = [max(0, (end - mid) - (mid - began)) for began, mid, end in readings]
        return Cost(*(1e6 * seconds / count for seconds in spent))

    def steady_cost(self, options: str, copies: int = 1) -> Cost:
        """Leaves out connecting, subscribing and leaving, which a run with no messages measures."""
        self.load(f"{options} -t {_WARM_UP}")
        return self.cost(
            lambda: copies * self.load(f"{options} -t {self.seconds}"),
            overhead=lambda: self.load(f"{options} -n 0"),
        )

    def _clocks(self) -> list[float]:
        return [cpu_seconds(server.process.pid) for server in (self.node, self.redis)]


def backlog(rig: Rig, size: int) -> Cost:
    """Fill a queue and drain it, as often as makes the same number of messages at either size."""

    def fill_and_drain() -> float:
        rig.load(f"{_QUEUE} -n {size} -C 0")
        return rig.load(f"{_QUEUE} -n {size} -P 0")

    rig.load(f"{_QUEUE} -t {_WARM_UP}")
    return rig.cost(lambda: sum(fill_and_drain() for _ in range(max(1, _FACTOR * _BACKLOG // size))))


def queues(rig: Rig, size: int) -> Cost:
    """Every queue is busy, with a producer and a consumer of its own."""
    return rig.steady_cost(f"{_QUEUE} -q {size} -P {size} -C {size} -w 10 -f 100")


def consumers(rig: Rig, size: int) -> Cost:
    """Prefetch is 1, so that a few consumers cannot gain by getting more messages in each write."""
    return rig.steady_cost(f"{_QUEUE} -P 32 -w 1 -C {size} -f 1 -o 32")


def subscribers(rig: Rig, size: int) -> Cost:
    """On a plain topic. The cost is for each delivery."""
    return rig.steady_cost(f"-d /topic/growth -C {size} -v -a auto -o 2000", copies=size)


def delayed(rig: Rig, size: int) -> Cost:
    """Briefly delayed messages pass through a queue in which `size` others wait for an hour."""
    rig.load(f"{_QUEUE} -n {size} -C 0 -H AMQ_SCHEDULED_DELAY:3600000")
    eventually(lambda: not rig.redis.client.info("persistence")["aof_rewrite_in_progress"], timeout=60)
    return rig.steady_cost(f"{_QUEUE} -o 2000 -H AMQ_SCHEDULED_DELAY:10")


def prefetch(rig: Rig, size: int) -> Cost:
    """The consumer ACKs at random among what it holds. It leaves the same credit free at either size."""
    return rig.steady_cost(f"{_QUEUE} -o 2000 -f {size} -r {size - 500}")


CASES: dict[str, tuple[Callable[[Rig, int], Cost], int]] = {
    # name: (how to measure it, the smaller size)
    "backlog": (backlog, _BACKLOG),
    "queues": (queues, 100),
    "consumers": (consumers, 100),
    "subscribers": (subscribers, 25),
    "delayed": (delayed, 10_000),
    "prefetch": (prefetch, 2000),
}


def row(name: str, size: int, cost: Cost) -> str:
    return f"{name:<12}{size:>9,}{cost.node:>10.2f}{cost.redis:>10.2f}{sum(cost):>10.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(CASES), help="some of %(default)s")
    parser.add_argument("--seconds", type=float, default=2, help="of each steady load")
    parser.add_argument("--fsync", choices=["always", "everysec", "no"], default="always")
    options = parser.parse_args()
    names = options.only.split(",")
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"no such case: {', '.join(unknown)}")
    descriptors.raise_limit()  # the load generator inherits it

    print(f"{'':<12}{'size':>9}{'node µs':>10}{'Redis µs':>10}{'both µs':>10}{'ratio':>8}")
    for name in names:
        measure, size = CASES[name]
        costs = []
        for each in (size, _FACTOR * size):
            with servers(options.fsync) as (redis, node):
                costs.append(measure(Rig(redis, node, options.seconds), each))
        small, large = costs
        print(row(name, size, small))
        print(f"{row('', _FACTOR * size, large)}{sum(large) / sum(small):>8.2f}", flush=True)


if __name__ == "__main__":
    main()
