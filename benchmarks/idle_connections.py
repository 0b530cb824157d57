"""The memory that a node takes to hold idle, subscribed connections. Linux only.

python -m benchmarks.idle_connections [--connections 10000] [--shared]
"""

import argparse
import contextlib
import resource
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import resident_mib
from broker.net import descriptors
from tests.support.servers import Broker
from tests.support.wire import Client, encode

TARGET_MIB = 250
AT_ONCE = 100
PATIENCE = 60  # seconds for a frame


def subscribers(stack, port, queues):
    clients = [stack.enter_context(contextlib.closing(Client(port, PATIENCE))) for _ in queues]
    for client, queue in zip(clients, queues, strict=True):
        subscription = {"id": "1", "destination": queue, "ack": "client-individual", "receipt": "subscribed"}
        client.write(encode("CONNECT", {"accept-version": "1.2"}) + encode("SUBSCRIBE", subscription))
    for client in clients:
        client.expect_connected()
        assert client.reply().command == "RECEIPT"
    return clients


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--connections", type=int, default=10_000)
    parser.add_argument("--shared", action="store_true", help="one queue for all, not one each")
    parser.add_argument("--idle", type=float, default=10, help="seconds to wait before measuring")
    options = parser.parse_args()
    descriptors.raise_limit()
    if 0 <= (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < options.connections + 100:
        sys.exit(f"the limit of {limit} open files is too low; see `ulimit -Hn`")
    queues = [f"/queue/idle.{0 if options.shared else number}" for number in range(options.connections)]

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        broker = stack.enter_context(Broker(Path(folder)))
        empty, clients = resident_mib(broker.process.pid), []
        for start in range(0, len(queues), AT_ONCE):
            clients += subscribers(stack, broker.port, queues[start : start + AT_ONCE])
        time.sleep(options.idle)
        held = resident_mib(broker.process.pid)
        clients[0].send(queues[-1], "still served")
        assert options.shared or clients[-1].message().text == "still served"
        assert not broker.events("connection closed")

    print(
        f"{len(clients):,} idle subscribed connections: {held:.0f} MiB RSS, Redis aside "
        f"({empty:.0f} MiB with none, {1024 * (held - empty) / len(clients):.1f} KiB each; "
        f"the target is under {TARGET_MIB} MiB for 10,000)"
    )
    sys.exit(held >= TARGET_MIB)


if __name__ == "__main__":
    main()
