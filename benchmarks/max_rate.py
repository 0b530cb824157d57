"""How closely two nodes hold a queue to its max_rate while a producer puts in more. Exits 1 if over 2% off.

Messages are timed as the consumers receive them, and counted from the end of a warm-up.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.servers import Broker, Redis
from tests.support.wire import Client, Silence

_QUEUE, _MAX_RATE, _INFLOW = "/queue/paced", 400, 1000  # messages a second
_CONFIG = f'[[queues]]\nmatch = "{_QUEUE}"\nmax_rate = "{_MAX_RATE}/s"\n'
_SENT_AT_ONCE = 10
_WARM_UP = 1  # seconds
_TOLERANCE = 2  # %


def produce(client: Client, end: float) -> float:
    """Returns how many it sent in a second."""
    began, sent = time.monotonic(), 0
    while time.monotonic() < end:
        for _ in range(_SENT_AT_ONCE):
            client.post("SEND", {"destination": _QUEUE, "persistent": "true"}, "job")
        sent += _SENT_AT_ONCE
        time.sleep(max(0, began + sent / _INFLOW - time.monotonic()))
    client.disconnect()  # Its receipt says that they are all stored.
    return sent / (time.monotonic() - began)


def consume(client: Client, start: float, end: float) -> Counter[int]:
    """Returns how many messages came in each second from `start`."""
    counts = Counter[int]()
    while time.monotonic() < end:
        with contextlib.suppress(Silence):
            message = client.message(0.1)
            if start <= (came := time.monotonic()) < end:
                counts[int(came - start)] += 1
            client.post("ACK", client.naming(message))
    return counts


def measure(seconds: int) -> tuple[float, list[Counter[int]]]:
    """The producer's rate, and what each node delivered."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Redis(Path(folder, "redis"), appendfsync="always") as redis,
        Broker(Path(folder, "first"), _CONFIG, redis=redis.url) as first,
        Broker(Path(folder, "second"), _CONFIG, redis=redis.url) as second,
        ThreadPoolExecutor(2) as pool,
    ):
        producer, *consumers = (Client(node.port).connect() for node in (first, first, second))
        for consumer in consumers:
            consumer.subscribe(_QUEUE, "client-individual")
        start = time.monotonic() + _WARM_UP
        counting = [pool.submit(consume, consumer, start, start + seconds) for consumer in consumers]
        return produce(producer, start + seconds), [each.result() for each in counting]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=30)
    seconds = parser.parse_args().seconds
    if seconds < 1:
        parser.error("--seconds must be at least 1")
    inflow, by_node = measure(seconds)
    by_second = [sum(counts[second] for counts in by_node) for second in range(seconds)]
    total = sum(by_second)
    error = 100 * (total / seconds / _MAX_RATE - 1)
    print(f"{inflow:.0f} a second went in for {seconds} s, with a max_rate of {_MAX_RATE}")
    print(f"{total / seconds:.1f} a second were delivered, an error of {error:+.2f}%")
    print(f"each second had from {min(by_second)} to {max(by_second)}")
    print("the nodes delivered", " and ".join(f"{counts.total() / max(total, 1):.1%}" for counts in by_node))
    if abs(error) > _TOLERANCE:
        sys.exit(f"the error is over {_TOLERANCE}%")


if __name__ == "__main__":
    main()
