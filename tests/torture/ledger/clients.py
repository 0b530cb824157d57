"""The producers and consumers that keep the queues busy."""

import asyncio
import itertools
import random
from time import monotonic as now

from tests.torture.ledger.link import BROKEN, Link

QUEUES = {"single": "client-individual", "batch": "client", "backlog": "client-individual"}


class Clients:
    def __init__(self, opt, book, nodes):
        self.opt, self.book, self.nodes = opt, book, nodes
        self.links, self.producing = set(), True

    async def client(self, name, first, writer, queue=None):
        """Run `writer` and a reader on one connection after another: home node first, then the others."""
        rng = random.Random(f"{self.opt.seed}/{name}")
        ids = (f"{name}-{n}" for n in itertools.count())
        turn, nodes = first, self.nodes
        while True:  # until the run ends
            link, writing = Link(nodes[turn % len(nodes)], nodes[first % len(nodes)]), None
            turn += 1
            try:
                await link.open(self.opt)
                self.links.add(link)
                turn = first
                if queue:
                    link.send(
                        "SUBSCRIBE",
                        {
                            "id": "0",
                            "destination": self.book.prefix + queue,
                            "ack": QUEUES[queue],
                            "prefetch-count": 200,
                            "activemq.prefetchSize": 200,
                        },
                    )
                writing = asyncio.create_task(writer(link, rng, queue or ids))
                while True:
                    command, headers, body = await link.read()
                    if command == "MESSAGE":
                        self.book.delivered(link, queue, headers, body)
                    for entry in link.waiting.pop(headers.get("receipt-id"), ()):
                        setattr(entry, "ack_confirmed" if queue else "confirmed", True)
            except BROKEN as error:
                if isinstance(error, ValueError):
                    self.book.errors[str(error)] += 1
            finally:
                self.links.discard(link)
                link.reset()
                if writing:
                    writing.cancel()
            await asyncio.sleep(0.1)

    async def produce(self, link, rng, ids):
        due = now()
        while self.producing:
            await asyncio.sleep(max(0, due - now()))
            if len(link.waiting) >= self.opt.window:
                due = now() + 0.002
                continue
            if self.opt.transactions and rng.random() < 0.2:
                tx, batch = {"transaction": next(ids)}, []
                link.send("BEGIN", tx)
                for queue in ("single", "batch") * rng.randint(1, 3):
                    entry, headers, body = self.book.message(next(ids), queue)
                    link.send("SEND", headers | tx, body)
                    batch.append(entry)
                due += len(batch) * self.opt.producers / self.opt.rate
                if rng.random() < 0.1:
                    link.send("ABORT", tx)
                    continue
                await asyncio.sleep(0.001)  # lets a fault land on an open transaction
                self.book.transactions.append(batch)
                link.send("COMMIT", tx, vouches=batch)
            else:
                entry, headers, body = self.book.message(next(ids), rng.choices(list(QUEUES), (9, 9, 2))[0])
                link.send("SEND", headers, body, vouches=(batch := [entry]))
                due += self.opt.producers / self.opt.rate
            for entry in batch:
                entry.released = True

    async def acknowledge(self, link, rng, queue):
        while True:
            await asyncio.sleep(rng.uniform(0.01, 0.05) if self.producing else 0.002)
            if link.frozen or not link.held or link.writer.is_closing():
                continue
            if QUEUES[queue] != "client":
                rng.shuffle(link.held)
            count = max(1, int(len(link.held) * rng.uniform(0.3, 0.9))) if self.producing else len(link.held)
            ready, link.held = link.held[:count], link.held[count:]
            for group in [ready] if QUEUES[queue] == "client" else [[item] for item in ready]:
                entries = [entry for entry, _ in group]
                link.send("ACK", group[-1][1], vouches=entries)
                for entry in entries:
                    entry.acked = True
                    self.book.settle(entry)
