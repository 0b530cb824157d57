"""Adds what a group promises to the ledger's accounts: short pauses, few repeats, and a silent minority."""

import asyncio
import bisect
import dataclasses
import json
import math
from pathlib import Path
from time import monotonic as now

from tests.torture.ledger.book import CHECKS, Book
from tests.torture.ledger.clients import Clients
from tests.torture.ledger.link import BROKEN, Link

_PULSE = 0.04  # Each member is sent a message so often, which is the precision of a pause.
_FIGURES = "figures.json"


@dataclasses.dataclass
class Outcome:
    """Has the figures of one fault."""

    fault: str
    pause: float  # This is the longest wait for a RECEIPT, in seconds.
    repeated: int
    whole: float  # So many seconds after the fault was over, the group could survive another.


class MemberBook(Book):
    checks = (*CHECKS, "left", "split", "ready", "slow", "repeated")

    def __init__(self, opt, places):
        super().__init__(opt, places)
        self.outcomes = []
        self.receipts = {}  # For each member, this has the times at which it receipted the pulse.
        self.holders = {}  # For each entry, this has the connection to which it was last delivered.
        self.repeats = []  # For each repeated delivery, this has the connection that had the one before.

    def delivered(self, link, queue, headers, body):
        super().delivered(link, queue, headers, body)
        entry, _ = link.held[-1]
        if entry in self.holders:
            self.repeats.append(self.holders[entry])
        self.holders[entry] = link

    def longest_pause(self, since, needed):
        """Returns the longest time from any moment until `needed` members had each given a RECEIPT."""
        end = now()

        def wait_from(moment):
            following = [
                times[index] if (index := bisect.bisect(times, moment)) < len(times) else end
                for times in self.receipts.values()
            ]
            return sorted(following)[needed - 1] - moment

        moments = [time for times in self.receipts.values() for time in times if time > since]
        return max(map(wait_from, [since, *moments]))

    def serving_since(self, moment):
        """Returns how many members have given a RECEIPT since then."""
        return sum(times[-1] > moment for times in self.receipts.values())

    def report(self, aborted):
        Path(self.opt.logs, _FIGURES).write_text(json.dumps([*map(dataclasses.asdict, self.outcomes)]))
        print_figures(self.outcomes)
        return super().report(aborted)


def read_figures(folder):
    """Returns the outcomes of the run that has its logs in this folder."""
    file = folder / _FIGURES
    return [Outcome(**each) for each in json.loads(file.read_text())] if file.exists() else []


def print_figures(outcomes):
    print(f"{'fault':20}{'times':>6}{'longest pause':>15}{'most repeated':>15}{'whole again':>13}")
    for fault in sorted({each.fault for each in outcomes}):
        own = [each for each in outcomes if each.fault == fault]
        print(
            f"{fault:20}{len(own):6}{max(each.pause for each in own):13.2f} s"
            f"{max(each.repeated for each in own):15}{max(each.whole for each in own):11.1f} s"
        )


class MemberClients(Clients):
    async def pulse(self, member):
        """Sends a steady trickle of messages to one member, and notes when each is receipted."""
        times = self.book.receipts[member] = [-math.inf]
        while True:
            link, writing = Link(member, member), None
            try:
                await link.open(self.opt)
                self.links.add(link)
                writing = asyncio.create_task(self._trickle(link))
                while True:
                    await self._await_receipt(link)
                    times.append(now())
            except BROKEN as error:
                if isinstance(error, ValueError):
                    self.book.errors[str(error)] += 1
            finally:
                self.links.discard(link)
                link.reset()
                if writing:
                    writing.cancel()
            await asyncio.sleep(_PULSE)

    async def _trickle(self, link):
        while self.producing:
            self._send_one(link)
            await asyncio.sleep(_PULSE)

    async def is_receipted(self, member):
        """Returns whether a new connection to the member gets a RECEIPT for a message within a second."""
        link = Link(member)
        try:
            async with asyncio.timeout(1):
                await link.open(self.opt)
                self._send_one(link)
                await self._await_receipt(link)
        except BROKEN:
            return False
        finally:
            link.reset()
        return True

    def _send_one(self, link):
        self._send(link, *self.book.message(f"{link.node.name}-{len(self.book.entries)}", "single"))

    async def _await_receipt(self, link):
        _, headers, _ = await link.read()
        for entry in link.waiting.pop(headers["receipt-id"]):
            entry.confirmed = True

    async def inspect(self, _site):
        """Finds messages that are stuck in a pending list, as one whose ACK got no RECEIPT could be."""
        for queue in self.book.places.queues:
            destination = self.book.places.destination(queue)
            if destination.startswith("/queue/") and (
                size := int((await self.statistics(destination))["size"])
            ):
                self.book.flag("left", f"{size} in {queue}")
