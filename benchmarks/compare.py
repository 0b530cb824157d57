"""The standard workloads, on Hoofbeat and on whichever of ActiveMQ and RabbitMQ are installed.

Brokers take turns run by run, after a warm-up, so that drift hits all alike. The ratio is Hoofbeat's
median rate over the best median of the others. Bodies are 256 bytes, persistent, receipted and
individually acknowledged unless a workload says otherwise.
"""

import argparse
import contextlib
import shutil
import statistics
import tempfile
import uuid
from pathlib import Path
from typing import NamedTuple

from benchmarks.chart import bar_chart
from benchmarks.harness import stompload
from tests.support.cluster import Cluster
from tests.support.servers import Broker, Server, eventually, is_listening

WORKLOADS = {
    # name: (destination kind, stompload options)
    "pipelined": ("queue", "-P 4 -C 4 -w 500 -f 1000"),  # bulk traffic through one queue
    "workers": ("queue", "-P 32 -C 32 -w 1 -f 1 -o 1000"),  # a job queue: each send awaited, prefetch 1
    "pingpong": ("queue", "-w 1 -o 1"),  # one message in flight: latency
    "volatile": ("queue", "-v -a auto -P 4 -C 4 -w 500"),  # not persistent, no ACKs
    "queues300": ("queue", "-q 300 -P 300 -C 300 -w 10 -f 100"),
    "large": ("queue", "-s 65536 -w 32 -f 32 -o 200"),
    "fanout": ("topic", "-C 50 -v -a auto -o 2000"),  # the rate counts deliveries
}
PEERS = {"activemq": "activemq", "rabbitmq": "rabbitmq-server"}  # and the command that shows it is installed
TITLES = {"hoofbeat": "Hoofbeat", "activemq": "ActiveMQ", "rabbitmq": "RabbitMQ"}


class Figures(NamedTuple):
    per_second: float
    p50_ms: float
    p99_ms: float


class Target(NamedTuple):
    ratio: float  # the least that will do
    p99_ms: float | None = None  # Hoofbeat's must be under this


TARGETS = {  # by --fsync, then by workload
    "always": {
        "pipelined": Target(10),
        "workers": Target(1.5),
        "pingpong": Target(0.6, p99_ms=2),
        "volatile": Target(1.5),
        "queues300": Target(5),
        "large": Target(0.4),
        "fanout": Target(5),
    },
    "no": {"pingpong": Target(1.5), "large": Target(0.8)},
}


class Peer(Server):
    def start(self):
        self.launch(
            [Path(__file__).with_name("peer"), self.folder.name, str(self.port), self.folder / "data"]
        )
        eventually(lambda: self.process.poll() is not None or is_listening(self.port), timeout=120)
        return self.wait_until(lambda: True)


def measure(port: int, workload: str, seconds: float) -> dict[str, float]:
    kind, options = WORKLOADS[workload]
    return stompload(port, f"-d /{kind}/bench{uuid.uuid4().hex[:8]} -t {seconds} {options}")


def compare(ports: dict[str, int], workload: str, seconds: float, runs: int) -> dict[str, Figures]:
    """Each broker's medians, in the order of `ports`."""
    results = {name: [] for name in ports}
    for _ in range(1 + runs):
        for name, port in ports.items():
            results[name].append(measure(port, workload, seconds))
    return {
        name: Figures(*(statistics.median(run[key] for run in counted) for key in Figures._fields))
        for name, (_warm_up, *counted) in results.items()
    }


def verdict(target: Target, ratio: float, p99_ms: float) -> str:
    checks = {f"target {target.ratio:g}": ratio >= target.ratio}
    if target.p99_ms is not None:
        checks[f"p99 under {target.p99_ms:g} ms"] = p99_ms < target.p99_ms
    return ", ".join(f"{aim} {'met' if is_met else 'MISSED'}" for aim, is_met in checks.items())


def summary(workload: str, figures: dict[str, Figures], target: Target | None) -> str:
    cells = [
        f"{name} {rate:,.0f}/s (p50 {p50:.2f} ms, p99 {p99:.2f} ms)"
        for name, (rate, p50, p99) in figures.items()
    ]
    ours, *peers = figures.values()
    if peers:
        ratio = ours.per_second / max(peer.per_second for peer in peers)
        cells.append(f"ratio {ratio:.2f}")
        if target:
            cells.append(verdict(target, ratio, ours.p99_ms))
    return f"{workload:<10} " + " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default=",".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--fsync", default="always")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--shards", type=int, help="give Hoofbeat a Redis Cluster with so many shards")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the rates in this SVG file")
    args = parser.parse_args()
    targets, rates = TARGETS.get(args.fsync, {}), {}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        store = {"fsync": args.fsync}
        if args.shards:
            store = {"redis": stack.enter_context(Cluster(folder, args.shards, appendfsync=args.fsync)).url}
        ports = {"hoofbeat": stack.enter_context(Broker(folder / "hoofbeat", **store)).port}
        for name, command in PEERS.items() if not args.alone else ():
            if shutil.which(command):
                ports[name] = stack.enter_context(Peer(folder / name)).port
            else:
                print(f"{name} is left out, since {command} is not on PATH")
        for workload in args.only.split(","):
            figures = compare(ports, workload, args.seconds, args.runs)
            print(summary(workload, figures, targets.get(workload)), flush=True)
            rates[workload] = {TITLES[name]: each.per_second for name, each in figures.items()}
    if args.chart:
        args.chart.write_text(bar_chart(f"Messages a second, with Hoofbeat at fsync = {args.fsync}", rates))


if __name__ == "__main__":
    main()
