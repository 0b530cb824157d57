"""Counts the Python calls that a node makes for one message, from SEND to ACK, with nothing else going on.

Each message is awaited and followed by a pause, so its SEND and its ACK each have a batch to themselves.
"""

import json
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from types import FrameType
from typing import Any

from tests.support.servers import Broker, eventually
from tests.support.wire import Client

MESSAGES = 200
_ROOT = str(Path(__file__).parents[1])


def serve_and_count() -> None:
    """Be a node that counts from one SIGUSR1 to the next, and then logs the counts."""
    from broker.cli import main

    calls, crossings = Counter[str](), Counter[str]()

    def layer(frame: FrameType | None) -> str:
        return frame.f_globals.get("__name__", "").removeprefix("broker.").partition(".")[0] if frame else ""

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            calls[frame.f_code.co_qualname] += 1
            callers = {layer(frame), layer(frame.f_back)}
            if "store" in callers and callers & {"delivery", "stomp"}:
                crossings[f"{layer(frame.f_back)} to {frame.f_code.co_qualname}"] += 1

    def switch(*_: object) -> None:
        was_counting = sys.getprofile()
        sys.setprofile(None if was_counting else note)
        if was_counting:
            print(json.dumps({"event": "counted", "calls": calls, "crossings": crossings}), flush=True)

    signal.signal(signal.SIGUSR1, switch)
    main()


class CountingBroker(Broker):
    command = (
        sys.executable,
        "-c",
        f"import sys; sys.path[0] = {_ROOT!r}; from benchmarks.calls import *; serve_and_count()",
    )


def count(folder: Path) -> tuple[dict[str, float], dict[str, float]]:
    """Calls by function, and calls into or out of the store, for each message."""
    with CountingBroker(folder) as broker:
        producer, consumer = Client(broker.port).connect(), Client(broker.port).connect()
        consumer.subscribe("/queue/jobs", "client-individual", {"prefetch-count": 1})
        for number in range(-10, MESSAGES):
            if number == 0:
                broker.process.send_signal(signal.SIGUSR1)
            producer.send("/queue/jobs", "job", {"persistent": "true", "correlation-id": number})
            consumer.post("ACK", consumer.naming(consumer.message()))
            time.sleep(0.006)
        broker.process.send_signal(signal.SIGUSR1)
        (found,) = eventually(lambda: broker.events("counted"))
    calls, crossings = (
        {name: n / MESSAGES for name, n in found[kind].items()} for kind in ("calls", "crossings")
    )
    return calls, crossings


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for title, counts in zip(
            ("Python calls", "calls into or out of the store"), count(Path(folder)), strict=True
        ):
            print(f"{sum(counts.values()):.1f} {title}")
            for name, each in sorted(counts.items(), key=lambda item: -item[1]):
                if each >= 0.2:
                    print(f"  {each:5.1f} {name}")
