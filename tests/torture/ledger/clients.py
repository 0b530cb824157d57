"""The producers and consumers that keep the queues busy."""

import asyncio
import itertools
import random
from time import monotonic as now

from tests.support.wire import Frame, map_entries
from tests.torture.ledger.link import BROKEN, Link
from tests.torture.ledger.places import CUMULATIVE
from tests.torture.ledger.waiting import Abort

# How often a producer chooses each destination, without transactions and with them.
_PLAIN_MIX = {"single": 9, "batch": 9, "backlog": 2}
_FULL_MIX = {**_PLAIN_MIX, "inbox": 5, "rejects": 4, "news": 4}


class Clients:
    def __init__(self, opt, book, nodes):
        self.opt, self.book, self.nodes = opt, book, nodes
        self.links, self.producing = set(), True
        self.subscribed = set()  # the queues for which a SUBSCRIBE has been receipted
        self._mix = _FULL_MIX if opt.transactions else _PLAIN_MIX

    def unanswered(self):
        return [link for link in self.links if link.waiting]

    async def inspect(self, _site):
        """Ask the broker, after the drain, whatever deliveries cannot show. Here they show everything."""

    async def statistics(self, destination):
        link, replies = Link(self.nodes[0]), "/temp-queue/statistics"
        question = destination.replace("/queue/", "/queue/ActiveMQ.Statistics.Destination.")
        try:
            await link.open(self.opt)
            link.send("SUBSCRIBE", {"id": "0", "destination": replies})
            link.send("SEND", {"destination": question, "reply-to": replies})
            command, headers, body = await asyncio.wait_for(link.read(), self.opt.within)
        except BROKEN as error:
            raise Abort(f"no statistics came for {destination}: {error!r}") from error
        finally:
            link.reset()
        return map_entries(Frame(command, headers, [], body))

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
                    link.send("SUBSCRIBE", self.book.places.subscription(queue, rng), vouches=[])
                writing = asyncio.create_task(writer(link, rng, queue or ids))
                while True:
                    command, headers, body = await link.read()
                    if command == "MESSAGE":
                        self.book.delivered(link, queue, headers, body)
                    elif queue:
                        self.subscribed.add(queue)
                    for entry in link.waiting.pop(headers.get("receipt-id"), ()):
                        setattr(entry, "ack_confirmed" if entry.queue == queue else "confirmed", True)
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
            count = await self._send_next(link, rng, ids)
            due += count * self.opt.producers / self.opt.rate

    async def _send_next(self, link, rng, ids):
        """Send a message or a transaction, and return how many messages that counts as."""
        if not (self.opt.transactions and rng.random() < 0.2):
            [to] = rng.choices(list(self._mix), self._mix.values())
            self._send(link, *self.book.message(next(ids), to))
            return 1
        tx, batch = {"transaction": next(ids)}, []
        link.send("BEGIN", tx)
        for to in ("single", "batch") * rng.randint(1, 3) + ("news",) * (rng.random() < 0.2):
            entries, headers, body = self.book.message(next(ids), to)
            link.send("SEND", headers | tx, body)
            batch += entries
        if rng.random() < 0.1:
            link.send("ABORT", tx)
            return len(batch)
        await asyncio.sleep(0.001)  # lets a fault land on an open transaction
        self.book.transactions.append(batch)
        link.send("COMMIT", tx, vouches=batch)
        for entry in batch:
            entry.released = True
        return len(batch)

    def _send(self, link, entries, headers, body):
        link.send("SEND", headers, body, vouches=entries)
        for entry in entries:
            entry.released = True

    async def consume(self, link, rng, queue):
        settle = {"inbox": self._forward, "rejects": self._reject}.get(queue, self._acknowledge)
        while True:
            await asyncio.sleep(rng.uniform(0.01, 0.05) if self.producing else 0.002)
            if link.frozen or not link.held or link.writer.is_closing():
                continue
            if queue not in CUMULATIVE:
                rng.shuffle(link.held)
            count = max(1, int(len(link.held) * rng.uniform(0.3, 0.9))) if self.producing else len(link.held)
            ready, link.held = link.held[:count], link.held[count:]
            while ready:
                size = len(ready) if queue in CUMULATIVE else rng.randint(1, 3) if queue == "inbox" else 1
                group, ready = ready[:size], ready[size:]
                settle(link, rng, group)

    def _acknowledge(self, link, _rng, group):
        entries = [entry for entry, _ in group]
        link.send("ACK", group[-1][1], vouches=entries)
        self.book.acknowledged(entries)

    def _reject(self, link, _rng, group):
        [(entry, naming)] = group
        link.send("NACK", naming | {"requeue": "false"}, vouches=[entry, *entry.sequels])
        for letter in entry.sequels:
            letter.released = True
        self.book.acknowledged([entry])

    def _forward(self, link, rng, group):
        """Each try sends a message with an id of its own, so the book can tell which tries took effect."""
        tx, copies = {"transaction": f"{group[0][0].id}/{len(group[0][0].sequels)}"}, []
        link.send("BEGIN", tx)
        for entry, naming in group:
            [copy], headers, body = self.book.message(f"{entry.id}/{len(entry.sequels)}", "outbox")
            entry.sequels += (copy,)
            copies.append(copy)
            for frame in rng.sample([("ACK", naming | tx), ("SEND", headers | tx, body)], 2):
                link.send(*frame)
        if rng.random() < 0.1:
            link.send("ABORT", tx)
            link.held += group
            return
        entries = [entry for entry, _ in group]
        self.book.transactions.append(copies)
        link.send("COMMIT", tx, vouches=entries + copies)
        for copy in copies:
            copy.released = True
        self.book.acknowledged(entries)
