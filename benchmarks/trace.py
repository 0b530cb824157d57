"""What the trace costs by default, and how long a lookup takes in a full ring. Linux only.

Each workload runs in turn on a broker with the default policy and on one with `trace = "off"`. The figure is
the median of the pairs' ratios, so that drift hits both alike.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.broadcast import summary
from benchmarks.compare import Contender, run
from benchmarks.harness import Bench, add_only, round_trip_ms, sampling
from benchmarks.workloads import WORKLOADS
from broker.net import descriptors
from tests.support.calls import Api
from tests.support.servers import Broker, free_port

_OVERFLOW = 400_000  # The events of so many messages are several times what the ring holds.


def policy(trace: str) -> str:
    return "".join(f'[[queues]]\nmatch = "/{kind}/>"\ntrace = "{trace}"\n' for kind in ("queue", "topic"))


def start(stack: contextlib.ExitStack, config: str) -> Contender:
    folder, ws_port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
    node = stack.enter_context(Broker(folder, config=config, fsync="always", ws_port=ws_port))
    return Contender(
        "hoofbeat", node.port, ws_port, {"node": [node.process.pid], "Redis": [*node.children()]}
    )


def time_workloads(names: list[str], seconds: float, runs: int) -> None:
    with contextlib.ExitStack() as stack:
        brokers = [start(stack, ""), start(stack, policy("off"))]
        for name in names:
            rates, costs = [], []
            for number in range(1 + runs):
                order = 1 if number % 2 else -1
                traced, plain = [run(each, WORKLOADS[name], seconds) for each in brokers[::order]][::order]
                rates.append(traced.per_second / plain.per_second)
                costs.append(sum(traced.cpu_us.values()) / sum(plain.cpu_us.values()))
            rate, cost = statistics.median(rates[1:]), statistics.median(costs[1:])
            print(f"{name:<10} {rate:.0%} of the rate, {cost:.0%} of the CPU time", flush=True)


def time_lookups() -> None:
    with Bench("always", 0) as bench:
        bench.start(policy("all"))
        client, api = bench.client(), Api(bench.nodes[0])
        client.subscribe("/queue/bystander")
        bench.load(f"-d /queue/load {WORKLOADS['pipelined'].options} -n {_OVERFLOW}")
        client.send("/queue/orders", "", {"correlation-id": "order-4711"})
        print(f"Redis holds {bench.stores[0].client.info('memory')['used_memory'] / 2**20:.0f} MiB")
        for sought in "order-4711", "never-sent", "order-4711":
            with sampling(partial(round_trip_ms, client), 0.002) as trips:
                began = time.perf_counter()
                answer = api.do("GET", f"trace?id={sought}")
                seconds = time.perf_counter() - began
            print(f"{sought}: {len(answer['stories'])} found in {seconds:.2f} s; bystander {summary(trips)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_only(parser, [*WORKLOADS, "lookup"])
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    descriptors.raise_limit()
    if "lookup" in options.only:
        time_lookups()
    time_workloads([name for name in options.only if name in WORKLOADS], options.seconds, options.runs)


if __name__ == "__main__":
    main()
