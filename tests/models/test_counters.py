"""Random sends, timers and operators' actions on capped queues, with every counter held against the lists."""

import itertools
import time
import uuid
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from broker.model import envelope
from tests.support.calls import Api
from tests.support.rig import PATIENCE, Rig
from tests.support.servers import free_port
from tests.support.stored import Stored, key
from tests.support.wire import Client

MAX_LENGTH, MAX_BYTES, LONG_MS = 5, 1000, 600_000
OVERFLOWS = ["reject", "drop-oldest", "dead-letter"]
CONFIG = "".join(
    f"""
    [[queues]]
    match = "{overflow}.*"
    overflow = "{overflow}"
    max_length = {MAX_LENGTH}
    max_bytes = {MAX_BYTES}
    dead_letter_queue = "DLQ.<name>"
    redelivery_delay = "10m"
    """
    for overflow in OVERFLOWS
)
COUNTERS = (
    "enqueued",
    "dispatched",
    "acked",
    "returned",
    "retried",
    "dead_lettered",
    "expired_to_dead_letters",
    "expired",
    "dropped",
    "replaced",
    "cancelled",
    "moved",
)
SIZES = st.sampled_from([0, 0, 1, 300, 950])
PLACES = st.integers(0, 9)


@dataclass(frozen=True)
class Message:
    number: int
    size: int


def read(item):
    stored = envelope.unpack(item)
    return Message(int(stored.headers()["number"]), stored.body_size)


class CappedQueueModel(RuleBasedStateMachine):
    def __init__(self, broker, redis):
        super().__init__()
        self.broker, self.redis, self.api = broker, redis.client, Api(broker)
        self.stored = Stored(redis.client, read)
        self.numbers = itertools.count()
        self.ready, self.delayed, self.dead, self.moved = [], [], [], []
        self.totals = Counter()
        self.producer = self.connect()

    @initialize(overflow=st.sampled_from(OVERFLOWS))
    def create(self, overflow):
        self.overflow, self.name = overflow, f"{overflow}.{uuid.uuid4().hex}"
        self.api.do("PUT", f"queues/{self.name}")

    def connect(self):
        return Client(self.broker.port, PATIENCE).connect()

    def teardown(self):
        self.producer.close()

    # What the broker should do

    def is_over(self, messages):
        return len(messages) > MAX_LENGTH or sum(each.size for each in messages) > MAX_BYTES

    def refuses(self, message):
        return self.overflow == "reject" and self.is_over([*self.ready, *self.delayed, message])

    def enqueue(self, message):
        self.ready.append(message)
        self.totals["enqueued"] += 1
        while self.overflow != "reject" and self.is_over(self.ready):
            oldest = self.ready.pop(0)
            self.dead += [oldest] * (self.overflow == "dead-letter")
            self.totals["dead_lettered" if self.overflow == "dead-letter" else "dropped"] += 1

    # What clients do

    def publish(self, size, headers):
        """Returns the message, or None if the queue was full."""
        message = Message(next(self.numbers), size)
        headers = {"destination": self.name, "number": message.number, **headers}
        answer = self.producer.request("SEND", headers, "x" * size)
        assert answer.command == ("ERROR" if self.refuses(message) else "RECEIPT"), answer
        if answer.command == "RECEIPT":
            return message
        self.producer.close()
        self.producer = self.connect()
        return None

    @rule(size=SIZES, delay=st.sampled_from([0, 0, 5, LONG_MS]))
    def send(self, size, delay):
        if message := self.publish(size, {"AMQ_SCHEDULED_DELAY": delay}):
            (self.delayed.append if delay == LONG_MS else self.enqueue)(message)

    @rule(size=SIZES, persistent=st.booleans())
    def send_one_that_expires(self, size, persistent):
        if message := self.publish(size, {"expiration": 5, "persistent": persistent}):
            self.enqueue(message)
            self.ready.remove(message)
            self.dead += [message] * persistent
            self.totals["expired"] += 1
            self.totals["expired_to_dead_letters"] += persistent

    @precondition(lambda self: self.ready)
    @rule(
        answer=st.sampled_from(["ack", "nack", "reject", "leave"]),
        selector=st.sampled_from(["", "number >= 0"]),
    )
    def consume(self, answer, selector):
        worker, message = self.connect(), self.ready.pop(0)
        terms = {"id": "s", "prefetch-count": 1, "selector": selector}
        worker.subscribe(self.name, "client-individual", terms)
        frame = worker.message()
        assert int(frame["number"]) == message.number
        worker.unsubscribe("s", {"drain": "true"})
        if answer == "ack":
            worker.ack(frame)
        elif answer != "leave":
            worker.nack(frame, {"requeue": answer == "nack"})
        worker.disconnect()
        counter, goes_to = {
            "ack": ("acked", []),
            "nack": ("retried", self.delayed),
            "reject": ("dead_lettered", self.dead),
            "leave": ("returned", self.ready),
        }[answer]
        goes_to.insert(0, message)
        self.totals.update(["dispatched", counter])

    # What operators do

    def operate(self, queue, operation, message, **more):
        choice = {"selector": f"number = {message.number}", **more}
        return self.api.ask("POST", f"queues/{queue}/{operation}", choice)

    @precondition(lambda self: self.ready or self.delayed)
    @rule(place=PLACES)
    def remove(self, place):
        waiting = self.delayed + self.ready
        message = waiting[place % len(waiting)]
        assert self.operate(self.name, "remove", message).json == {"count": 1}
        (self.ready if message in self.ready else self.delayed).remove(message)
        self.totals["dropped"] += 1

    @precondition(lambda self: self.ready)
    @rule(place=PLACES)
    def move(self, place):
        message = self.ready.pop(place % len(self.ready))
        assert self.operate(self.name, "move", message, to=f"moved.{self.name}").json == {"count": 1}
        self.moved.append(message)
        self.totals["moved"] += 1

    @precondition(lambda self: self.dead)
    @rule(place=PLACES)
    def retry(self, place):
        message = self.dead[place % len(self.dead)]
        assert self.operate(f"DLQ.{self.name}", "retry", message).status == (
            409 if self.refuses(message) else 200
        )
        if not self.refuses(message):
            self.dead.remove(message)
            self.enqueue(message)

    @rule()
    def purge(self):
        count = len(self.ready + self.delayed)
        assert self.api.do("POST", f"queues/{self.name}/purge") == {"count": count}
        self.ready, self.delayed = [], []
        self.totals["dropped"] += count

    # What must then be true

    @invariant()
    def the_lists_and_counters_agree_with_the_model(self):
        weighed = self.ready + self.delayed * (self.overflow == "reject")
        expected = {
            "ready": self.ready,
            "delayed": set(self.delayed),
            "dead": set(self.dead),
            "moved": self.moved,
            "depths": (len(self.ready), 0, len(self.delayed)),
            "totals": {name: self.totals[name] for name in COUNTERS},
            "weighed": [len(weighed), sum(each.size for each in weighed)],
        }
        deadline = time.monotonic() + PATIENCE
        while (found := self.observe()) != expected and time.monotonic() < deadline:
            time.sleep(0.005)
        assert found == expected

    def observe(self):
        view = self.api.do("GET", f"queues/{self.name}")
        return {
            "ready": self.stored.ready(self.name),
            "delayed": {read(member[16:]) for member in self.redis.zrange(key("delayed", self.name), 0, -1)},
            "dead": set(self.stored.ready(f"DLQ.{self.name}")),
            "moved": self.stored.ready(f"moved.{self.name}"),
            "depths": (view["ready"], view["pending"], view["delayed"]),
            "totals": view["totals"],
            "weighed": [
                int(each or 0) for each in self.redis.hmget(key("meta", self.name), "bytes_cover", "bytes")
            ],
        }


@pytest.mark.slow
def test_a_capped_queue_behaves_like_its_model(tmp_path, pytestconfig):
    with Rig(tmp_path) as rig:
        redis = (rig.cluster if pytestconfig.getoption("cluster") else rig.redis)(appendonly="no")
        broker = rig.broker(redis=redis.url, config=CONFIG, http_port=free_port())
        run_state_machine_as_test(
            lambda: CappedQueueModel(broker, redis),
            settings=settings(
                max_examples=25,
                stateful_step_count=25,
                derandomize=True,
                database=None,
                deadline=None,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            ),
        )
