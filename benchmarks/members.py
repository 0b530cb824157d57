"""Three members beside three RabbitMQ nodes with quorum queues, all on this machine.

Both sync to disk, and give a RECEIPT once most nodes have the message. The load goes to the node that
leads: the primary's member, and the RabbitMQ node on which the queues are made. Only Hoofbeat encrypts its
links. A single Hoofbeat runs too, to show what the members cost.
"""

import argparse
import contextlib
import secrets
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.compare import Contender, Peer, cell, compare, start_hoofbeat
from benchmarks.workloads import WORKLOADS
from broker.net import descriptors
from tests.support.members import Members


def start_members(stack: contextlib.ExitStack, folder: Path) -> Contender:
    members = stack.enter_context(Members(folder, fsync="always")).start()
    return Contender("hoofbeat", members.nodes[members.settle()].port, None, {})


def start_rabbits(stack: contextlib.ExitStack, folder: Path) -> list[Peer]:
    nodes = [Peer(folder / f"rabbit{number}", "rabbitmq", synced=True) for number in range(3)]
    shared = {"CLUSTER": " ".join(str(node.port) for node in nodes), "COOKIE": secrets.token_hex()}
    for node in nodes:
        node.variables = shared
        stack.push(node)
    with ThreadPoolExecutor(len(nodes)) as pool:
        list(pool.map(Peer.start, nodes))
    return nodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    descriptors.raise_limit()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        rabbits = start_rabbits(stack, folder)
        contenders = {
            "members": start_members(stack, folder),
            "RabbitMQ": Contender("rabbitmq", rabbits[0].port, None, {}),
            "single": start_hoofbeat(stack, folder, "always", None),
        }
        for name in "workers", "pipelined":
            figures, remarks = compare(contenders, WORKLOADS[name], options.seconds, options.runs)
            print(
                f"{name:<10} " + " | ".join([cell(*each) for each in figures.items()] + remarks), flush=True
            )
        if not all(any(node.folder.glob("data/data/*/quorum/*/2F_*")) for node in rabbits):
            raise SystemExit(
                "RabbitMQ did not replicate its queues to every node, so its figures do not count"
            )


if __name__ == "__main__":
    main()
