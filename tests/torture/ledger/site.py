"""The nodes, and the Redis that they share."""

import asyncio
from pathlib import Path

import redis

from tests.support.cluster import Cluster
from tests.support.sentinels import WatchedPair
from tests.torture.ledger.processes import Process, listening
from tests.torture.ledger.relay import Relay
from tests.torture.ledger.waiting import Abort, until


class Site:
    def __init__(self, opt):
        self.opt = opt
        self.nodes = [Process(f"node{i}", *node, opt.logs) for i, node in enumerate(opt.node)]
        self.store = opt.store and Process("store", *opt.store, opt.logs)
        self.processes = list(filter(None, [*self.nodes, self.store]))
        self.pair, self.cluster, self.relays = None, None, {}

    async def start_redis(self):
        """Also puts its URL in place of {redis} in the nodes' commands."""
        opt = self.opt
        if opt.sentinel:
            self.pair = await asyncio.to_thread(WatchedPair(Path(opt.logs)).__enter__)
        if opt.cluster:
            cluster = Cluster(Path(opt.logs), replicas=int("kill-shard" in opt.faults))
            self.cluster = await asyncio.to_thread(cluster.__enter__)
        if self.store:
            self.store.start()
            if not await until(lambda: listening(opt.host, self.store.port), opt.patience):
                raise Abort(f"the store did not start; see {self.store.log}")
        for node in self.nodes:
            if "{redis}" in node.argv:
                node.argv[node.argv.index("{redis}")] = await self._url_for(node)

    def keys(self, pattern):
        """Those in the Cluster, the store or the first node's private Redis. It blocks."""
        if self.cluster:
            return self.cluster.keys(pattern)
        if self.store:
            client = redis.Redis(self.opt.host, self.store.port)
        else:
            argv = self.nodes[0].argv
            client = redis.Redis(unix_socket_path=f"{argv[argv.index('--data-dir') + 1]}/redis.sock")
        with client:
            return [key.decode() for key in client.scan_iter(pattern, count=1000)]

    async def _url_for(self, node):
        if servers := self.pair or self.cluster:
            return servers.url
        self.relays[node] = Relay(self.opt.host, self.store.port)
        return await self.relays[node].start()
