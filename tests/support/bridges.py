"""Configures bridges, and keeps messages flowing across them while servers are killed."""

import contextlib
import json
import os
import signal
import threading
from pathlib import Path

from tests.support.calls import Api
from tests.support.servers import eventually, free_port
from tests.support.wire import Client

PATIENCE = 90  # seconds
PERSISTENT = {"persistent": "true"}


def table(other, name="link", **keys):
    keys = {"name": name, "url": f"stomp://guest:guest@127.0.0.1:{other.port}", **keys}
    return "[[bridges]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def bridged(rig, other, settings=None, more="", **keys):
    """Starts a broker with one bridge to `other`."""
    return rig.broker(config=table(other, **keys) + more, http_port=free_port(), **(settings or {}))


def flows(broker, *login):
    return {(each["direction"], each["destination"]): each for each in Api(broker, *login).items("bridges")}


def wait_until_running(broker):
    eventually(lambda: {each["state"] for each in flows(broker).values()} == {"running"}, PATIENCE)


def processes_of(node):
    """The ids of the bridges' processes that a node has started."""
    found = []
    for child in node.children():
        with contextlib.suppress(OSError):
            if b"broker.bridge" in Path(f"/proc/{child}/cmdline").read_bytes():
                found.append(child)
    return found


def kill_bridge(node):
    (process,) = eventually(lambda: processes_of(node), PATIENCE)
    os.kill(process, signal.SIGKILL)


class Traffic:
    """Sends numbered messages to a broker, each only once. `confirmed` are those that had a RECEIPT."""

    def __init__(self, broker, destination, label=""):
        self.confirmed, self.sent = [], []
        self._broker, self._destination, self._label = broker, destination, label
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def _run(self):
        while not self._stop.wait(0.05):
            with (
                contextlib.suppress(OSError, AssertionError),
                contextlib.closing(Client(self._broker.port, 10)) as client,
            ):
                client.connect("1.2", {"login": "guest", "passcode": "guest", "host": "/"})
                while not self._stop.wait(0.005):
                    self.sent.append(f"{self._label}{len(self.sent)}")
                    client.send(self._destination, self.sent[-1], PERSISTENT)
                    self.confirmed.append(self.sent[-1])

    def wait_for_more(self, count=30):
        wanted = len(self.confirmed) + count
        eventually(lambda: len(self.confirmed) >= wanted, PATIENCE)

    def check(self, arrived, most_repeats=0):
        """All that was confirmed has arrived, in order, and nothing that was not sent."""
        firsts = list(dict.fromkeys(arrived))
        known = set(firsts)
        lost = [each for each in self.confirmed if each not in known]
        assert not lost, f"of {len(self.sent)}, these are lost: {lost}"
        in_order = [each for each in self.sent if each in known]
        assert firsts == in_order, [pair for pair in zip(firsts, in_order) if pair[0] != pair[1]]
        assert len(arrived) - len(firsts) <= most_repeats, f"{len(arrived) - len(firsts)} came again"
