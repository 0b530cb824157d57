"""The --bundles mode: bodies of all sizes, many of which are kept in the page store."""

import asyncio
import contextlib
import os
import signal
from pathlib import Path

from tests.support.backlog import bundles_in
from tests.torture.ledger.book import CHECKS, Book
from tests.torture.ledger.clients import Clients
from tests.torture.ledger.faults import Faults
from tests.torture.ledger.processes import listening, signal_all
from tests.torture.ledger.waiting import Abort, until

_KEYS = "hb:bundles*", "hb:stubs:*", "hb:abandoned*"
_TRIES = 200


class BundleBook(Book):
    checks = (*CHECKS, "littered")
    sizes = {2: 2, 256: 400, 4096: 150, 100_000: 440, 3_000_000: 4}  # noqa: RUF012

    def __init__(self, opt, places):
        super().__init__(opt, places)
        self.files_seen = set()

    def unproved(self):
        yield from super().unproved()
        if not self.files_seen:
            yield "no bundle was written"


class BundleClients(Clients):
    async def inspect(self, site):
        """Nodes delete a file some seconds after its last use."""

        def files():
            return [file.name for file in Path(self.opt.bundles).glob("*/*") if file.name != "identity"]

        await until(lambda: not files(), 2 * self.opt.within + 15)
        keys = [key for pattern in _KEYS for key in await asyncio.to_thread(site.keys, pattern)]
        for name in (*files(), *keys):
            self.book.flag("littered", name)


class BundleFaults(Faults):
    def _files(self):
        self.book.files_seen |= (files := {*bundles_in(Path(self.opt.bundles))})
        return files

    def _headings(self):
        """Each file with its first bytes, which change as one that was opened ahead gets its bundle."""
        found = set()
        for file in self._files():
            with contextlib.suppress(FileNotFoundError), file.open("rb") as opened:
                found.add((file, opened.read(64)))
        return found

    async def strike(self, fault, node, links, family, keys, rng):
        self._files()
        if fault != "torn-write":
            await super().strike(fault, node, links, family, keys, rng)
            return
        everyone = {process: process.family() for process in self.site.processes}
        stores = [pid for each in everyone.values() for pid, name in each.items() if name.startswith("redis")]
        for _ in range(_TRIES):
            # Redis cannot hear of a file that is begun after it has stopped, if it never goes on.
            signal_all(stores, signal.SIGSTOP)
            await asyncio.sleep(0.002)
            before = self._headings()
            await asyncio.sleep(0.03)
            if unheard_of := {file for file, _ in self._headings() - before}:
                break
            signal_all(stores, signal.SIGCONT)
            await asyncio.sleep(rng.uniform(0.01, 0.05))
        else:
            raise Abort("no file was begun while Redis was stopped")
        for process, members in everyone.items():
            signal_all([-process.top.pid, *members], signal.SIGKILL)
        await until(lambda: all(process.top.poll() is not None for process in everyone), 20)
        for file in unheard_of:
            with contextlib.suppress(FileNotFoundError):
                os.truncate(file, rng.randrange(file.stat().st_size + 1))
        await asyncio.sleep(self.opt.down)
        if self.store:
            await self.start_again(self.store)
            await until(lambda: listening(self.opt.host, self.store.port), self.opt.patience)
        for each in self.nodes:
            await self.start_again(each)
