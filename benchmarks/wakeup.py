"""How soon an idle node hands a waiting consumer a message that falls due, or that a Redis client pushes."""

import argparse
import statistics
import time
from collections.abc import Callable

from benchmarks.harness import servers
from tests.support.wire import Client

_DELAY_MS = 100
_PAUSE = 0.05  # seconds before each try, for the node to go idle


def median_ms(consumer: Client, produce: Callable[[], object], tries: int) -> float:
    """The time from calling `produce` to the consumer's having the message."""
    took = []
    for _ in range(tries):
        time.sleep(_PAUSE)
        began = time.perf_counter()
        produce()
        consumer.message()
        took.append(time.perf_counter() - began)
    return statistics.median(took) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=50)
    tries = parser.parse_args().tries
    with servers("always") as (redis, node):
        producer, consumer = Client(node.port).connect(), Client(node.port).connect()
        consumer.subscribe("/queue/wakeup")
        delayed = median_ms(
            consumer, lambda: producer.send("/queue/wakeup", "", {"x-delay": _DELAY_MS}), tries
        )
        pushed = median_ms(consumer, lambda: redis.client.lpush("hb:queue:{wakeup}", "pushed"), tries)
    print(f"a delayed message comes {delayed - _DELAY_MS:.1f} ms after it is due")
    print(f"a native LPUSH arrives in {pushed:.1f} ms")


if __name__ == "__main__":
    main()
