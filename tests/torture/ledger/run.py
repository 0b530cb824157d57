"""One run: start, load, inject each fault in turn, drain."""

import asyncio
import itertools
import random
import signal
from time import monotonic as now

from tests.torture.ledger.book import Book
from tests.torture.ledger.bundles import BundleBook, BundleClients, BundleFaults
from tests.torture.ledger.clients import Clients
from tests.torture.ledger.faults import Faults
from tests.torture.ledger.jobs import JobBook, JobClients, JobPlaces
from tests.torture.ledger.members.accounts import MemberBook, MemberClients
from tests.torture.ledger.members.faults import MemberFaults
from tests.torture.ledger.members.group import Group
from tests.torture.ledger.paging import PagingBook, PagingClients, PagingFaults, PagingPlaces
from tests.torture.ledger.places import Places
from tests.torture.ledger.processes import reap
from tests.torture.ledger.site import Site
from tests.torture.ledger.waiting import Abort, until

_PLAIN = Places, Book, Clients, Faults
_JOBS = JobPlaces, JobBook, JobClients, Faults
_PAGING = PagingPlaces, PagingBook, PagingClients, PagingFaults
_BUNDLES = Places, BundleBook, BundleClients, BundleFaults
_MEMBERS = Places, MemberBook, MemberClients, MemberFaults


class Ledger:
    def __init__(self, opt):
        mode = _JOBS if opt.jobs else _PAGING if opt.pages else _BUNDLES if opt.bundles else _PLAIN
        places, book, clients, faults = _MEMBERS if opt.members else mode
        self.opt, self.book = opt, book(opt, places(opt))
        self.site = Group(opt) if opt.members else Site(opt)
        self.nodes, self.tasks = self.site.nodes, []
        self.clients = clients(opt, self.book, self.nodes)
        self.faults = faults(opt, self.book, self.clients, self.site)

    def spawn(self, *arguments):
        self.tasks.append(asyncio.create_task(self.clients.client(*arguments)))

    async def run(self):
        try:
            await self._run()
        finally:
            self.site.stop_relays()

    async def _run(self):
        opt, rng = self.opt, random.Random(self.opt.seed)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
        self.tasks.append(asyncio.create_task(reap(self.site.processes)))
        await self.site.start_redis()
        if self.site.cluster:
            self.book.places.spread_over(self.site.cluster)
        await self.faults.start_nodes()
        read = {queue: count for queue, count in self.book.places.consumers.items() if count}
        for queue, count in read.items():
            for n in range(count):
                self.spawn(f"{queue}{n}", n, self.clients.consume, queue)
        # A durable subscription is owed only what is sent after it is made.
        if not await until(lambda: self.clients.subscribed.issuperset(read), opt.patience):
            raise Abort("a SUBSCRIBE was never receipted")
        plan = self.faults.plan()
        for n in range(opt.producers):
            self.spawn(f"p{n}", n, self.clients.produce)
        self.tasks += map(asyncio.create_task, self.faults.watchers())
        end, last = now() + opt.seconds, -opt.within
        for count, fault in enumerate(itertools.cycle(plan)):
            await asyncio.sleep(rng.uniform(*self.faults.rest))
            if count >= len(plan) and now() > end:
                break
            last = await self.faults.inject(fault, rng.choice(self.nodes), rng)
        await asyncio.sleep(max(0, end - now()))
        await self.drain(last)

    async def drain(self, last):
        """`last` is when the last fault began."""
        opt = self.opt
        self.clients.producing = False
        for queue, count in self.book.places.consumers.items():
            if not count:
                self.spawn(queue, 0, self.clients.consume, queue)
        self.book.news_at = began = now()
        while now() < began + opt.patience:  # outlast the last fault's reclaim, then wait for quiet
            await asyncio.sleep(0.5)
            outstanding = any(self.book.missing().values()) or self.clients.unanswered()
            quiet = opt.within + 2 if outstanding else 1.5
            if now() > max(self.book.news_at + quiet, last + opt.within):
                break
        else:
            raise Abort(f"still delivering after {opt.patience} s of draining")
        await self.clients.inspect(self.site)
        for link in self.clients.unanswered():
            self.book.flag("hung", f"{len(link.waiting)} frames at {link.node.name}")
        for process in self.site.processes:
            if process.top.poll() is not None:
                self.book.flag("crashed", f"{process.name} exit {process.top.returncode}")
        for task in self.tasks:
            if task.done():
                raise Abort(f"a client of the checker failed: {task.exception()!r}")
