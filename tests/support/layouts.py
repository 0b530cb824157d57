"""The servers that tests run on.

A `Layout` describes some nodes and their Redis. A module, or a folder's conftest.py, chooses with
`layout = runs_on(...)`, and the fixtures in tests/conftest.py follow that choice. Modules that name the same
Layout object share its servers, so every test uses destinations of its own.
"""

import contextlib
from dataclasses import dataclass, field
from typing import Literal

import pytest

from tests.support.rig import Rig
from tests.support.servers import free_port


@dataclass(frozen=True, eq=False)
class Layout:
    """Describes nodes that have the same settings and the same Redis."""

    name: str
    nodes: int = 2
    # "either" is a single Redis, or a Cluster under --cluster. "private" is the one that a node starts
    # for itself. Another Layout means the Redis of that layout, which calls for a `namespace` setting.
    redis: "Literal['either', 'single', 'cluster', 'private'] | Layout" = "either"
    config: str = ""  # the text of each node's config file
    http: bool = False
    settings: dict = field(default_factory=dict)
    lasting: bool = False  # whether its servers stay up until the run ends, as those of common layouts do

    @property
    def host(self):
        """The layout that starts this one's Redis."""
        return self.redis if isinstance(self.redis, Layout) else self


def runs_on(*layouts):
    """Returns a `layout` fixture, by which each test runs once on each of these. The simplest goes first."""
    ids = [each.name for each in layouts] if len(layouts) > 1 else [pytest.HIDDEN_PARAM]

    @pytest.fixture(scope="module", params=layouts, ids=ids)
    def layout(request):
        return request.param

    return layout


class Deployments:
    """Starts the servers of each layout when they are first asked for, and keeps them for later modules."""

    def __init__(self, tmp_path_factory, on_cluster):
        self._tmp_path_factory = tmp_path_factory
        self._on_cluster = on_cluster
        # Each of these is keyed by layout. A layout that borrows a Redis uses the rig of its host too.
        self._rigs, self._redis, self._nodes = {}, {}, {}

    def _rig(self, layout):
        if layout.host not in self._rigs:
            self._rigs[layout.host] = Rig(self._tmp_path_factory.mktemp(layout.host.name))
        return self._rigs[layout.host]

    def redis(self, layout):
        host = layout.host
        assert host.redis != "private", (
            f"the layout {host.name} has a private Redis, which tests cannot reach"
        )
        if host not in self._redis:
            is_cluster = host.redis == "cluster" or (host.redis == "either" and self._on_cluster)
            self._redis[host] = self._rig(host).cluster() if is_cluster else self._rig(host).redis()
        return self._redis[host]

    def nodes(self, layout, **more_settings):
        if layout not in self._nodes:
            self._nodes[layout] = [self._start_node(layout, more_settings) for _ in range(layout.nodes)]
        return self._nodes[layout]

    def _start_node(self, layout, more_settings):
        settings = {**layout.settings, **more_settings}
        if layout.redis != "private":
            settings["redis"] = self.redis(layout).url
        if layout.http:
            settings["http_port"] = free_port()
        return self._rig(layout).broker(config=layout.config, **settings)

    def stop(self, is_done_with):
        """Stops the servers of each layout for which `is_done_with(layout)` is true."""
        # Closing a rig fails if a node has logged a traceback, and the stack closes the others even so.
        with contextlib.ExitStack() as closing:
            for host in list(filter(is_done_with, self._rigs)):
                closing.enter_context(self._rigs.pop(host))
                self._redis.pop(host, None)
                self._nodes = {
                    layout: nodes for layout, nodes in self._nodes.items() if layout.host is not host
                }


def queue_tables(policies):
    """Returns a config file with a `[[queues]]` table for each pattern. A semicolon separates its rules."""
    return "".join(
        f'[[queues]]\nmatch = "{match}"\n' + rules.replace("; ", "\n") + "\n"
        for match, rules in policies.items()
    )


# These have default settings.
ONE_NODE = Layout("one-node", nodes=1, redis="private", lasting=True)
TWO_NODES = Layout("two-nodes", lasting=True)
WORKERS = Layout("workers", nodes=1, redis="private", settings={"workers": 2}, lasting=True)
CLUSTER = Layout("cluster", redis="cluster", lasting=True)
EVERY_SHAPE = (ONE_NODE, TWO_NODES, WORKERS, CLUSTER)

# These limits are small enough to reach in a test.
SMALL_LIMITS = Layout(
    "small-limits",
    nodes=1,
    settings={
        "idle_queue_time": "500ms",
        "prefetch_size": 100_000,
        "max_body_size": 200_000,
        "max_header_size": 2000,
        "max_headers": 20,
        "max_name_length": 100,
        "max_subscriptions": 5,
        "max_transactions": 3,
        "max_transaction_size": 300_000,
        "connect_timeout": "2s",
    },
)

# In the layouts below, a test picks a policy by the first segment of its destination's name.

_DISPATCH_POLICIES = """
[[queues]]
match = "/queue/ranked.>"
priority = true
redelivery_delay = "10ms"

[[queues]]
match = "/topic/ranked.>"
priority = true

[[queues]]
match = "/topic/strict.>"
max_lag = 100000

[[queues]]
match = "/topic/lossy.>"
max_lag = 100000
on_lag = "drop-oldest"

[[queues]]
match = "/queue/own.*.once"
max_redeliveries = 0

[[queues]]
match = "/queue/own.>"
expired = "dead-letter"
dead_letter_queue = "DLQ.<name>"
redelivery_delay = "100ms"
backoff = 3
max_redeliveries = 2

[[queues]]
match = "/queue/own.*.fragile"
max_deliveries = 2

[[queues]]
match = "/queue/own.*.fleeting"
expired = "drop"

[[queues]]
match = "/queue/own.*.capped"
backoff = 100
max_redelivery_delay = "150ms"
max_redeliveries = 3

[[queues]]
match = "/topic/own.>"
expired = "dead-letter"
dead_letter_queue = "DLQ.<name>"
max_redeliveries = 0
"""
# It has policies for priorities, lagging subscribers and retries, and it soon forgets an idle queue.
DISPATCH = Layout("dispatch", config=_DISPATCH_POLICIES, settings={"idle_queue_time": "300ms"})

_JOB_POLICIES = {
    "": 'dead_letter_queue = "DLQ.<name>"; redelivery_delay = "50ms"; backoff = 1',
    "fragile.": "max_deliveries = 3",
    "brittle.": "max_deliveries = 1",
    "tough.": "max_deliveries = 0",
    "strict.": "group_prefetch = 1",
    "pairs.": "group_prefetch = 2",
    "paced.": 'max_rate = "40/s"',
    "slow.": 'max_rate = "1/h"',
    "three.": "max_pending = 3",
    "single.": "max_pending = 1",
}
_ONLY_FOR_QUEUES = {"capped.": "max_length = 2", "raw.": 'format = "raw"', "ranked.": "priority = true"}
# It has the same policies for queues, topics and streams, as the `jobs` fixture needs.
JOBS = Layout(
    "jobs",
    config=queue_tables(
        {
            f"/{kind}/{prefix}>": rules
            for kind in ("queue", "topic", "stream")
            for prefix, rules in (_JOB_POLICIES | (_ONLY_FOR_QUEUES if kind == "queue" else {})).items()
        }
    ),
    http=True,
    settings={"idle_queue_time": "300ms", "lease": "2s"},
)

_CAP_POLICIES = {
    "/queue/>": 'dead_letter_queue = "DLQ.<name>"; redelivery_delay = "10ms"; max_redeliveries = 2',
    "/queue/raw.>": 'format = "raw"',
    "/queue/capped.>": "max_length = 2",
    "/queue/ring.>": 'max_length = 2; overflow = "drop-oldest"',
    "/queue/spill.>": 'max_length = 2; overflow = "dead-letter"',
    "/queue/bytes-capped.>": 'max_bytes = "1kB"',
    "/queue/bytes-ring.>": 'max_bytes = "1kB"; overflow = "drop-oldest"',
    "/queue/bytes-spill.>": 'max_bytes = "1kB"; overflow = "dead-letter"',
    "/queue/DLQ.few.>": "max_length = 2",
    "/queue/DLQ.latest.>": 'max_length = 2; overflow = "drop-oldest"',
    "/queue/narrow.>": 'max_message_size = "1KiB"',
    "/queue/brief.>": 'message_ttl = "100ms"; expired = "dead-letter"',
    "/queue/fleeting.>": 'message_ttl = "100ms"; expired = "drop"',
    "/queue/mailbox.>": 'expire_after = "1s"',
    "/queue/impatient.>": 'ack_timeout = "100ms"',
    "/stream/>": 'dead_letter_queue = "DLQ.<name>"; redelivery_delay = "10ms"; max_redeliveries = 2',
    "/stream/short.>": "max_length = 2",
    "/stream/brief.>": 'message_ttl = "200ms"',
}
# It has policies for caps, lifetimes and raw queues.
CAPS = Layout("caps", config=queue_tables(_CAP_POLICIES), settings={"idle_queue_time": "2s"})
