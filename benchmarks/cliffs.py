"""Rare states in which a cost could jump with size, each at a size and at ten times that. Linux only.

Each size gets a fresh Redis and node. A row gives the CPU time and Redis's traffic for each message, and the
worst round trip of a bystander, whose own cost is left out. No ratio of the two sizes should be over 2.
growth.py does the same for everyday loads.
"""

import argparse
import itertools
import random
import time
from collections.abc import Callable, Iterable
from functools import partial

from benchmarks.harness import Bench, Cost, add_fsync, add_only, round_trip_ms, sampling
from broker.net import descriptors
from tests.support.calls import Api
from tests.support.servers import eventually
from tests.support.wire import Client, encode, now_ms

_FACTOR = 10
_MOST = 2  # times the cost at the smaller size
_PAUSE = 0.01  # seconds between the bystander's round trips
_PATIENCE = 600  # seconds
_EACH = "client-individual"
_BODY = "x" * 256
_QUEUE = "/queue/cliff.0"
_FILL = "-d /queue/cliff -C 0"  # stompload adds the ".0"

# A case brings a broker into its state, and returns the work to measure. That returns its number of messages.
Work = Callable[[], float]


def send_each(client: Client, headers: Iterable[dict[str, object]], body: str = _BODY) -> int:
    """Sends a message with each set of headers, awaiting a receipt every 500. Returns how many it sent."""
    frames = [encode("SEND", {"destination": _QUEUE, **each}, body) for each in headers]
    for start in range(0, len(frames), 500):
        client.write(b"".join(frames[start : start + 500]))
        client.abort(client.begin())  # Receipts come in order, so this one vouches for the SENDs.
    return len(frames)


def replace(bench: Bench, size: int) -> Work:
    """Messages replace random ones among `size` that wait, as prices do. A third are replaced beforehand."""
    bench.start()
    bench.load(f"{_FILL} -n {size} -H replace-id:@")
    producer = bench.client()

    def replace_some(count: int) -> int:
        return send_each(producer, ({"replace-id": random.randrange(size)} for _ in range(count)))

    replace_some(size // 3)
    return lambda: 100 * bench.repeat(partial(replace_some, 100))


def replace_after_selector(bench: Bench, size: int) -> Work:
    """This is the same, after a selector has taken one message from behind them all."""
    work = replace(bench, size)
    picky = bench.client()
    picky.send(_QUEUE, _BODY, {"kind": "needle"})
    picky.subscribe(_QUEUE, headers={"selector": "kind = 'needle'"})
    picky.message()
    picky.disconnect()
    return work


def debounce(bench: Bench, size: int) -> Work:
    """Delayed messages put off random ones among `size`, as reminders that are rescheduled do."""
    bench.start()
    producer = bench.client()

    def put_off(keys: Iterable[int]) -> int:
        return send_each(producer, ({"replace-id": key, "x-delay": 3_600_000} for key in keys))

    put_off(range(size))
    return lambda: 100 * bench.repeat(lambda: put_off(random.sample(range(size), 100)))


def cancel(bench: Bench, size: int) -> Work:
    """A client cancels 2,000 random messages among `size` that are ready, in bulk."""
    bench.start()
    bench.load(f"{_FILL} -n {size} -H replace-id:@")
    keys = random.sample(range(size), min(size, 2000))
    return partial(send_each, bench.client(), ({"cancel-id": key} for key in keys), "")


def namesakes(bench: Bench, size: int) -> Work:
    """`size` messages share keys, a hundred to each, and all are cancelled. The cost is for each message."""
    bench.start()
    producer, keys = bench.client(), range(max(1, size // 100))
    send_each(producer, ({"replace-id": key, "replace-existing": "false"} for key in [*keys] * 100))
    return lambda: 100 * send_each(producer, ({"cancel-id": key} for key in keys), "")


def retrying_groups(bench: Bench, size: int) -> Work:
    """Live messages pass `size` groups, each of which has a message that waits behind a retry."""
    rules = 'group_prefetch = 1\nredelivery_delay = "1h"\nmax_redelivery_delay = "1h"'
    bench.start(f'[[queues]]\nmatch = "{_QUEUE}"\n{rules}\n')
    bench.load(f"{_FILL} -n {2 * size} -m {size} -H JMSXGroupID:stuck@")
    producer, worker = bench.client(), bench.client()
    worker.subscribe(_QUEUE, _EACH)
    for _ in range(size):
        worker.post("NACK", worker.naming(worker.message()))
    groups = itertools.cycle(range(100))

    def pass_one() -> None:
        producer.send(_QUEUE, _BODY, {"JMSXGroupID": f"live{next(groups)}"})
        worker.ack(worker.message())

    pass_one()  # The node has to read the backlog once.
    return partial(bench.repeat, pass_one)


def paged_expiries(bench: Bench, size: int) -> Work:
    """200 messages expire in four seconds, scattered among `size` of 1 KB. The cost is for each expiry."""
    count, apart_ms = 200, 20
    bench.start(maxmemory="1gb", page_store=bench.folder / "pages", page_above=0)
    producer, api = bench.client(), Api(bench.nodes[0])
    stretch = max(1, size // count)
    first_ms = now_ms() + 6000 + size // 15  # The queue has until then to be filled and paged.
    for turn in random.sample(range(count), count):
        bench.load(f"{_FILL} -n {stretch} -s 1000 -i")
        producer.send(_QUEUE, _BODY, {"expires": first_ms + turn * apart_ms})

    def figure(name: str) -> int:
        return api.do("GET", "queues/cliff.0")[name]

    time.sleep(max(0, first_ms - now_ms() - 600) / 1000)
    if now_ms() > first_ms or figure("paged") < count * stretch / 2:
        raise SystemExit(f"only {figure('paged'):,} of {size:,} messages were paged before the first expired")

    def await_expiries() -> int:
        time.sleep(count * apart_ms / 1000)
        while figure("ready") > count * stretch:
            time.sleep(0.2)
        return count

    return await_expiries


def selectors(bench: Bench, size: int) -> Work:
    """`size` requesters share a reply queue, and each selects its own correlation id."""
    bench.start()
    producer, requesters = bench.client(), [bench.client() for _ in range(size)]
    for number, requester in enumerate(requesters):
        requester.subscribe(_QUEUE, headers={"selector": f"JMSCorrelationID = 'r{number}'"})

    def reply_to_one() -> None:
        number = random.randrange(size)
        producer.send(_QUEUE, _BODY, {"correlation-id": f"r{number}"})
        requesters[number].message()

    reply_to_one()
    return partial(bench.repeat, reply_to_one)


def durables(bench: Bench, size: int) -> Work:
    """A topic has `size` durable subscriptions, whose consumers are away. The cost is for each copy."""
    bench.start()
    owner = bench.client({"client-id": "owner"})
    for number in range(size):
        owner.subscribe("/topic/cliff.0", _EACH, {"activemq.subscriptionName": f"d{number}"})
    owner.disconnect()
    bench.load("-d /topic/cliff -C 0 -n 1")
    eventually(lambda: not bench.stores[0].client.info("persistence")["aof_rewrite_in_progress"], _PATIENCE)
    return lambda: size * bench.load("-d /topic/cliff -C 0 -u -n 100")


CASES: dict[str, tuple[Callable[[Bench, int], Work], int]] = {
    # name: (the case, the smaller size)
    "replace": (replace, 10_000),
    "replace-after-selector": (replace_after_selector, 10_000),
    "debounce": (debounce, 10_000),
    "cancel": (cancel, 50_000),
    "namesakes": (namesakes, 10_000),
    "retrying-groups": (retrying_groups, 7000),
    "paged-expiries": (paged_expiries, 20_000),
    "selectors": (selectors, 200),
    "durables": (durables, 300),
}


def watch(bench: Bench, work: Work) -> tuple[Cost, float]:
    """Returns the cost of each message of the work, and a bystander's worst round trip meanwhile, in ms."""
    bystander = bench.client()
    bystander.subscribe("/queue/bystander")
    start = bench.spent()
    with sampling(partial(round_trip_ms, bystander), _PAUSE) as idle_trips:
        time.sleep(0.3)
    middle = bench.spent()
    with sampling(partial(round_trip_ms, bystander), _PAUSE) as trips:
        count = work()
    bystanders_share = (middle - start) / (len(idle_trips) / len(trips))
    return (bench.spent() - middle - bystanders_share) / count, max(trips)


def row(name: str, size: int, cost: Cost, worst_ms: float) -> str:
    times = f"{cost.node:>12,.1f}{cost.redis:>12,.1f}{cost.broker:>12,.1f}"
    return f"{name:<23}{size:>8,}{times}{cost.redis_bytes:>13,.0f}{worst_ms:>10,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_only(parser, CASES)
    parser.add_argument("--scale", type=float, default=1, help="multiply every size by this")
    parser.add_argument("--seconds", type=float, default=2, help="of each steady load")
    add_fsync(parser)
    options = parser.parse_args()
    descriptors.raise_limit()
    random.seed(0)

    times = f"{'node µs':>12}{'Redis µs':>12}{'both µs':>12}"
    print(f"{'':<23}{'size':>8}{times}{'Redis bytes':>13}{'worst ms':>10}{'ratio':>8}")
    for name in options.only:
        prepare, full_size = CASES[name]
        size = max(1, round(full_size * options.scale))
        with Bench(options.fsync, options.seconds) as bench:
            small, worst_ms = watch(bench, prepare(bench, size))
        print(row(name, size, small, worst_ms), flush=True)
        with Bench(options.fsync, options.seconds) as bench:
            large, worst_ms = watch(bench, prepare(bench, _FACTOR * size))
        ratio = large.broker / small.broker
        verdict = "  MISSED" if ratio > _MOST else ""
        print(f"{row('', _FACTOR * size, large, worst_ms)}{ratio:>8.2f}{verdict}", flush=True)


if __name__ == "__main__":
    main()
