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

from benchmarks.harness import stompload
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


def compare(ports: dict[str, int], workload: str, seconds: float, runs: int) -> str:
    results = {name: [] for name in ports}
    for _ in range(1 + runs):
        for name, port in ports.items():
            results[name].append(measure(port, workload, seconds))
    cells, rates = [], []
    for name, (_warm_up, *counted) in results.items():
        rate, p50, p99 = (
            statistics.median(run[key] for run in counted) for key in ("per_second", "p50_ms", "p99_ms")
        )
        cells.append(f"{name} {rate:,.0f}/s (p50 {p50:.2f} ms, p99 {p99:.2f} ms)")
        rates.append(rate)
    if len(rates) > 1:
        cells.append(f"ratio {rates[0] / max(rates[1:]):.2f}")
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
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        ports = {"hoofbeat": stack.enter_context(Broker(folder / "hoofbeat", fsync=args.fsync)).port}
        for name, command in PEERS.items() if not args.alone else ():
            if shutil.which(command):
                ports[name] = stack.enter_context(Peer(folder / name)).port
            else:
                print(f"{name} is left out, since {command} is not on PATH")
        for workload in args.only.split(","):
            print(compare(ports, workload, args.seconds, args.runs), flush=True)


if __name__ == "__main__":
    main()
