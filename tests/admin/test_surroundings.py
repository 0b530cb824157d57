"""Topics, streams, durables, jobs, connections and nodes, as either node tells of them."""

import re

from broker.admin.api import ROUTES
from tests.support.calls import segment
from tests.support.servers import eventually


def test_topics_count_the_subscribers_of_all_nodes(api, subscriber, producer, topic, name):
    listeners = [subscriber(topic), subscriber(topic)]
    producer.send(topic, "news")
    for each in listeners:
        each.message()
    assert api.items("topics", glob=name) == [
        {"name": name, "consumers": 2, "enqueued": 1, "dispatched": 2, "waiting": 0}
    ]


def test_a_stream_shows_its_groups_lag(api, subscriber, producer, name):
    subscriber(f"/stream/{name}", "client-individual", {"group": "audit"}).disconnect()
    producer.send_all(f"/stream/{name}", "abc")
    (stream,) = api.items("streams", glob=name)
    assert stream["length"] == 3
    assert [(group["name"], group["lag"]) for group in stream["groups"]] == [("audit", 3)]


def test_a_durable_is_deleted_once_it_is_not_in_use(api, other_api, durable, producer, topic, name):
    client = durable(topic)
    producer.send(topic, "kept")
    (view,) = other_api.items("durables", glob=f"*{name}*")
    assert (view["client_id"], view["name"], view["topics"]) == (name, "feed", [topic])
    assert api.ask("DELETE", f"durables/{segment(view['id'])}").status == 409
    client.disconnect()
    api.do("DELETE", f"durables/{segment(view['id'])}")
    assert other_api.items("durables", glob=f"*{name}*") == []
    assert api.ask("DELETE", f"durables/{segment(view['id'])}").status == 404


def test_a_job_is_cancelled(api, producer, topic, name):
    producer.send(topic, name, {"AMQ_SCHEDULED_DELAY": 600_000})
    (job,) = [each["headers"]["scheduledJobId"] for each in api.items("scheduled") if each["body"] == name]
    api.do("DELETE", f"scheduled/{job}")
    assert api.ask("DELETE", f"scheduled/{job}").status == 404


def test_a_connection_is_closed_from_another_node(api, other_api, subscriber, queue, name):
    consumer = subscriber(queue, "client-individual")
    api.do("POST", "send", {"destination": queue})
    consumer.message()
    (view,) = other_api.items("connections", queue=name)
    assert view["subscriptions"][0]["unacked"] == 1
    other_api.do("DELETE", f"connections/{view['id']}")
    assert "operator" in consumer.until_closed()[-1]["message"]
    eventually(lambda: api.depths(name) == (1, 0, 0))
    assert api.ask("DELETE", f"connections/{view['id']}").status == 404


def test_nodes_are_listed_even_when_stuck(api, nodes):
    assert {each["pid"] for each in api.items("nodes")} == {node.process.pid for node in nodes}
    with nodes[1].paused():
        assert sorted(each["answering"] for each in api.items("nodes")) == [False, True]


def test_openapi_describes_exactly_the_routes(api):
    document = api.do("GET", "openapi.json")
    described = {(method.upper(), path) for path, methods in document["paths"].items() for method in methods}
    assert described == {(route.method, route.path) for route in ROUTES}
    schemas = document["components"]["schemas"]
    assert set(re.findall(r"#/components/schemas/([^']+)", str(document))) <= set(schemas)
    assert set(api.do("GET", "overview")) == set(schemas["Overview"]["properties"])
