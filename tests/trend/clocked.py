"""Runs a node whose sampler goes by a clock that the test moves, and that stands still otherwise."""

import os
import sys
import time
from pathlib import Path

from tests.support.calls import Api, at
from tests.support.servers import Broker, eventually, free_port

STEP = 10  # seconds between samples


class Clock:
    """The time of day and a monotonic time, both in seconds, which nodes read from a file."""

    def __init__(self, folder):
        self.file = folder / "clock"
        # It stays behind Redis's own clock, by which queues are dated, and begins with a day.
        self.now, self._monotonic = (int(time.time()) // 86400 - 365) * 86400, 0
        self.advance(0)

    def advance(self, seconds, step=0):
        """Lets time pass, while the time of day also jumps by `step`."""
        self.now += seconds + step
        self._monotonic += seconds
        self.file.with_suffix(".new").write_text(f"{self.now} {self._monotonic}")
        self.file.with_suffix(".new").replace(self.file)


class ClockedBroker(Broker):
    command = (sys.executable, "-m", __name__)

    def __init__(self, folder, clock, **settings):
        environment = {"CLOCK_FILE": str(clock.file), "PYTHONPATH": str(Path(__file__).parents[2])}
        super().__init__(folder, environment=environment, http_port=free_port(), **settings)


class Watcher:
    """Moves the clock, and reads the trend through one node's API."""

    def __init__(self, clock, node, login=None):
        self.clock, self.node, self.api = clock, node, Api(node, login)

    def trend(self, address=None, since="15m", **query):
        return self.api.do("GET", at(address, "/trend") if address else "trend", since=since, **query)

    def series(self, address, field, count, since="15m"):
        """Returns one figure of the last few points."""
        return [point[field] for point in self.trend(address, since)["points"][-count:]]

    def await_sample(self):
        eventually(lambda: self.trend(since="0s")["points"], 30)

    def tick(self, seconds=STEP, step=0):
        """Moves the clock to an interval that has had no sample, and waits for one."""
        self.clock.advance(seconds, step)
        self.await_sample()

    def attention(self, address):
        found = (each for each in self.api.items("attention", limit=1000) if each["address"] == address)
        return next(found, {"attention": [], "since": {}})


def _serve():
    from broker.admin.operations import sampler
    from broker.cli import main
    from broker.store.queries.trend_log import TrendLog

    def read():
        return [*map(int, Path(os.environ["CLOCK_FILE"]).read_text().split())]

    async def now(_):
        return 1000 * read()[0]

    TrendLog.now, sampler.monotonic, sampler._LOOK_EVERY = now, lambda: read()[1], 0.02
    main()


if __name__ == "__main__":
    _serve()
