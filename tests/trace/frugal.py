"""Runs a node with a small ration of events, so that a test can flood it however slow the machine is."""

import sys
from pathlib import Path

from tests.support.servers import Broker


class FrugalBroker(Broker):
    command = (sys.executable, "-m", __name__)

    def __init__(self, folder, **settings):
        super().__init__(folder, environment={"PYTHONPATH": str(Path(__file__).parents[2])}, **settings)


if __name__ == "__main__":
    from broker.cli import main
    from broker.store import tracing

    tracing._NODE_RATE, tracing._MOST_PAUSED_SINGLY = 100, 100
    main()
