"""Watching messages pass, on two nodes."""

import pytest

from tests.support.calls import Api
from tests.support.servers import free_port
from tests.support.talk import EACH, numbers
from tests.support.wire import texts

pytestmark = pytest.mark.cluster


class Watch:
    def __init__(self, api, destination, **query):
        self._ask = lambda **more: api.do("GET", "tail", destination=destination, **query, **more)
        self.answer = self._ask()

    def take(self, count):
        items = []
        while len(items) < count:
            self.answer = self._ask(after=self.answer["next"], wait=10)
            assert self.answer["items"], f"only {len(items)} of {count} came"
            items += self.answer["items"]
        return items


@pytest.mark.parametrize("kind", ["queue", "topic", "stream"])
def test_it_shows_what_comes_through_any_node_from_then_on(connect, api, name, kind):
    connect().send(destination := f"/{kind}/{name}", "before")
    watch = Watch(api, destination)
    for body in "abc":
        connect().send(destination, body, {"colour": "red"})

    items = watch.take(3)

    assert [(each["body"], each["destination"], each["headers"]["colour"]) for each in items] == [
        (body, destination, "red") for body in "abc"
    ]


@pytest.mark.parametrize("prefix", ["plain", "quiet"])
def test_it_takes_nothing(producer, subscriber, api, name, prefix):
    worker, watch = subscriber(queue := f"/queue/{prefix}.{name}"), Watch(api, queue)
    producer.send_all(queue, numbers(50), {"correlation-id": name})

    assert [each["body"] for each in watch.take(50)] == texts(worker.messages(50)) == numbers(50)
    assert bool(api.do("GET", "trace", id=name)["stories"]) == (prefix == "plain")


def test_a_wildcard_and_a_selector_choose(producer, api, topic):
    watch = Watch(api, f"{topic}.>", selector="size > 1")
    for suffix, size in ("a", 1), ("a", 2), ("b.c", 3):
        producer.send(f"{topic}.{suffix}", str(size), {"size": size})
    assert [(each["destination"], each["body"]) for each in watch.take(2)] == [
        (f"{topic}.a", "2"),
        (f"{topic}.b.c", "3"),
    ]


def test_a_group_shows_what_comes_to_its_stream(producer, subscriber, api, name):
    subscriber(stream := f"/stream/{name}", EACH, {"group": "g"})
    watch = Watch(api, f"/group/{name}/g")
    producer.send(stream, "entry")
    assert [each["body"] for each in watch.take(1)] == ["entry"]


def test_a_queue_s_name_that_stands_for_a_stream_shows_that(rig, there, api, queue):
    (sender := rig.connect(there)).send(queue, "before", {"x-queue-type": "stream"})
    watch = Watch(api, queue)
    sender.send(queue, "entry")
    assert [each["body"] for each in watch.take(1)] == ["entry"]


def test_a_durable_subscription_shows_its_copies(producer, durable, api, topic, name):
    durable(topic).disconnect()
    watch = Watch(api, f"/durable/client/{name}/feed")
    producer.send(topic, "copy")
    assert [(each["event"], each["body"]) for each in watch.take(1)] == [("copied", "copy")]


def test_dead_letters_are_seen_to_arrive(producer, subscriber, api, queue, name):
    watch, worker = Watch(api, f"/queue/DLQ.{name}"), subscriber(queue, EACH)
    producer.send(queue, "bad")
    worker.nack(worker.message(), {"requeue": "false"})
    assert [(each["event"], each["body"]) for each in watch.take(1)] == [("arrived", "bad")]


@pytest.mark.parametrize("kind", ["queue", "topic"])
def test_a_long_body_is_cut_and_a_binary_one_encoded(producer, api, name, kind):
    watch = Watch(api, destination := f"/{kind}/{name}")
    producer.send(destination, "a" + "é" * 3000)
    producer.send(destination, b"\xff\x00", {"content-length": 2})

    cut, binary = watch.take(2)

    assert (cut["body"], cut["is_cut"], cut["size"]) == ("a" + "é" * 2047, True, 6001)
    assert (binary["body"], binary["encoding"], binary["is_cut"]) == ("/wA=", "base64", False)


def test_a_slow_watcher_is_told_that_it_has_missed_some(producer, api, topic):
    watch = Watch(api, topic)
    producer.send_all(topic, numbers(2000))
    assert (watch.take(1)[-1]["body"], watch.answer["is_sampled"]) == ("1999", True)


def test_a_calm_queue_s_watcher_misses_nothing_in_a_flood_elsewhere(rig):
    node = rig.broker(http_port=free_port())
    api, sender = Api(node), rig.connect(node)
    calm, seen = Watch(api, "/queue/calm"), []
    for start in range(0, 5000, 250):
        sender.send(",".join(f"/queue/users.{n}" for n in range(start, start + 250)))
        sender.send("/queue/calm", str(start))
        seen += [(each["body"], calm.answer["is_sampled"]) for each in calm.take(1)]
    assert seen == [(str(start), False) for start in range(0, 5000, 250)]


def test_a_watcher_that_was_away_until_its_watch_lapsed_is_told_so(api, queue):
    time, places = Watch(api, queue).answer["next"].split("-", 1)
    answers = [
        api.do("GET", "tail", destination=queue, after=f"{int(time) - ms}-{places}", wait=0)
        for ms in (-60_000, 6000)
    ]
    assert [each["is_sampled"] for each in answers] == [False, True]


def test_a_loss_is_told_of_though_the_request_waits_on(producer, api, topic):
    watch = Watch(api, topic, selector="wanted = 'yes'")
    producer.send(topic, "", {"wanted": "yes"})
    producer.send_all(topic, numbers(6000))  # These push it out of what the node keeps.
    answer = api.do(
        "GET", "tail", destination=topic, selector="wanted = 'yes'", after=watch.answer["next"], wait=1
    )
    assert (answer["items"], answer["is_sampled"]) == ([], True)


@pytest.mark.parametrize(
    ("query", "status", "complaint"),
    [
        ({"destination": "/queue/bank.a"}, 403, "may not read"),
        ({"destination": "/queue/>"}, 403, "may not read"),
        ({"destination": "/queue/shop.a", "selector": "a ="}, 400, "selector"),
        ({"destination": "/queue/shop.a", "after": "x"}, 400, "after must be"),
        ({"destination": "/queue/shop.a,/queue/shop.b"}, 400, "cannot be watched"),
        ({"destination": "/temp-queue/a"}, 400, "cannot be watched"),
    ],
)
def test_a_bad_request_says_why(nodes, query, status, complaint):
    answer = Api(nodes[0], "shop", "guest").ask("GET", "tail", **query)
    assert (answer.status, complaint in str(answer.json)) == (status, True), answer
