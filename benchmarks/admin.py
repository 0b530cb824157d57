"""How long a bystander waits while an operator lists, sorts, searches and purges on a large scale.

Run it from the repository's root: python -m benchmarks.admin
"""

import contextlib
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from pathlib import Path

import click

from tests.support.calls import Api
from tests.support.servers import Broker, free_port
from tests.support.wire import Client

_SENT_AT_ONCE = 1000
_SORTED, _SEARCHED = 10_000, 100_000  # Each should take under 2 s, and hold nobody up for over 100 ms.
_PATIENCE = 60  # seconds


def _stand_by(port: int, pipe: Connection) -> None:
    """Times one message after another, from SEND to MESSAGE, until it is told to stop."""
    client, trips = Client(port, _PATIENCE).connect(), []
    client.subscribe("/queue/bystander")
    pipe.send("ready")
    while not trips or not pipe.poll():
        began = time.perf_counter()
        client.post("SEND", {"destination": "/queue/bystander"}, b"ping")
        client.message()
        trips.append(1000 * (time.perf_counter() - began))
    client.disconnect()
    pipe.send(trips)


def _measure(port: int, title: str, work: Callable[[], object]) -> None:
    """The bystander is a process, so that parsing the operator's answers does not delay it."""
    ours, theirs = multiprocessing.Pipe()
    bystander = multiprocessing.Process(target=_stand_by, args=(port, theirs), daemon=True)
    bystander.start()
    theirs.close()
    ours.recv()
    began = time.perf_counter()
    work()
    took = time.perf_counter() - began
    ours.send("stop")
    trips = ours.recv()
    bystander.join()
    click.echo(f"{title:<30}{took:>9.2f}{len(trips):>9,}{statistics.median(trips):>11.1f}{max(trips):>10.1f}")


def _fill(port: int, destinations: Iterable[str], body: bytes) -> None:
    with contextlib.closing(Client(port, _PATIENCE).connect()) as client:
        for number, destination in enumerate(destinations, 1):
            write = client.post if number % _SENT_AT_ONCE else client.call
            write("SEND", {"destination": destination}, body)
        client.disconnect()


@click.command(help=__doc__)
@click.option("--queues", type=click.IntRange(1), default=100_000, show_default=True)
@click.option("--messages", type=click.IntRange(1), default=1_000_000, show_default=True)
@click.option("--size", type=click.IntRange(0), default=100, show_default=True, help="Bytes in a body.")
@click.option("--fsync", type=click.Choice(["always", "everysec", "no"]), default="always", show_default=True)
def main(queues: int, messages: int, size: int, fsync: str) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Broker(Path(folder), http_port=free_port(), fsync=fsync) as broker,
    ):
        api, port, body = Api(broker), broker.port, b"x" * size

        def list_queues() -> None:
            found, after = 0, ""
            while after is not None:
                page = api.do("GET", "queues", glob="many.*", after=after)
                found, after = found + len(page["items"]), page["next"]
            assert found == queues, found

        def sort() -> None:
            page = api.do("GET", "queues", sort="ready", limit=50)
            assert (page["items"][0]["name"], page["total"] > _SORTED) == ("haystack", True), page["total"]

        def search() -> None:
            assert api.bodies("haystack", contains="needle") == ["a needle"]

        def count() -> None:
            assert api.do("GET", "queues/haystack/count", contains=" hay") == {"count": _SEARCHED - 1}

        def purge() -> None:
            assert api.do("POST", "queues/deep/purge") == {"count": messages}

        click.echo(f"{'':<30}{'seconds':>9}{'trips':>9}{'median ms':>11}{'worst ms':>10}")
        _measure(port, "nothing", lambda: time.sleep(2))
        _measure(port, "the first HTTP request", lambda: api.do("GET", "session"))
        _fill(port, (f"/queue/sorted.{number}" for number in range(_SORTED)), body)
        _fill(port, ("/queue/haystack" for _ in range(_SEARCHED - 1)), body + b" hay")
        _fill(port, ["/queue/haystack"], b"a needle")
        _measure(port, f"sorting {_SORTED:,} queues", sort)
        _measure(port, f"searching {_SEARCHED:,} bodies", search)
        _measure(port, "the same, where all match", count)
        _fill(port, (f"/queue/many.{number}" for number in range(queues)), body)
        _fill(port, ("/queue/deep" for _ in range(messages)), body)
        _measure(port, f"listing {queues:,} queues", list_queues)
        _measure(port, f"purging {messages:,} messages", purge)


if __name__ == "__main__":
    main()
