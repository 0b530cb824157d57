"""What a case costs the broker and its other clients."""

import contextlib
import os
import resource
import threading
import time
from time import monotonic as now

from tests.torture.rough.wire import (
    MIB,
    Outcome,
    Wire,
    opt,
    queue,
    send,
    subscribe,
)


class Meter:
    """Watches the broker from two threads: the bystander's round trips and the process tree's RSS."""

    def __init__(self):
        self.trips, self.since, self.pids = 0, now(), []

    def start(self):
        self.begin()
        for loop in self.bystander, self.sample:
            threading.Thread(target=loop, daemon=True).start()

    def begin(self):
        parents = {}
        for pid in filter(str.isdigit, os.listdir("/proc") if opt.pid else ()):
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat") as stat:
                parents[int(pid)] = int(stat.read().rsplit(")", 1)[1].split()[1])
        pids = {opt.pid} & parents.keys()
        while more := {pid for pid in parents if parents[pid] in pids} - pids:
            pids |= more
        self.pids, self.worst, self.trouble = pids, 0, None
        self.base = self.peak = self.rss()
        self.files = self.descriptors()

    def total(self, measure):
        total = 0
        for pid in self.pids:
            with contextlib.suppress(OSError):
                total += measure(f"/proc/{pid}")
        return total

    def rss(self):
        def pages(folder):
            with open(folder + "/statm") as statm:
                return int(statm.read().split()[1])

        return self.total(pages) * resource.getpagesize() / MIB

    def descriptors(self):
        return self.total(lambda folder: len(os.listdir(folder + "/fd")))

    def sample(self):
        while True:
            rss = self.rss()
            self.peak = max(self.peak, rss)
            time.sleep(0.02)

    def bystander(self):
        while True:
            wires = []
            try:
                wire = Wire(owner=wires).ask([subscribe(queue("bystander"), receipt="r")], 10)
                while True:
                    self.since = now()
                    wire.push([send(queue("bystander"))]).expect("MESSAGE", 30)
                    self.worst, self.trips = max(self.worst, now() - self.since), self.trips + 1
                    time.sleep(0.01)
            except Outcome as outcome:
                self.trouble = outcome.args[0]
                for wire in wires:
                    wire.reset()
                time.sleep(0.2)

    def aftermath(self, seconds, budget):
        """Let sockets close and runaway RSS level off, so that a case pays for its own clean-up."""
        end, last = now() + seconds, 0
        while now() < end and (
            self.descriptors() > self.files + 50 or self.peak > max(last + 8, self.base + budget)
        ):
            last = self.peak
            time.sleep(0.5)

    def settle(self, seconds):
        """Wait for five prompt round trips in a row."""
        end = now() + seconds
        while now() < end:
            goal, soon = self.trips + 5, now() + 0.5
            while self.trips < goal and now() < soon:
                time.sleep(0.01)
            if self.trips >= goal:
                return True
        self.worst = max(self.worst, now() - self.since)
        return False


meter = Meter()
