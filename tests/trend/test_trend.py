"""What the trend records, and who may see it."""

import json

import pytest

from tests.support.calls import Api, at
from tests.support.servers import eventually
from tests.trend.clocked import Watcher

pytestmark = pytest.mark.cluster


def acknowledge(client, messages):
    for message in messages:
        client.request("ACK", {"id": message["ack"]})


def test_it_keeps_depths_rates_and_their_peaks(watcher, client, queue):
    client.send_all(queue, ["hay"] * 50)
    client.send(queue, "later", {"AMQ_SCHEDULED_DELAY": 3_600_000})
    watcher.tick()
    client.subscribe(queue, "client", {"activemq.prefetchSize": 50})
    messages = client.messages(50)
    watcher.tick()
    acknowledge(client, messages[-1:])
    watcher.tick()

    assert watcher.series(queue, "ready", 4) == [0, 50, 0, 0]
    assert watcher.series(queue, "pending", 4) == [0, 0, 50, 0]
    assert watcher.series(queue, "delayed", 4) == [0, 1, 1, 1]
    assert watcher.series(queue, "enqueue_rate", 4) == [0, 5, 0, 0]
    assert watcher.series(queue, "ack_rate", 4) == [0, 0, 0, 5]
    assert watcher.series(None, "acked", 3) == [0, 0, 50]
    for since, step in ("1h", 60), ("48h", 600):
        trend = watcher.trend(queue, since)
        (point,) = trend["points"]
        assert (trend["step"], point["ready"], point["pending"], point["enqueued"]) == (step, 50, 50, 50)
        assert (point["peak_enqueue_rate"], point["peak_ack_rate"]) == (5, 5)


def test_it_keeps_the_oldest_age(watcher, client, queue):
    client.send(queue, "hay")
    eventually(lambda: watcher.api.do("GET", at(queue))["oldest_age"] >= 1)
    watcher.tick()

    age = watcher.api.do("GET", at(queue))["oldest_age"]
    assert 1 <= watcher.series(queue, "oldest_age", 1)[0] <= age
    assert watcher.series(None, "oldest_age", 1)[0] >= 1


def test_it_reaches_back_for_48_hours_and_no_further(watcher, client, queue):
    client.send_all(queue, "abc")
    watcher.tick()
    watcher.api.do("DELETE", at(queue))

    watcher.tick(48 * 3600 - 10)
    assert watcher.series(queue, "ready", 9, "48h") == [3, 0]
    assert [point["ready"] for point in watcher.trend(queue, "7d", until="1h")["points"]] == [3]
    watcher.tick(600)
    assert watcher.series(queue, "ready", 9, "7d") == [0, 0]


def test_a_queue_that_is_made_again_counts_from_nothing(watcher, client, queue):
    for count in 30, 7, 40:
        client.send_all(queue, ["hay"] * count)
        watcher.tick()
        watcher.api.do("DELETE", at(queue))
    watcher.tick()

    assert watcher.series(queue, "enqueued", 4) == watcher.series(None, "enqueued", 4) == [30, 7, 40, 0]
    assert watcher.series(queue, "ready", 4) == [30, 7, 40, 0]


def test_steps_of_the_clock_neither_stop_it_nor_bend_a_rate(watcher, client, queue):
    for step in 0, -1800, 9 * 86400, -9 * 86400 + 1800:
        client.send_all(queue, ["hay"] * 20)
        watcher.tick(step=step)
        assert watcher.series(queue, "enqueue_rate", 1) == [2]

    assert watcher.series(queue, "ready", 9, "1h") == [40, 80]


def test_it_covers_topics_durables_streams_and_groups(watcher, client, name):
    topic, stream = f"/topic/{name}", f"/stream/{name}"
    durable = watcher.api.do("POST", "durables", {"client_id": "c", "name": name, "topic": topic})["address"]
    client.subscribe(stream, "client", {"group": "g", "activemq.prefetchSize": 1, "offset": "first"})
    client.disconnect()
    for destination in (topic,) * 3 + (stream,) * 2:
        watcher.api.do("POST", "send", {"destination": destination})
    watcher.tick()
    watcher.tick()

    assert watcher.series(topic, "enqueued", 2) == [3, 0]
    assert watcher.series(durable, "ready", 2) == [3, 3]
    assert watcher.series(stream, "enqueued", 2) == [2, 0]
    assert watcher.series(f"/group/{name}/g", "ready", 2) == [2, 2]


def test_a_name_is_not_taken_for_a_longer_one(watcher, client, name):
    for count, ending in enumerate(("", "2", '"', "\\é"), 1):
        watcher.api.do("POST", at(name + ending, "/import"), b'{"body": ""}\n' * count)
    watcher.tick()

    assert [watcher.series(name + ending, "ready", 1)[0] for ending in ("", "2", '"', "\\é")] == [1, 2, 3, 4]


def test_a_reader_sees_only_its_own_destinations(watcher, client):
    clerk, durable = Watcher(watcher.clock, watcher.node, "clerk"), "/durable/client/c/reused"

    def make_durable(topic):
        watcher.api.do("POST", "durables", {"client_id": "c", "name": "reused", "topic": topic})
        client.send_all(topic, ["hay"] * len(topic))
        watcher.tick()

    client.send_all("/queue/clerk.own", ["hay"] * 2)
    client.send_all("/queue/secret", ["hay"] * 500)
    make_durable("/topic/secret")
    for address in "secret", "/topic/secret", "/stream/secret", "/group/secret/g", durable, "/durable/none":
        assert clerk.api.ask("GET", at(address, "/trend")).status == 403
    watcher.api.do("DELETE", at(durable))
    make_durable("/topic/clerk.news")

    assert clerk.series(None, "ready", 2) == clerk.series("clerk.own", "ready", 2) == [2, 2]
    assert clerk.series(durable, "ready", 2) == [0, 17]
    assert watcher.series(durable, "ready", 2) == [13, 17]
    listed = [each["address"] for each in clerk.api.items("trends", since="5m")]
    assert listed == [durable, "/topic/clerk.news", "/queue/clerk.own"]
    assert watcher.api.items("trends", since="5m", limit=1) == [watcher.trend("secret", "5m")]


@pytest.mark.parametrize(
    ("query", "cause"),
    [({"since": "soon"}, "not a time"), ({"since": "1h", "until": "2h"}, "later"), ({"zone": "?"}, "zone")],
)
def test_a_bad_span_is_refused(shared, query, cause):
    answer = Api(shared.node, "root").ask("GET", "trend", **query)
    assert (answer.status, cause in answer.json["error"]) == (400, True)


def test_the_command_shows_it(watcher, client, queue):
    client.send_all(queue, ["hay"] * 1200)
    watcher.tick()
    login = {"HOOFBEAT_LOGIN": "root", "HOOFBEAT_PASSCODE": "secret"}

    heading, *_, last = watcher.api.output("trend", queue, "--since", "5m", **login).splitlines()
    assert heading.split()[:5] == ["TIME", "READY", "PENDING", "DELAYED", "IN/S"]
    assert last.split()[2:6] == ["1,200", "0", "0", "120.0"]
    assert json.loads(watcher.api.output("trend", "--json", **login)) == watcher.trend(since="1h")
