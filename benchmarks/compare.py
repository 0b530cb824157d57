"""The standard workloads, on Hoofbeat and on whichever of ActiveMQ, RabbitMQ and Artemis are installed.

Brokers take turns run by run, after a warm-up, so that drift hits all alike. The ratio is Hoofbeat's median
rate over the best median of ActiveMQ, RabbitMQ and any broker given with --also. Artemis has a ratio of its
own. Like Hoofbeat, and unlike the other two, it syncs to disk before a RECEIPT by default.

Unless a workload says otherwise, messages are persistent, receipted and individually acknowledged, and
differ as an application's do: each has its own correlation id and trace id, and bodies average 256 bytes.
The CPU figures are for each message sent, and need Linux.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.chart import bar_chart
from benchmarks.harness import add_only, cpu_seconds, stompload
from benchmarks.workloads import WORKLOADS, Workload, for_artemis
from broker.net import descriptors
from tests.support.cluster import Cluster
from tests.support.servers import Broker, Server, eventually, free_port, is_listening

# Each peer has a command that shows that it is installed.
PEERS = {"activemq": "activemq", "rabbitmq": "rabbitmq-server", "artemis": "artemis"}
TITLES = {"hoofbeat": "Hoofbeat", "activemq": "ActiveMQ", "rabbitmq": "RabbitMQ", "artemis": "Artemis"}
SYNCED = " synced"  # ends the name of a peer that has been set to sync to disk before each RECEIPT
_INSTALLED = Path(__file__).parents[1] / ".servers"


class Contender(NamedTuple):
    kind: str  # a key of TITLES, or "other"
    port: int
    ws_port: int | None
    processes: dict[str, list[int]]  # the pids whose CPU time is reported, by what they are

    def can_run(self, workload: Workload) -> bool:
        if workload.uses_websocket and not self.ws_port:
            return False
        return self.kind not in workload.lacking

    def load(self, workload: Workload, seconds: float) -> dict[str, float]:
        arguments = workload.arguments(seconds)
        if self.kind == "artemis":
            arguments = for_artemis(arguments)
        return stompload(self.ws_port if workload.uses_websocket else self.port, arguments)

    def cpu_seconds(self) -> dict[str, float]:
        return {part: sum(map(cpu_seconds, pids)) for part, pids in self.processes.items()}


class Figures(NamedTuple):
    per_second: float
    p50_ms: float
    p99_ms: float
    cpu_us: dict[str, float]  # for each message, by process


class Peer(Server):
    def __init__(self, folder: Path, kind: str, *, synced: bool) -> None:
        super().__init__(folder)
        self._kind, self._synced = kind, synced
        self.variables: dict[str, str] = {}  # These are further ones for the script.
        self.ws_port = self.port if kind == "artemis" else free_port()

    def start(self):
        command = [Path(__file__).with_name("peer"), self._kind, str(self.port), self.folder / "data"]
        variables = {"SYNCED": "1" if self._synced else "", "WS_PORT": str(self.ws_port), **self.variables}
        self.launch(command, os.environ | variables)
        eventually(lambda: self.process.poll() is not None or is_listening(self.port), timeout=120)
        return self.wait_until(lambda: True)


def run(contender: Contender, workload: Workload, seconds: float) -> Figures:
    before = contender.cpu_seconds()
    result = contender.load(workload, seconds)
    after = contender.cpu_seconds()
    cpu_us = {part: (after[part] - before[part]) * 1e6 / result["messages"] for part in after}
    return Figures(result["per_second"], result["p50_ms"], result["p99_ms"], cpu_us)


def medians(runs: list[Figures]) -> Figures:
    *columns, costs = zip(*runs, strict=True)
    cpu_us = {part: statistics.median(cost[part] for cost in costs) for part in costs[0]}
    return Figures(*map(statistics.median, columns), cpu_us)


def run_to_the_end(name: str, contender: Contender, workload: Workload, seconds: float) -> Figures | None:
    """A peer gets three tries, since one now and then fails a run. If Hoofbeat fails, the command does."""
    for _ in range(3):
        try:
            return run(contender, workload, seconds)
        except subprocess.CalledProcessError:
            print(f"{name} failed a run", flush=True)
            if contender.kind == "hoofbeat":
                raise SystemExit(1) from None
    return None


def compare(
    contenders: dict[str, Contender], workload: Workload, seconds: float, runs: int
) -> tuple[dict[str, Figures], list[str]]:
    """Returns each broker's medians, in the order of `contenders`, and a remark on each that has none."""
    results = {name: [] for name, contender in contenders.items() if contender.can_run(workload)}
    remarks = [f"{name} lacks the feature" for name in contenders if name not in results]
    for _ in range(1 + runs):
        for name in list(results):
            if figures := run_to_the_end(name, contenders[name], workload, seconds):
                results[name].append(figures)
            else:
                del results[name]
                remarks.append(f"{name} FAILED three times running")
    return {name: medians(counted) for name, (_warm_up, *counted) in results.items()}, remarks


def cell(name: str, figures: Figures) -> str:
    details = [f"p50 {figures.p50_ms:.2f} ms", f"p99 {figures.p99_ms:.2f} ms"]
    details += [f"{part} {cost:.1f} µs" for part, cost in figures.cpu_us.items()]
    return f"{name} {figures.per_second:,.0f}/s ({', '.join(details)})"


def ratios(rates: dict[str, float], target: float | None) -> list[str]:
    """Describes Hoofbeat's rate as a multiple of the others'."""
    others = dict(rates)
    ours, artemis = others.pop(TITLES["hoofbeat"]), others.pop(TITLES["artemis"], None)
    cells = []
    if unsynced := [rate for name, rate in others.items() if not name.endswith(SYNCED)]:
        cells.append(f"ratio {(ratio := ours / max(unsynced)):.2f}")
        if target:
            cells.append(f"target {target:g} {'met' if ratio >= target else 'MISSED'}")
    if synced := [rate for name, rate in others.items() if name.endswith(SYNCED)]:
        cells.append(f"ratio to synced {ours / max(synced):.2f}")
    if artemis:
        cells.append(f"ratio to Artemis {ours / artemis:.2f}")
    return cells


def start_hoofbeat(stack: contextlib.ExitStack, folder: Path, fsync: str, shards: int | None) -> Contender:
    ws_port = free_port()
    if shards:
        cluster = stack.enter_context(Cluster(folder, shards, appendfsync=fsync))
        node = stack.enter_context(Broker(folder / "hoofbeat", redis=cluster.url, ws_port=ws_port))
        stores = [server.process.pid for server in cluster.servers]
    else:
        node = stack.enter_context(Broker(folder / "hoofbeat", fsync=fsync, ws_port=ws_port))
        stores = list(node.children())
    return Contender("hoofbeat", node.port, ws_port, {"node": [node.process.pid], "Redis": stores})


def start_peers(stack: contextlib.ExitStack, folder: Path, *, synced_too: bool) -> dict[str, Contender]:
    peers = {}
    for kind, command in PEERS.items():
        if not (shutil.which(command) or (_INSTALLED / kind / "bin" / command).exists()):
            print(f"{TITLES[kind]} is left out, since it is not installed. `make peers` installs it.")
            continue
        for synced in (False, True) if synced_too and kind != "artemis" else (False,):
            peer = stack.enter_context(Peer(folder / f"peer{len(peers)}", kind, synced=synced))
            peers[TITLES[kind] + (SYNCED if synced else "")] = Contender(kind, peer.port, peer.ws_port, {})
    return peers


def running_broker(text: str) -> tuple[str, Contender]:
    name, _, numbers = text.rpartition("=")
    ports = numbers.split(",", 1)
    if not (name and all(port.isdecimal() and 0 < int(port) < 2**16 for port in ports)):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=PORT or NAME=PORT,WS_PORT")
    if name.removesuffix(SYNCED) in TITLES.values():
        raise argparse.ArgumentTypeError(f"{name} is the name of a broker that this command starts")
    for port in ports:
        if not is_listening(int(port)):
            raise argparse.ArgumentTypeError(f"nothing listens on 127.0.0.1:{port}")
    return name, Contender("other", int(ports[0]), int(ports[1]) if ports[1:] else None, {})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_only(parser, WORKLOADS)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--fsync", default="always")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--synced", action="store_true", help="also run peers that sync before each RECEIPT")
    parser.add_argument(
        "--also",
        type=running_broker,
        action="append",
        default=[],
        metavar="NAME=PORT[,WS_PORT]",
        help="add a broker that is running on 127.0.0.1; may be repeated",
    )
    parser.add_argument("--shards", type=int, help="give Hoofbeat a Redis Cluster with so many shards")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the rates in this SVG file")
    args = parser.parse_args()
    descriptors.raise_limit()  # The peers and the load generator inherit it.
    rates = {}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        contenders = {TITLES["hoofbeat"]: start_hoofbeat(stack, folder, args.fsync, args.shards)}
        if not args.alone:
            contenders |= start_peers(stack, folder, synced_too=args.synced)
        contenders.update(args.also)
        for name in args.only:
            workload = WORKLOADS[name]
            figures, remarks = compare(contenders, workload, args.seconds, args.runs)
            rates[name] = {broker: each.per_second for broker, each in figures.items()}
            cells = [cell(*each) for each in figures.items()]
            cells += ratios(rates[name], workload.target if args.fsync == "always" else None)
            if workload.note and not args.alone:
                remarks.append(workload.note)
            print(f"{name:<10} " + " | ".join(cells + remarks), flush=True)
    if args.chart:
        args.chart.write_text(bar_chart(f"Messages a second, with Hoofbeat at fsync = {args.fsync}", rates))


if __name__ == "__main__":
    main()
