"""What was sent, receipted, delivered and acknowledged, and the verdict on it."""

import collections
import dataclasses
import os
import random
import zlib
from time import monotonic as now

CHECKS = ["lost", "stranded", "corrupt", "resurrected", "unflagged", "torn", "leaked", "late", "crashed"]


@dataclasses.dataclass(eq=False, slots=True)
class Entry:
    id: str
    queue: str
    checksum: tuple
    during: str  # the latest fault when it was sent
    released: bool = False  # SEND (or COMMIT) was written, so delivery is legitimate
    confirmed: bool = False
    deliveries: int = 0
    unflagged: int = 0
    acked: bool = False
    ack_confirmed: bool = False


class Book:
    def __init__(self, opt):
        self.opt, self.prefix = opt, f"/queue/ledger.{os.urandom(4).hex()}."
        self.entries, self.transactions = {}, []
        self.found, self.errors = collections.defaultdict(list), collections.Counter()
        self.owed, self.settled_at, self.news_at = set(), 0, 0
        self.fault = "start"

    def message(self, id, queue):
        rng = random.Random(f"{self.opt.seed}/{id}")
        body = rng.randbytes(rng.randrange(rng.choices((2, 256, 4096, 200_000), (2, 70, 27, 1))[0]))
        entry = self.entries[id] = Entry(id, queue, (len(body), zlib.crc32(body)), self.fault)
        return (
            entry,
            {
                "destination": self.prefix + queue,
                "persistent": "true",
                "ledger-id": id,
                "content-length": len(body),
            },
            body,
        )

    def settle(self, entry):
        if entry in self.owed:
            self.owed.remove(entry)
            self.settled_at = now()

    def flag(self, check, what):
        self.found[check].append(f"{what} ({self.fault})")

    def delivered(self, link, queue, headers, body):
        id = headers.get("ledger-id")
        entry = self.entries.get(id) or Entry(id, None, (), self.fault, released=True)
        if (entry.queue, entry.checksum) != (queue, (len(body), zlib.crc32(body))):
            self.flag("corrupt", id)
        if not entry.released:
            self.flag("leaked", id)
        if len(self.opt.node) > 1 and entry.deliveries and max(link.opened, now() - 2) < link.node.woke:
            self.flag("stale", id)
        else:
            if entry.ack_confirmed:
                self.flag("resurrected", id)
            if headers.get("redelivered") != "true":
                entry.unflagged += 1
                if entry.unflagged > 1:
                    self.flag("unflagged", id)
        entry.deliveries += 1
        self.news_at = now()
        self.settle(entry)
        ack = {"message-id": headers.get("message-id"), "subscription": "0"}
        link.held.append((entry, ack | {"id": headers["ack"]} if "ack" in headers else ack))

    def missing(self):
        entries = self.entries.values()
        return {
            "lost": [e for e in entries if e.confirmed and not e.deliveries],
            "stranded": [e for e in entries if e.confirmed and e.deliveries and not e.acked],
            "torn": [tx[0] for tx in self.transactions if len({bool(e.deliveries) for e in tx}) > 1],
        }

    def report(self, aborted):
        entries = self.entries.values()
        for check, gone in ({} if aborted else self.missing()).items():
            self.found[check] = [f"{e.id} (sent after {e.during})" for e in gone]
        confirmed = sum(e.confirmed for e in entries)
        print(
            f"sent {len(entries)}, confirmed {confirmed}, transactions {len(self.transactions)}, "
            f"ACKs receipted {sum(e.ack_confirmed for e in entries)}, "
            f"duplicates {sum(max(0, e.deliveries - 1) for e in entries)}"
        )
        for text, count in self.errors.most_common(5):
            print(f"  {count} x {text}")
        for check, items in self.found.items():
            if items:
                causes = collections.Counter(item[item.rindex("(") + 1 : -1] for item in items)
                print(f"  {check}: {dict(causes)}, first {items[0]}")
        if not aborted and not (confirmed and any(e.ack_confirmed for e in entries)):
            aborted = "no SEND or no ACK was receipted, so nothing was proved"
        holds = not aborted and not any(self.found[c] for c in CHECKS if c not in self.opt.allow)
        counts = " ".join(f"{check}={len(self.found[check])}" for check in CHECKS)
        print(
            f"ledger {'HOLDS' if holds else 'FAILS'}: seed={self.opt.seed} confirmed={confirmed} {counts}"
            + (f"; aborted: {aborted}" if aborted else "")
        )
        return holds
