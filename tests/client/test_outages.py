"""A Producer and four Workers, while nodes restart or die and Redis fails over."""

import collections
import contextlib
import itertools
import threading

import pytest

from hoofbeat import Producer
from tests.client.helpers import hosts_of, in_background, working
from tests.support.sentinels import WatchedPair
from tests.support.servers import eventually
from tests.support.stored import Stored

QUEUE = "/queue/parcels"
PATIENCE = 90


class Traffic(contextlib.ExitStack):
    """Sends numbers, singly and in bulk, and notes the message-ids under which each reaches a handler."""

    def __init__(self, hosts):
        super().__init__()
        self.ids = collections.defaultdict(set)
        self._must_stop, self._lock = threading.Event(), threading.Lock()
        self._workers = [
            self.enter_context(working(QUEUE, self._handle, hosts, concurrency=2)) for _ in range(4)
        ]
        producer = self.enter_context(Producer(hosts, timeout=PATIENCE))
        self.callback(self._must_stop.set)
        self._senders = [in_background(self._send, producer, way) for way in ("single", "bulk")]

    def _send(self, producer, way):
        sent, bodies = [], (f"{way} {n}" for n in itertools.count())
        while not self._must_stop.is_set():
            if way == "single":
                sent.append(next(bodies))
                producer.send(QUEUE, sent[-1])
            else:
                sent += itertools.islice(bodies, 5)
                producer.send_all(QUEUE, sent[-5:])
        return sent

    def _handle(self, message):
        with self._lock:
            self.ids[message.text].add(message.id)

    def flows(self):
        enough = len(self.ids) + 200
        eventually(lambda: len(self.ids) >= enough, PATIENCE)

    def check(self, redis):
        """A message that was stored twice would have two ids. One that was delivered twice has one."""
        self._must_stop.set()
        sent = {body for sender in self._senders for body in sender.result(PATIENCE)}
        stored = Stored(redis.client)
        eventually(lambda: not (stored.pending(QUEUE) or stored.ready(QUEUE)), PATIENCE)
        eventually(lambda: len(self.ids) >= len(sent), PATIENCE)
        assert self.ids.keys() == sent
        assert [body for body, ids in self.ids.items() if len(ids) > 1] == []
        assert not any(worker.ended.done() for worker in self._workers)


@pytest.mark.slow
def test_nothing_is_lost_or_stored_twice_through_restarts_a_kill_and_a_failover(rig, tmp_path):
    pair = rig.enter_context(WatchedPair(tmp_path / "pair"))
    nodes = [rig.broker(redis=pair.url, lease="2s") for _ in range(2)]
    with Traffic(hosts_of(*nodes)) as traffic:
        for node in nodes:
            traffic.flows()
            assert node.terminate() == 0
            traffic.flows()
            node.start()

        nodes[0].kill()  # Every connection had moved to this one.
        traffic.flows()
        nodes[0].start()

        pair.kill_primary()
        traffic.flows()
        traffic.check(pair.primary)
