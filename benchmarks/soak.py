"""Whether the node's memory and Redis's keys and memory stay flat under a long, mixed load. Linux only.

It first fills the node's bounded caches of names. Sizes are the medians of a minute's samples, since keys
come and go. It fails if a message goes missing.
"""

import argparse
import statistics
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import NamedTuple

from benchmarks.harness import cpu_seconds, resident_mib, servers
from benchmarks.mixed_load import MIX, NAMING, Traffic, name_topics
from tests.support.servers import Broker, Redis

_MINUTE = 60  # seconds
_FILLING_ROUNDS = 2000  # each names three queues, and a node remembers 4,096
_SAMPLE_PAUSE = 0.93  # seconds; out of step with the rounds, so that samples meet every stage of one


class Sizes(NamedTuple):
    node_mib: float
    redis_keys: float
    redis_mib: float


class Load:
    """Every kind of traffic, each in a thread of its own, at a fixed number of rounds a second."""

    def __init__(self, port: int, rate: float) -> None:
        self._port, self._period = port, 1 / rate
        self._rounds = {traffic: traffic(port) for traffic in MIX}
        self._received = Counter(dict.fromkeys(MIX, 0))
        self._stopping = threading.Event()
        self._threads: dict[Future[None], Traffic] = {}

    @property
    def received(self) -> int:
        return self._received.total()

    def fill_caches(self) -> None:
        """A node remembers recent names, up to a bound. Reaching that at a soak's pace looks like a leak."""
        name_topics(self._port)
        for _ in range(_FILLING_ROUNDS):
            for traffic in NAMING:
                next(self._rounds[traffic])

    @contextmanager
    def running(self) -> Iterator[None]:
        with ThreadPoolExecutor(len(MIX)) as pool:
            try:
                self._threads = {pool.submit(self._pace, traffic): traffic for traffic in MIX}
                yield
            finally:
                self._stopping.set()
        self.watch(0)  # the last rounds count too

    def watch(self, seconds: float) -> None:
        """Wait, and exit as soon as any traffic fails."""
        for thread in wait(self._threads, seconds, FIRST_COMPLETED).done:
            if error := thread.exception():
                raise SystemExit(f"{self._threads[thread].__name__} failed: {error!r}")

    def _pace(self, traffic: Traffic) -> None:
        due = time.monotonic() + self._period * MIX.index(traffic) / len(MIX)
        while not self._stopping.wait(due - time.monotonic()):
            self._received[traffic] += next(self._rounds[traffic])
            due += self._period


def watch_minute(number: int, load: Load, redis: Redis, node: Broker) -> Sizes:
    """Print one minute's row, and return its sizes."""
    pid, samples = node.process.pid, []
    began, received, cpu = time.monotonic(), load.received, cpu_seconds(pid)
    while (left := began + _MINUTE - time.monotonic()) > 0:
        load.watch(min(left, _SAMPLE_PAUSE))
        used = redis.client.info("memory")["used_memory"]
        samples.append(Sizes(resident_mib(pid), redis.client.dbsize(), used / 2**20))
    sizes = Sizes(*map(statistics.median, zip(*samples, strict=True)))
    print(
        f"{number:>6}{load.received - received:>10,}{(cpu_seconds(pid) - cpu) / _MINUTE:>10.0%}"
        f"{sizes.node_mib:>10.1f}{sizes.redis_keys:>12,.0f}{sizes.redis_mib:>11.2f}",
        flush=True,
    )
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=20, help="in all; the first quarter is the warm-up")
    parser.add_argument("--rate", type=float, default=3, help="rounds a second of each kind of traffic")
    parser.add_argument("--fsync", choices=["always", "everysec", "no"], default="always")
    options = parser.parse_args()
    if options.minutes < 2 or options.rate <= 0:
        parser.error("it takes at least 2 minutes, and a rate above 0")

    print(f"{'minute':>6}{'messages':>10}{'node CPU':>10}{'node MiB':>10}{'Redis keys':>12}{'Redis MiB':>11}")
    with servers(options.fsync) as (redis, node):
        load = Load(node.port, options.rate)
        load.fill_caches()
        with load.running():
            minutes = [watch_minute(number + 1, load, redis, node) for number in range(options.minutes)]

    warm_up = max(1, options.minutes // 4)
    change = Sizes(*(last - warm for warm, last in zip(minutes[warm_up - 1], minutes[-1], strict=True)))
    print(f"{load.received:,} messages received, and none missing")
    print(
        f"from minute {warm_up} to minute {options.minutes}: node {change.node_mib:+.1f} MiB, "
        f"Redis {change.redis_keys:+,.0f} keys and {change.redis_mib:+.2f} MiB"
    )


if __name__ == "__main__":
    main()
