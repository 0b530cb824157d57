"""The nodes, and the Redis that they share."""

import asyncio
import itertools
from pathlib import Path

import redis

from tests.support.cluster import Cluster
from tests.support.sentinels import WatchedPair
from tests.torture.ledger.failovers import Network
from tests.torture.ledger.processes import Process, listening
from tests.torture.ledger.relay import Relay
from tests.torture.ledger.waiting import Abort, until


def has_replicas(opt):
    return opt.sentinel or bool({"kill-shard", "switch-shard"} & {*opt.faults})


class Site:
    def __init__(self, opt):
        self.opt = opt
        self.nodes = [Process(f"node{i}", *node, opt.logs, opt.host) for i, node in enumerate(opt.node)]
        self.store = opt.store and Process("store", *opt.store, opt.logs, opt.host)
        self.processes = list(filter(None, [*self.nodes, self.store]))
        self.pair, self.cluster, self.network, self.relays = None, None, None, {}

    async def start_redis(self):
        """Also puts its URL in place of {redis} in the nodes' commands."""
        opt = self.opt
        if opt.sentinel:
            self.pair = await asyncio.to_thread(
                WatchedPair(Path(opt.logs), spares=opt.replicas - 1).__enter__
            )
            self.network = Network(self.pair, opt.host) if "partition" in opt.faults else None
        if opt.cluster:
            cluster = Cluster(Path(opt.logs), replicas=opt.replicas if has_replicas(opt) else 0)
            self.cluster = await asyncio.to_thread(cluster.__enter__)
        if self.store:
            self.store.start()
            if not await until(lambda: listening(opt.host, self.store.port), opt.patience):
                raise Abort(f"the store did not start; see {self.store.log}")
        for node in self.nodes:
            if "{redis}" in node.argv:
                node.argv[node.argv.index("{redis}")] = await self._url_for(node)

    def stop_relays(self):
        to_sentinels = self.network.relays.values() if self.network else ()
        for relay in itertools.chain(self.relays.values(), *to_sentinels):
            relay.stop()

    def keys(self, pattern):
        """Those in the Cluster, the primary, the store or the first node's private Redis. It blocks."""
        if self.cluster:
            return self.cluster.keys(pattern)
        if server := self.store or (self.pair and self.pair.primary):
            client = redis.Redis(self.opt.host, server.port)
        else:
            argv = self.nodes[0].argv
            client = redis.Redis(
                unix_socket_path=f"{argv[argv.index('--data-dir') + 1]}/redis.sock", protocol=2
            )
        with client:
            return [key.decode() for key in client.scan_iter(pattern, count=1000)]

    async def _url_for(self, node):
        if self.network:
            return await self.network.url_for(node)
        if servers := self.pair or self.cluster:
            return servers.url
        self.relays[node] = Relay(self.opt.host, self.store.port)
        return await self.relays[node].start()
