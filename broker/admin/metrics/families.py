"""Turns a survey into Prometheus's series."""

import itertools
import time
from collections.abc import Iterable, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from broker.admin.metrics.survey import Survey
from broker.admin.operations.bridges import FlowView
from broker.admin.operations.timings import Timing
from broker.admin.operations.views import NodeView, Overview, QueueView, StreamView, TopicView
from broker.archive.records import Lag

Samples = Iterable[tuple[list[str], float]]

_STATES = ("ready", "pending", "delayed")
_MOST_GROUPS = 20  # Only this many of a stream's groups are reported, those with the most lag.


def _gauge(name: str, text: str, labels: list[str], samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"hoofbeat_{name}", text, labels=labels), samples)


def _counter(name: str, text: str, labels: list[str], samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(f"hoofbeat_{name}", text, labels=labels), samples)


def _single(name: str, text: str, value: float) -> Metric:
    return _gauge(name, text, [], [([], value)])


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: Samples) -> Metric:
    for labels, value in samples:
        family.add_metric(labels, value)
    return family


def of(survey: Survey | None, warnings: list[str]) -> Iterator[Metric]:
    """Yields the broker's series. `survey` is None while Redis is unavailable, so most are then missing."""
    yield _single("redis_up", "Whether this node can use Redis.", survey is not None)
    yield _gauge("warning", "A trouble that this node sees.", ["name"], (([name], 1) for name in warnings))
    if survey:
        yield _single("survey_age_seconds", "How old the figures are.", time.monotonic() - survey.began)
        yield from _sums(survey.overview)
        yield from _queues("queue", {each.name: each for each in survey.queues})
        yield from _queues("durable", {each.id: each.queue for each in survey.durables})
        yield from _streams(survey.streams)
        yield from _topics(survey.topics)
        job_events = (([event], total) for event, total in survey.job_events.items())
        yield _counter("job_events", "What keys have done to the scheduler's jobs.", ["event"], job_events)
        unrouted = (([name], total) for name, total in survey.unrouted.items())
        yield _counter(
            "unrouted_dead_letters", "Dead letters that no bound queue took.", ["exchange"], unrouted
        )
        yield from _nodes(survey.nodes)
        yield from _timings(survey.timings)
        yield from _bridges(survey.flows)


def of_archive(lag: Lag | None) -> Iterator[Metric]:
    if lag:
        yield _single("archive_backlog", "Messages that are not yet in MySQL.", lag.messages)
        yield _single("archive_lag_seconds", "The age of the oldest of them, or 0.", lag.seconds)
        yield _counter(
            "archive_dropped", "Messages that a full archive feed missed.", [], [([], lag.dropped)]
        )


def _sums(overview: Overview) -> Iterator[Metric]:
    yield _single("queues", "Queues that exist.", overview.queues)
    yield _single("consumers", "Consumers of all queues.", overview.consumers)
    depths = (([state], getattr(overview, state)) for state in _STATES)
    yield _gauge("messages", "Messages in all queues.", ["state"], depths)
    events = (([event], total) for event, total in overview.totals.items())
    yield _counter("events", "What has happened to messages, in past queues too.", ["event"], events)
    yield _single("redis_memory_bytes", "Memory that Redis uses.", overview.redis_memory)
    yield _single("redis_max_memory_bytes", "Its limit, or 0.", overview.redis_max_memory)


def _queues(kind: str, queues: dict[str, QueueView]) -> Iterator[Metric]:
    """Yields the series of queues or of durable subscriptions, which `kind` names."""
    named = queues.items()
    depths = (([name, state], getattr(each, state)) for name, each in named for state in _STATES)
    yield _gauge(f"{kind}_messages", "Messages that it holds.", [kind, "state"], depths)
    events = (([name, event], total) for name, each in named for event, total in each.totals.items())
    yield _counter(f"{kind}_events", "What has happened to its messages.", [kind, "event"], events)
    for suffix, field, text in (
        ("consumers", "consumers", "Its consumers, on all nodes."),
        ("oldest_age_seconds", "oldest_age", "The age of its next ready message, or 0."),
        ("oldest_pending_seconds", "oldest_pending", "How long a consumer has held a message, or 0."),
        ("paged_messages", "paged", "Its messages that are in the page store, or have their bodies there."),
        ("paused", "paused", "Whether it is paused."),
        ("rate_limited", "rate_limited", "Whether messages are waiting for its max_rate."),
        ("dead_letters", "dead_letters", "Whether it is for dead letters."),
    ):
        values = (([name], getattr(each, field) or 0) for name, each in named)
        yield _gauge(f"{kind}_{suffix}", text, [kind], values)


def _streams(streams: list[StreamView]) -> Iterator[Metric]:
    lengths = (([each.name], each.length) for each in streams)
    yield _gauge("stream_length", "Entries that it keeps.", ["stream"], lengths)
    lags = (
        ([stream.name, group.name], group.lag)
        for stream in streams
        for group in sorted(stream.groups, key=lambda group: -(group.lag or 0))[:_MOST_GROUPS]
        if group.lag is not None
    )
    yield _gauge("stream_group_lag", "Entries that the group has yet to be given.", ["stream", "group"], lags)


def _topics(topics: list[TopicView]) -> Iterator[Metric]:
    consumers = (([each.name], each.consumers) for each in topics)
    yield _gauge("topic_consumers", "Its subscribers, on all nodes.", ["topic"], consumers)
    events = (
        ([each.name, event], getattr(each, event)) for each in topics for event in ("enqueued", "dispatched")
    )
    yield _counter("topic_events", "Its messages, as running nodes count them.", ["topic", "event"], events)


def _nodes(nodes: list[NodeView]) -> Iterator[Metric]:
    answering = [each for each in nodes if each.answering]
    counts = [(["answering"], len(answering)), (["silent"], len(nodes) - len(answering))]
    yield _gauge("nodes", "Nodes that hold a lease.", ["state"], counts)
    details = (([each.id, each.host, each.version], 1) for each in answering)
    yield _gauge("node_info", "Where it runs.", ["node", "host", "version"], details)
    connections = (([each.id], each.connections) for each in answering)
    yield _gauge("node_connections", "Its open connections.", ["node"], connections)
    losses = (([each.id], each.lost_to_lag) for each in answering)
    yield _counter("node_lost_to_lag", "Topic messages that its slow subscribers lost.", ["node"], losses)


def _bridges(flows: list[FlowView]) -> Iterator[Metric]:
    if not flows:
        return
    labels = ["bridge", "direction", "destination"]
    named = [([each.bridge, each.direction, each.destination], each) for each in flows]
    states = ((names, each.state == "running") for names, each in named)
    yield _gauge("bridge_up", "Whether it is carrying this destination.", labels, states)
    for make, suffix, field, text in (
        (_gauge, "lag_seconds", "lag", "How long ago it last had nothing to carry."),
        (_gauge, "waiting", "waiting", "Outbound messages that it has yet to carry."),
        (_gauge, "left", "left", "Messages that it leaves at the source."),
        (_counter, "carried", "carried", "Messages that it has carried on its present node."),
    ):
        values = ((names, value) for names, each in named if (value := getattr(each, field)) is not None)
        yield make(f"bridge_{suffix}", text, labels, values)


def _timings(timings: list[Timing]) -> Iterator[Metric]:
    for name, text in (
        ("wait", "How long after they were sent the node took messages from queues for its consumers."),
        ("commit", "How long the node's batches took to be stored."),
    ):
        family = HistogramMetricFamily(f"hoofbeat_{name}_seconds", text, labels=["node"])
        for each in timings:
            if each.name == name:
                bounds = [*map(floatToGoString, each.bounds), "+Inf"]
                buckets = [*zip(bounds, itertools.accumulate(each.counts), strict=True)]
                family.add_metric([each.node], buckets, each.total)
        yield family
