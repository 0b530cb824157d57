"""One seeded run of many consumers that work at once, with groups and selectors.

Who gets what then depends on timing, so no model says. It checks what must hold in any case.
"""

import contextlib
import random
import select
import time
from dataclasses import dataclass, field, replace

from tests.combinations.model import Message
from tests.combinations.setups import LARGE, MAX_PENDING, Setup
from tests.support.calls import Api, at
from tests.support.rig import PATIENCE
from tests.support.servers import eventually
from tests.support.wire import Client, Silence, encode


@dataclass(eq=False)
class Worker:
    client: Client
    colour: str
    held: dict = field(default_factory=dict)  # frames, by their messages
    newest: dict = field(
        default_factory=dict
    )  # the last ungrouped number that it was first to get, by priority


class Crowd:
    def __init__(self, site, seed):
        rng = self.rng = random.Random(seed)
        self.site = site
        self.setup = replace(Setup.draw(rng), cap="", overflow="", is_paced=False)
        self.nodes = site.nodes[: rng.choice([1, 1, 2])]  # The workers are at these.
        self.colours = [""] if self.setup.is_durable or rng.random() < 0.5 else ["", "red", "blue"]
        self.group_count, self.ungrouped = rng.choice([2, 7, 60]), rng.choice([0, 0, 0.3])
        self.nacks = rng.choice([0, 0, 0.05])
        # A closing message makes a new group of what is sent later only if all is handed out in order.
        self.closes = self.colours == [""] and not (self.setup.is_ranked or self.nacks) and rng.random() < 0.5
        self.story = f"seed {seed}: {vars(self) | {'rng': None}}"
        self.workers, self.sent, self.unfinished = [], [], set()
        self._closed = dict.fromkeys(range(self.group_count), 0)  # how often each group has been closed
        self._newest = {}  # the last number that was first delivered, by group, colour and priority
        self._producer = Client(rng.choice(site.nodes).port, PATIENCE).connect()

    def run(self, steps):
        try:
            for _ in range(4):
                self.join()
            self.setup.bind(self.site)
            choices = {self.send: 3, self.answer: 30, self.pause: 3, self.join: 0.3}
            choices[self.leave] = 0 if self.closes else 0.3
            for _ in range(steps):
                self.rng.choices([*choices], [*choices.values()])[0]()
            self._end()
        except AssertionError as failure:
            failure.add_note(self.story)
            raise
        finally:
            for client in self._producer, *(worker.client for worker in self.workers):
                client.close()

    def join(self, colour=None):
        rng, client = self.rng, Client(self.rng.choice(self.nodes).port, PATIENCE).connect()
        self.workers.append(worker := Worker(client, rng.choice(self.colours) if colour is None else colour))
        terms = {"id": "s", "ack": "client-individual", "prefetch-count": rng.choice([1, 1, 1, 3, 20])}
        selector = {"selector": f"colour = '{worker.colour}'"} if worker.colour else {}
        client.call("SUBSCRIBE", {**terms, **selector, **self.setup.subscription, **self.setup.declaration})

    def leave(self):
        if len(self.workers) > 1:
            self.workers.pop(self.rng.randrange(len(self.workers))).client.disconnect()

    def pause(self):
        time.sleep(0.003)

    def send(self):
        rng, frames = self.rng, []
        for _ in range(rng.choice([1, 3, 30])):
            message = Message(len(self.sent), colour=rng.choice(["red", "blue"]))
            message.priority = rng.choice([4, 4, 8]) if self.setup.is_ranked else 4
            headers = {
                "destination": self.setup.destination,
                "colour": message.colour,
                "priority": message.priority,
            }
            if rng.random() >= self.ungrouped:
                headers["JMSXGroupID"] = name = rng.randrange(self.group_count)
                message.group = f"{name}.{self._closed[name]}"
                if self.closes and rng.random() < 0.1:
                    headers["JMSXGroupSeq"] = -1
                    self._closed[name] += 1
            self.sent.append(message)
            self.unfinished.add(message)
            frames.append(
                encode("SEND", headers, str(message.number).zfill(rng.choice([100, 100, LARGE + 1])))
            )
        self._producer.write(b"".join(frames))

    def answer(self, workers=None):
        for worker in self.workers:
            self._read(worker)
        if not (busy := [worker for worker in workers or self.workers if worker.held]):
            return False
        worker = self.rng.choice(busy)
        frame = worker.held.pop(message := next(iter(worker.held)))
        if self.rng.random() < self.nacks and not message.nacks:
            message.nacks = 1
            worker.client.post("NACK", {**worker.client.naming(frame), "x-delay": 5})
        else:
            self.unfinished.remove(message)
            worker.client.post("ACK", worker.client.naming(frame))
        return True

    def _read(self, worker):
        client = worker.client
        with contextlib.suppress(Silence):
            while client._inbox or client._buffer or select.select([client.socket], [], [], 0)[0]:
                self._check(worker, client.message(0.05))

    def _check(self, worker, frame):
        message = self.sent[int(frame.text)]
        assert message in self.unfinished, f"{message} came after its ACK"
        assert worker.colour in ("", message.colour)
        for other in self.workers:
            assert message not in other.held, f"{message} came twice"
            fellows = [each for each in other.held if message.group and each.group == message.group]
            assert not fellows or (other is worker and not self.setup.is_strict), (message, fellows)
        if "redelivered" not in frame:
            newest = self._newest if message.group else worker.newest
            line = (message.group, message.colour, message.priority) if message.group else message.priority
            assert newest.get(line, -1) < message.number, f"{message} came after {newest[line]}"
            newest[line] = message.number
        worker.held[message] = frame

    def _work_until(self, is_done, workers):
        deadline = time.monotonic() + PATIENCE
        while not is_done():
            if self.answer(workers):
                deadline = time.monotonic() + PATIENCE
            else:
                assert time.monotonic() < deadline, sorted(self.unfinished, key=lambda each: each.number)[:20]
                select.select([worker.client.socket for worker in self.workers], [], [], 0.01)

    def _end(self):
        """A worker that is stuck must hold up nothing but its own groups, and then everything is done."""
        self.join(colour="")
        self._producer.abort(self._producer.begin())
        stuck, *others = self.workers
        fresh = Message(len(self.sent), group="fresh")
        self.sent.append(fresh)
        self.unfinished.add(fresh)
        headers = {"JMSXGroupID": "fresh", "colour": "red", "priority": 4}
        self._producer.send(self.setup.destination, str(fresh.number), headers)

        def has_gone_as_far_as_it_can():
            takes_every_vacancy = self.setup.is_limited and len(stuck.held) >= MAX_PENDING
            return fresh not in self.unfinished or fresh in stuck.held or takes_every_vacancy

        self._work_until(has_gone_as_far_as_it_can, others)
        self._work_until(lambda: not self.unfinished, self.workers)

        api, count = Api(self.site.nodes[0], "guest", "guest"), len(self.sent)
        eventually(lambda: api.do("GET", at(self.setup.address))["totals"]["acked"] == count)
        view = api.do("GET", at(self.setup.address))
        assert (view["ready"], view["pending"], view["delayed"], view["totals"]["enqueued"]) == (
            0,
            0,
            0,
            count,
        )
