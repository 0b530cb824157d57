"""The queues and subscriptions that the ledger keeps busy, by the short names that it knows them by."""

import os

from tests.support.cluster import queue_key
from tests.support.wire import DLQ

PLAIN = ("single", "batch", "backlog")
DURABLES = ("left", "right")  # of the topic "news"
# A message in "inbox" is forwarded to "outbox", and one in "rejects" is NACKed into "dead".
LINKED = ("inbox", "outbox", "rejects", "dead", *DURABLES)
CUMULATIVE = ("batch", "right")


class Places:
    on_different_shards = (PLAIN, ("inbox", "outbox"), ("rejects", "dead"), DURABLES)

    def __init__(self, opt):
        self.queues = PLAIN + LINKED if opt.transactions else PLAIN
        self.consumers = dict.fromkeys(self.queues, max(2, len(opt.node)))  # how many each has under load
        self.consumers["backlog"] = 0
        self._rename()

    def _rename(self):
        self._stem = f"ledger.{os.urandom(4).hex()}."

    def spread_over(self, cluster):
        """Choose names under which all work that spans queues spans shards too."""
        while any(
            len({cluster.primary_of(self.key(queue)) for queue in group}) < len(group)
            for group in self.on_different_shards
        ):
            self._rename()

    def destination(self, name):
        if name in ("news", *DURABLES):
            return f"/topic/{self._stem}news"
        return DLQ if name == "dead" else f"/queue/{self._stem}{name}"

    def subscription(self, queue, _rng):
        """The headers of a SUBSCRIBE."""
        durable = {"durable": "true", "auto-delete": "false", "x-queue-name": self._stem + queue}
        return {
            "id": "0",
            "destination": self.destination(queue),
            "ack": "client" if queue in CUMULATIVE else "client-individual",
            "prefetch-count": 200,
            **(durable if queue in DURABLES else {"activemq.prefetchSize": 200}),
        }

    def key(self, queue):
        """Its ready list in Redis."""
        return queue_key(
            f"~durable/shared/{self._stem}{queue}" if queue in DURABLES else self.destination(queue)
        )
