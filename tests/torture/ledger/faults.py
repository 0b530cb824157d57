"""Injects one fault, and checks that service and held messages come back in time."""

import asyncio
import itertools
import os
import random
import signal
from time import monotonic as now

from tests.support.servers import mend_append_only_file
from tests.torture.ledger import failovers, shards
from tests.torture.ledger.link import BROKEN, Link
from tests.torture.ledger.processes import signal_all
from tests.torture.ledger.waiting import Abort, until

OF_SHARDS = {"reshard": shards.reshard, "kill-shard": shards.kill_shard, "switch-shard": shards.switch_shard}
OF_SENTINEL = ["kill-primary", "switch-primary", "partition"]
OF_REDIS = ["kill-store", "torn-write", *OF_SENTINEL, *OF_SHARDS, "cut-link", "swallow-replies"]
FAULTS = ["drop-consumer", "kill-node", "kill-leader", "term-node", "pause-node", *OF_REDIS]


class Faults:
    rest = (1, 2.5)  # the least and most seconds between faults

    def __init__(self, opt, book, clients, site):
        self.opt, self.book, self.clients, self.site = opt, book, clients, site
        self.nodes, self.store = site.nodes, site.store

    async def start_nodes(self):
        for node in self.nodes:
            began = now()
            node.start()
            took = await self.serving(node) - began
            print(f"start         {node.name}: CONNECTED at {took:.2f} s", flush=True)

    def watchers(self):
        """Returns coroutines that run beside the producers, to measure the faults' effects."""
        return ()

    def plan(self):
        """The faults that a run must have, in order. It is asked once the nodes are up."""
        return self.opt.faults

    async def aim(self, _fault, _node, _rng):
        """Waits for the moment to strike. Returns the queues whose shards may be struck."""
        return self.book.places.queues

    async def serving(self, node):
        """Wait until a persistent message goes in and out of `node`; return when it first said CONNECTED."""
        end, connected, restarts = now() + self.opt.patience, None, 0
        while now() < end and restarts < 3:
            if node.top.poll() is not None:
                self.book.flag("crashed", f"{node.name} exit {node.top.returncode}")
                node.start()
                restarts += 1
            link, queue = Link(node), self.book.places.destination(f"probe.{os.urandom(4).hex()}")
            try:
                await link.open(self.opt)
                connected = connected or now()
                link.send("SUBSCRIBE", {"id": "0", "destination": queue})
                link.send("SEND", {"destination": queue, "persistent": "true"}, b"probe", vouches=[])
                for _ in "MESSAGE", "RECEIPT":
                    await asyncio.wait_for(link.read(), 3)
                return connected
            except BROKEN:
                await asyncio.sleep(0.03)
            finally:
                link.reset()
        raise Abort(f"{node.name} is not serving after {self.book.fault}; see {node.log}")

    async def inject(self, fault, node, rng):
        opt = self.opt
        shared = fault in (*OF_SENTINEL, *OF_SHARDS, "torn-write") or (
            fault == "kill-store" and (self.store or self.site.cluster)
        )

        def exposed():
            return [
                link
                for link in self.clients.links
                if link.held and (shared or fault == "drop-consumer" or link.node is node)
            ]

        family = (self.store if fault == "kill-store" and self.store else node).family()
        await until(exposed, 2)
        keys = [self.book.places.key(queue) for queue in await self.aim(fault, node, rng)]
        most = len(self.book.places.queues) - 1
        links = exposed()[: rng.randint(1, most)] if fault == "drop-consumer" else exposed()
        self.book.fault, self.book.owed = (
            fault,
            {entry for link in links for entry, _ in link.held if entry.confirmed},
        )
        for link in links:
            link.frozen = fault not in OF_REDIS  # no more ACKs, so the broker owes us all of these
        held, began = len(self.book.owed), now()
        self.book.settled_at = began
        await self.strike(fault, node, links, family, keys, rng)
        resumed = now()
        for link in links:
            link.frozen = False
        for each in self.nodes if shared else [node]:
            await self.serving(each)
        back = now()
        survivor = fault == "drop-consumer" or (len(self.nodes) > 1 and fault not in OF_REDIS)
        deadline = (began if survivor else back) + opt.within
        await until(lambda: not self.book.owed, deadline + 2 - now())
        if self.book.owed or self.book.settled_at > deadline:
            self.book.flag("late", f"{len(self.book.owed)} of {held} still out")
        returned = (
            f"{len(self.book.owed)} not back"
            if self.book.owed
            else f"settled at {self.book.settled_at - began:.2f} s"
        )
        print(
            f"{fault:13} {'store' if shared else node.name}: serving at {back - began:.2f} s "
            f"({back - resumed:.2f} s after resuming); {held} unacked, {returned}",
            flush=True,
        )
        for link in self.clients.links:
            if link.node is not link.home:  # spread the clients out again for the next fault
                link.reset()
        return began

    async def strike(self, fault, node, links, family, keys, rng):
        """Returns when the fault is over."""
        opt = self.opt
        if fault == "drop-consumer":
            for link in links:
                link.reset()
        elif fault == "pause-node":
            signal_all(family, signal.SIGSTOP)
            await asyncio.sleep(opt.pause)
            signal_all(family, signal.SIGCONT)
            node.woke = now()
        elif fault == "kill-primary":
            await asyncio.to_thread(self.site.pair.kill_primary)
            await asyncio.sleep(opt.down)
            await asyncio.to_thread(self.site.pair.start_replica)
        elif fault == "switch-primary":
            await asyncio.to_thread(failovers.switch_primary, self.site.pair, rng)
        elif fault == "partition":
            await self.site.network.partition(node)
        elif fault in OF_SHARDS:
            own = random.Random(rng.random())  # how often it draws depends on timing
            await asyncio.to_thread(OF_SHARDS[fault], self.site.cluster, keys, own, opt.down)
        elif fault == "kill-store" and self.site.cluster:
            await asyncio.to_thread(shards.restart_shard, self.site.cluster, rng.choice(keys), opt.down)
        elif fault == "cut-link":
            await self.site.relays[node].cut(opt.down)
        elif fault == "swallow-replies":
            await self.site.relays[node].swallow(opt.down)
        elif fault == "kill-store" and not self.store:
            stores = [
                pid for pid, name in family.items() if name.startswith(("redis-server", "valkey-server"))
            ]
            if not stores:
                raise Abort("kill-store needs --store, or a node with a redis-server child")
            signal_all(stores, signal.SIGKILL)
        else:
            await self.restart(fault, self.store if fault == "kill-store" else node, family)

    async def restart(self, fault, victim, family):
        if victim.top.poll() is not None:
            self.book.flag("crashed", f"{victim.name} exit {victim.top.returncode}")
        elif fault == "term-node":
            victim.top.terminate()
        else:
            signal_all(
                [victim.top.pid] if fault == "kill-leader" else [-victim.top.pid, *family], signal.SIGKILL
            )
        if not await until(lambda: victim.top.poll() is not None, 20):
            self.book.flag("crashed", f"{victim.name} would not stop")
            signal_all(victim.family(), signal.SIGKILL)
        await asyncio.sleep(self.opt.down)
        await self.start_again(victim)

    async def start_again(self, victim):
        if victim is self.store:
            folder = dict(itertools.pairwise(victim.argv)).get("--dir", ".")
            await asyncio.to_thread(mend_append_only_file, folder)
        victim.start()
