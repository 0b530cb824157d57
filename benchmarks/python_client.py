"""The rates that one stomp.py connection reaches.

Bodies are persistent, receipted and individually acknowledged. A client that uses most of a core is itself
the limit.
"""

import argparse
import queue
import socket
import time
from collections.abc import Callable
from functools import partial

import stomp
from stomp.utils import Frame

from benchmarks.harness import servers

_PATIENCE = 30  # seconds for a frame
_WINDOW = 1000  # pipelined sends that may await their receipts
_SLOW_TRIPS = 100  # on Linux each takes 40 ms


class Client(stomp.ConnectionListener):
    """A connection to one queue, with what its receiving thread has heard."""

    def __init__(self, port: int, destination: str, body: bytes) -> None:
        self._destination, self._body = destination, body
        self._receipts: queue.SimpleQueue[Frame] = queue.SimpleQueue()
        self._messages: queue.SimpleQueue[Frame] = queue.SimpleQueue()
        self._connection = stomp.Connection12([("127.0.0.1", port)])
        self._connection.set_listener("benchmark", self)
        self._connection.connect(wait=True)

    def on_receipt(self, frame: Frame) -> None:
        self._receipts.put(frame)

    def on_message(self, frame: Frame) -> None:
        self._connection.ack(frame.headers["ack"])
        self._messages.put(frame)

    def send(self, count: int, window: int) -> None:
        for number in range(count):
            if number >= window:
                self._receipts.get(timeout=_PATIENCE)
            self._connection.send(self._destination, self._body, persistent="true", receipt=str(number))
        for _ in range(min(count, window)):
            self._receipts.get(timeout=_PATIENCE)

    def receive(self, count: int, prefetch: int) -> None:
        self._subscribe(prefetch)
        for _ in range(count):
            self._messages.get(timeout=_PATIENCE)

    def bounce(self, count: int, no_delay: bool) -> None:
        """stomp.py leaves Nagle's algorithm on, so a SEND after an ACK waits for TCP to confirm the ACK."""
        self._connection.transport.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, no_delay)
        self._subscribe(prefetch=1)
        for _ in range(count):
            self.send(1, window=1)
            self._messages.get(timeout=_PATIENCE)

    def close(self) -> None:
        """Returns once the broker has dealt with every ACK."""
        self._connection.disconnect(receipt="bye")
        self._receipts.get(timeout=_PATIENCE)

    def _subscribe(self, prefetch: int) -> None:
        headers = {"activemq.prefetchSize": prefetch}
        self._connection.subscribe(self._destination, "1", ack="client-individual", headers=headers)


def measure(title: str, client: Client, count: int, work: Callable[[Client, int], None]) -> None:
    began, cpu = time.perf_counter(), time.process_time()
    work(client, count)
    client.close()
    seconds = time.perf_counter() - began
    print(f"{title:<32}{count / seconds:>10,.0f}{(time.process_time() - cpu) / seconds:>12.0%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=50_000, help="in each bulk run")
    parser.add_argument("--singly", type=int, default=2000, help="messages in each one-at-a-time run")
    parser.add_argument("--body", type=int, default=256, help="bytes in a message")
    parser.add_argument("--fsync", choices=["always", "everysec", "no"], default="always")
    options = parser.parse_args()
    runs = [  # each receiving run drains what the one before it sent
        ("sending, receipts pipelined", options.messages, partial(Client.send, window=_WINDOW)),
        ("receiving, prefetch 1000", options.messages, partial(Client.receive, prefetch=1000)),
        ("sending, each receipt awaited", options.singly, partial(Client.send, window=1)),
        ("receiving, prefetch 1", options.singly, partial(Client.receive, prefetch=1)),
        ("round trips, one in flight", _SLOW_TRIPS, partial(Client.bounce, no_delay=False)),
        ("the same with TCP_NODELAY", options.singly, partial(Client.bounce, no_delay=True)),
    ]
    print(f"{'':<32}{'a second':>10}{'client CPU':>12}")
    with servers(options.fsync) as (_, node):
        for title, count, work in runs:
            measure(title, Client(node.port, "/queue/python", b"x" * options.body), count, work)


if __name__ == "__main__":
    main()
