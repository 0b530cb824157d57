"""What a feature costs a message that does not exercise it. Linux only.

Each row gives the CPU time of the node and Redis for each message, and that as a multiple of the plain
row's. No multiple should be over 1.5. The rows take turns run by run, so that drift hits all alike.
"""

import argparse
import contextlib
import statistics
from typing import NamedTuple

from benchmarks.harness import Bench, Cost, add_fsync, add_only
from benchmarks.workloads import WORKLOADS
from tests.support.users import user_table

_MOST = 1.5  # times the plain cost
_LOADS = ("pipelined", "workers")
_QUOTAS = {
    "max_connections": 1000,
    "max_subscriptions": 1000,
    "max_send_rate": "10000000/s",
    "max_stored_bytes": "100GB",
}


class Feature(NamedTuple):
    config: str = ""
    options: str = ""  # for stompload
    shards: int = 0


def policy(rule: str) -> Feature:
    return Feature(config=f'[[queues]]\nmatch = "/queue/>"\n{rule}\n')


FEATURES = {
    "max-length": policy("max_length = 100_000_000"),
    "drop-oldest": policy('max_length = 100_000_000\noverflow = "drop-oldest"'),
    "declared-cap": Feature(options="-H x-max-length:100000000"),
    "max-bytes": policy('max_bytes = "100GB"'),
    "ttl": policy('message_ttl = "1h"'),
    "priority-header": Feature(options="-H priority:4"),
    "priority-queue": policy("priority = true"),
    "expires": Feature(options="-H expires:4102444800000"),
    "max-pending": policy("max_pending = 1_000_000"),
    "receipt-ids": Feature(options="-H receipt-message-id:true"),
    "users": Feature(config=user_table("guest", "guest", read=["/queue/load.>"], write=["/queue/load.>"])),
    "quotas": Feature(config=user_table("guest", "guest", read=[">"], write=[">"], **_QUOTAS)),
    "budget": policy('budget = "100GB"'),
    "cluster": Feature(shards=1),
}


def median(costs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def row(name: str, cost: Cost, plain: Cost) -> str:
    multiple = cost.broker / plain.broker
    figures = f"{cost.node:>10.1f}{cost.redis:>10.1f}{cost.broker:>10.1f}{multiple:>10.2f}"
    figures += f"{plain.elapsed / cost.elapsed:>14.0%}"
    return f"  {name:<16}{figures}{'  MISSED' if multiple > _MOST else ''}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_only(parser, FEATURES)
    parser.add_argument("--load", choices=_LOADS, help="run only this workload")
    parser.add_argument("--seconds", type=float, default=2, help="of each run")
    parser.add_argument("--runs", type=int, default=3)
    add_fsync(parser)
    options = parser.parse_args()
    features = {"plain": Feature()} | {name: FEATURES[name] for name in options.only}

    with contextlib.ExitStack() as stack:
        benches = {name: stack.enter_context(Bench(options.fsync, options.seconds)) for name in features}
        for name, feature in features.items():
            benches[name].start(feature.config, shards=feature.shards)
        for load in [options.load] if options.load else _LOADS:
            costs = {name: [] for name in features}
            for _ in range(options.runs):
                for name, feature in features.items():
                    arguments = f"-d /queue/load.{load} {WORKLOADS[load].options} {feature.options}"
                    costs[name].append(benches[name].steady_cost(arguments))
            print(
                f"{load:<18}{'node µs':>10}{'Redis µs':>10}{'both µs':>10}{'of plain':>10}{'of its rate':>14}"
            )
            for name in features:
                print(row(name, median(costs[name]), median(costs["plain"])), flush=True)


if __name__ == "__main__":
    main()
