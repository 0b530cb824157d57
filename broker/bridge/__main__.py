"""The process that runs one bridge for a node. process/bridges.py starts it, and says how the two talk."""

import json
import os
import select
import signal
import socket
import sys
import threading
import time

from broker.bridge.carrier import Carrier, Home, Plan
from broker.model.flow import Flow

_REPORT_EVERY, _FAREWELL = 0.25, 1.5  # seconds


def main() -> None:
    if not (line := sys.stdin.buffer.readline()):
        return
    plan, stop = Plan(**json.loads(line)), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    home = Home(socket.socket(fileno=plan.door), plan.virtual_host)
    carriers = [Carrier(plan, Flow(*flow), home, stop) for flow in plan.flows]
    threads = [threading.Thread(target=carrier.run, daemon=True) for carrier in carriers]
    for thread in threads:
        thread.start()
    try:
        _report(carriers, threads, plan.patience, stop)
    except BrokenPipeError:
        pass
    finally:
        # Batches under way get a moment to finish, which spares a target that cannot skip repeats.
        stop.set()
        deadline = time.monotonic() + _FAREWELL
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


def _report(
    carriers: list[Carrier], threads: list[threading.Thread], patience: float, stop: threading.Event
) -> None:
    """Tells the node how the flows are doing, until it has gone or is silent, or a thread has crashed."""
    heard = time.monotonic()
    while not stop.is_set() and all(each.is_alive() for each in threads):
        with open(sys.stdout.fileno(), "wb", closefd=False) as output:
            output.write(json.dumps([carrier.progress() for carrier in carriers]).encode() + b"\n")
        if select.select([sys.stdin], [], [], _REPORT_EVERY)[0]:
            if not os.read(sys.stdin.fileno(), 4096):
                return
            heard = time.monotonic()
        elif time.monotonic() > heard + patience:
            return


main()
