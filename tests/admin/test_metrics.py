"""/metrics, and the alert rules and the dashboard that read it."""

import json
import math
import os
import re
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.calls import Api, segment
from tests.support.prometheus import Prometheus
from tests.support.servers import eventually, free_port

ALERTS = Path(__file__).parents[2] / "conf" / "alerts.yml"
DASHBOARD = ALERTS.with_name("grafana.json")


def scrape(api):
    """Values by a series's name and then its labels' values, in the order of the labels' names."""
    families = text_string_to_metric_families(api.ask("GET", "/metrics").body.decode())
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def test_one_node_reports_on_both(api, subscriber, name):
    awkward = f'{name}"\\'
    subscriber(awkward, "client-individual", {"selector": "never = 1"})
    subscriber(awkward, "client-individual", {"selector": "never = 1"})
    api.do("POST", "send", {"destination": awkward})
    eventually(lambda: scrape(api).get(("hoofbeat_queue_messages", awkward, "ready")) == 1)
    series = scrape(api)
    assert series["hoofbeat_queue_consumers", awkward] == 2
    assert series["hoofbeat_queue_events_total", "enqueued", awkward] == 1
    assert series["hoofbeat_nodes", "answering"] == 2


def test_only_the_deepest_queues_get_series(guarded, name):
    root = Api(guarded, "root")
    for depth in range(10, 16):
        root.do("POST", f"queues/{segment(name)}.{depth}/import", b'{"body": ""}\n' * depth)
    series = scrape(root)
    named = {key[1] for key in series if key[0] == "hoofbeat_queue_consumers"}
    assert named == {f"{name}.{depth}" for depth in (13, 14, 15)}
    assert series["hoofbeat_messages", "ready"] >= sum(range(10, 16))


def summed(series, name, *labels):
    """Adds up a series of a histogram over the nodes."""
    return sum(value for key, value in series.items() if key[:-1] == (f"hoofbeat_{name}", *labels))


def test_histograms_count_every_wait_and_the_commits_of_all_nodes(api, nodes, rig, queue):
    producer, before = rig.connect(nodes[1]), scrape(api)
    sent = time.time()
    producer.send_all(queue, ["hay"] * 30)
    eventually(lambda: api.do("GET", f"queues/{segment(queue)}")["oldest_age"] > 0.5)
    rig.subscriber(nodes[1], queue).messages(30)
    longest = time.time() - sent
    after = scrape(api)

    def rise(*series):
        return summed(after, *series) - summed(before, *series)

    assert rise("wait_seconds_count") == rise("wait_seconds_bucket", "+Inf") == 30
    assert rise("wait_seconds_bucket", "0.1") == 0
    assert 30 * 0.1 < rise("wait_seconds_sum") <= 30 * (longest + 0.001)
    assert rise("commit_seconds_count") >= 2
    assert rise("commit_seconds_sum") > 0
    assert len([key for key in after if key[0] == "hoofbeat_commit_seconds_count"]) == 2


def test_only_a_monitor_gets_the_histograms(guarded):
    names = [{key[0] for key in scrape(Api(guarded, user))} for user in ("root", "clerk")]
    assert ["hoofbeat_wait_seconds_count" in each for each in names] == [True, False]


@pytest.mark.parametrize("file", [ALERTS, DASHBOARD], ids=lambda file: file.name)
def test_the_alerts_and_the_dashboard_use_series_that_exist(api, file):
    text = api.ask("GET", "/metrics").body.decode()
    declared = {*re.findall(r"# TYPE (\w+)", text), *re.findall(r"(?m)^(\w+_bucket)\{", text)}
    named = set(re.findall(r"hoofbeat_\w+", file.read_text()))
    assert named
    assert named <= declared


@pytest.mark.skipif("PROMETHEUS" not in os.environ, reason="make test-prometheus runs it")
def test_every_query_of_the_dashboard_gives_the_figures_in_prometheus(rig, tmp_path):
    redis = rig.redis(maxmemory="100mb")
    first, second = nodes = [rig.broker(redis=redis.url, http_port=free_port()) for _ in range(2)]
    prometheus = rig.enter_context(Prometheus(tmp_path / "prometheus", nodes, ALERTS))
    Api(first).do("POST", "durables", {"client_id": "c", "name": "d", "topic": "/topic/news"})
    rig.subscriber(first, "/stream/log", "auto", {"group": "g"}).disconnect()
    worker, (poison, _) = rig.holder(second, "/queue/held", ["poison", "held"])
    worker.nack(poison, {"requeue": "false"})
    producer, consumer = rig.connect(first), rig.subscriber(second, "/queue/busy")
    for destination, count in ("/queue/deep", 7), ("/topic/news", 3), ("/stream/log", 4):
        producer.send_all(destination, ["hay"] * count)

    dashboard = json.loads(DASHBOARD.read_text())
    variables = {"$job": "hoofbeat", "$queue": ".*", "$__rate_interval": "8s"}

    def spelt(query):
        return re.sub(r"\$\w+", lambda name: variables[name[0]], query)

    def panels():
        """Makes some traffic, and returns the values of each panel's queries by their legends."""
        producer.send("/queue/busy,/topic/live")
        consumer.message()
        return {
            panel["title"]: [
                {
                    re.sub(r"{{(\w+)}}", lambda name: labels[name[1]], target.get("legendFormat", "")): value  # noqa: B023
                    for labels, value in prometheus.query(spelt(target["expr"]))
                }
                for target in panel["targets"]
            ]
            for panel in dashboard["panels"]
        }

    # Both nodes are scraped, so a query that added up their reports would give twice these.
    expected = {
        "Ready": [{"": 8}],
        "Pending": [{"": 1}],
        "Consumers": [{"": 2}],
        "Dead letters": [{"": 1}],
        "Nodes answering": [{"": 2}],
        "Warnings": [{"": 0}],
        "Messages": [{"ready": 8, "pending": 1, "delayed": 0}],
        "Deepest queues": [{"deep": 7, "held": 1, "ActiveMQ.DLQ": 1, "busy": 0}],
        "Deepest durable subscriptions": [{"client/c/d": 3}],
        "Lag of streams' groups": [{"log g": 4}],
    }
    positive = {
        "Traffic": "acked",
        "Waiting time": "median",
        "Commit time": "median",
        "Redis memory": "used",
        "Busiest queues": "busy",
        "Busiest topics": "live",
        "Age of the next message": "deep",
        "Longest hold by a consumer": "held",
    }

    def faults():
        found = panels()
        return {
            title: results
            for title, results in found.items()
            if not all(each and all(map(math.isfinite, each.values())) for each in results)
            or results != expected.get(title, results)
            or (title in positive and not results[0].get(positive[title]))
        } | dict.fromkeys({*expected, *positive} - found.keys())

    deadline = time.monotonic() + 60
    while wrong := faults():
        assert time.monotonic() < deadline, wrong
    choices = {}
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", spelt(variable["query"])).groups()
        choices[variable["name"]] = {labels[label] for labels, _ in prometheus.query(series)}
    assert choices == {"job": {"hoofbeat"}, "queue": {"deep", "held", "busy", "ActiveMQ.DLQ"}}
    assert len(prometheus.query('up{job="hoofbeat"} == 1')) == 2
