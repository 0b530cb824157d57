"""Backlogs that only the trend can show, on a real node and then on simulated queues."""

import random
from datetime import datetime

import pytest

from broker.admin.operations import backlogs
from broker.admin.operations.backlogs import Backlog, Change
from tests.support.calls import at
from tests.trend.conftest import ROOT


class Worker:
    """A consumer that acknowledges only when the test says so."""

    def __init__(self, client, queue, prefetch):
        self.client = client
        client.subscribe(queue, "client", {"activemq.prefetchSize": prefetch})

    def work(self, count, at_once=100):
        for done in range(0, count, at_once):
            last = self.client.messages(min(at_once, count - done))[-1]
            self.client.request("ACK", {"id": last["ack"]})


@pytest.fixture
def worker(rig, shared, queue):
    return lambda prefetch: Worker(rig.connect(shared.node, headers=ROOT), queue, prefetch)


def looks_at_bursts(watcher, client, queue, worker, each_sample):
    """Sends 2,000 messages every 30 seconds, and returns what attention says after each of 17 samples."""
    looks, backlog = [], 0
    for number in range(17):
        if number % 3 == 0:
            client.send_all(queue, ["hay"] * 2000)
            backlog += 2000
        worker.work(done := min(backlog, each_sample))
        backlog -= done
        watcher.tick()
        looks.append(watcher.attention(queue))
    return looks


def test_a_backlog_that_climbs_in_steps_is_growing_between_them_too(watcher, client, queue, worker):
    began, slow = 1000 * (watcher.clock.now + 10), worker(100)

    looks = looks_at_bursts(watcher, client, queue, slow, 400)

    assert [look["attention"] for look in looks] == [[]] * 6 + [["growing"]] * 11
    assert {look["since"]["growing"] for look in looks[6:]} == {began}
    assert watcher.api.do("GET", at(queue))["since"] == {"growing": began}
    login = {"HOOFBEAT_LOGIN": "root", "HOOFBEAT_PASSCODE": "secret"}
    assert f"{datetime.fromtimestamp(began / 1000)}" in watcher.api.output("attention", **login)
    slow.work(12_000 - 17 * 400)
    assert watcher.attention(queue)["attention"] == []


def test_a_queue_that_drains_between_bursts_needs_no_attention(watcher, client, queue, worker):
    looks = looks_at_bursts(watcher, client, queue, worker(100), 700)

    assert [look["attention"] for look in looks] == [[]] * 17


def test_a_backlog_in_a_consumers_prefetch_is_found(watcher, client, queue, worker):
    slow, began, looks = worker(1000), 1000 * (watcher.clock.now + 10), []
    client.send_all(queue, ["hay"] * 800)
    for _ in range(8):
        slow.work(10)
        watcher.tick()
        looks.append(watcher.attention(queue))

    assert [look["attention"] for look in looks] == [[]] * 6 + [["prefetched"]] * 2
    assert (looks[-1]["ready"], looks[-1]["pending"], looks[-1]["since"]) == (0, 720, {"prefetched": began})


def simulate(arrivals, capacity, seconds, *, backlog=0, prefetch=10, consumers=1, every=lambda: 10):
    """Plays a queue a second at a time, and returns the troubles at each sample, by its time.

    `arrivals` gives the messages that are sent in a second, and `capacity` is how many can be worked off.
    """
    found, remembered, last, due = {}, None, 0, every()
    before, enqueued, acked = backlog, 0, 0
    for second in range(1, seconds + 1):
        done = min(backlog + (sent := arrivals(second)), capacity)
        backlog, enqueued, acked = backlog + sent - done, enqueued + sent, acked + done
        if second == due:
            pending = min(backlog, prefetch * consumers)
            change = Change(
                second, second - last, before, backlog - pending, pending, consumers, enqueued, acked
            )
            remembered = (remembered or Backlog()).after(change)
            found[second] = remembered.troubles if remembered else {}
            last, due, before, enqueued, acked = second, second + every(), backlog, 0, 0
    return found


def bursts(size, period, until=10**9):
    return lambda second: size if second % period == 1 and second < until else 0


def test_no_queue_that_keeps_up_with_its_bursts_is_growing_whenever_the_samples_fall():
    chance = random.Random(1)
    for _ in range(300):
        period, capacity = chance.choice([9, 11, 21, 30, 31, 59, 300]), chance.randint(5, 3000)
        size, standing = int(chance.uniform(0.3, 1) * capacity * period), chance.choice([0, 0, 5000])
        every = chance.choice([lambda: 10, lambda: chance.randint(8, 12), lambda: 60])
        found = simulate(bursts(size, period), capacity, 1500, backlog=standing, every=every)
        assert not any(found.values()), (size, period, capacity, standing)


@pytest.mark.parametrize(
    ("arrivals", "capacity", "more", "found_by"),
    [
        (bursts(2000, 30), 20, {}, 70),
        (bursts(2000, 30), 55, {}, 180),
        (bursts(2000, 30), 20, {"prefetch": 32_767}, 70),
        (bursts(2000, 30), 20, {"every": lambda: 60}, 180),
        (bursts(2000, 300), 3, {}, 610),
        (lambda _: 110, 100, {}, 250),
        (lambda _: 2, 1, {}, 210),
        (lambda _: 30, 20, {"backlog": 1_000_000}, 100),
    ],
)
def test_a_backlog_that_grows_is_found_and_stays_so(arrivals, capacity, more, found_by):
    found = simulate(arrivals, capacity, 3000, **more)

    since = {troubles.get("growing") for second, troubles in found.items() if second >= found_by}
    assert len(since) == 1
    assert 0 < since.pop() <= 100


def test_a_backlog_that_has_stopped_growing_is_no_longer_said_to_grow():
    found = simulate(bursts(2000, 30, until=300), 1, 2000)

    assert "growing" in found[300]
    assert not any(troubles for second, troubles in found.items() if second > 360)


def test_many_consumers_that_each_work_on_one_message_hoard_nothing():
    assert not any(simulate(lambda _: 1, 1, 600, backlog=300, prefetch=1, consumers=300).values())
    assert "prefetched" in simulate(lambda _: 1, 1, 600, backlog=300, prefetch=300)[600]


def test_backlogs_with_troubles_are_the_last_to_be_left_out():
    chance = random.Random(1)
    quiet = {f"{chance.random()}": Backlog(backlogs.Climb(1, 99, 500)) for _ in range(5000)}
    growing = Backlog(backlogs.Climb(1, 99, 500, steps=2, lasted=60))

    packed = backlogs.pack(quiet | {"last": growing}, 2048)

    assert len(packed) <= 2048
    assert backlogs.unpack(packed)["last"].troubles == {"growing": 1}
