"""Injects one fault into a minority of the members, and checks what the group promises meanwhile."""

import asyncio
import contextlib
import datetime
import itertools
import random
import signal
from time import monotonic as now

from tests.torture.ledger.faults import Faults
from tests.torture.ledger.members.accounts import Outcome
from tests.torture.ledger.processes import signal_all
from tests.torture.ledger.waiting import Abort, until

# Each of these is a method of `Strike`, whose docstring describes it.
OF_MEMBERS = [
    "isolate-replica",
    "isolate-primary",
    "cut-between",
    "one-way",
    "flap",
    "kill-member",
    "kill-only-node",
    "kill-only-redis",
    "kill-only-sentinel",
    "freeze-member",
    "freeze-only-node",
    "wipe-disk",
    "old-disk",
    "fill-disk",
    "power-cut",
    "switchover",
    "term-primary",
]
_PLANNED = ("switchover", "term-primary")
# These are the promises, in seconds.
_PAUSE, _PLANNED_PAUSE, _SHUTDOWN_GRACE = 10, 1, 30


class MemberFaults(Faults):
    async def start_nodes(self):
        rng, began = random.Random(self.opt.seed), now()
        for member in rng.sample(self.nodes, len(self.nodes)):
            member.start()
            await asyncio.sleep(rng.uniform(0, 0.5))
        primary = await self.site.wait_until_whole()
        print(f"start: whole at {now() - began:.2f} s, with {primary.name} as the primary", flush=True)

    def watchers(self):
        return map(self.clients.pulse, self.nodes)

    def plan(self):
        """Deals from one shuffled pack after another, so that consecutive seeds cover the faults evenly."""
        faults, count = self.opt.faults, self.opt.draw or len(self.opt.faults)
        packs = (random.Random(number).sample(faults, len(faults)) for number in itertools.count())
        first = abs(self.opt.seed) % 1000 * count
        return [*itertools.islice(itertools.chain.from_iterable(packs), first, first + count)]

    async def inject(self, fault, _node, rng):
        book, group = self.book, self.site
        if "old-disk" in self.opt.faults:
            for member in self.nodes:
                member.copy_disk()
            await asyncio.sleep(0.5)  # The copies are old once more has been receipted.
        # How often a strike draws depends on timing, so it has a generator of its own.
        strike = Strike(fault, await group.wait_until_whole(), self, random.Random(rng.random()))
        if not await until(lambda: book.serving_since(now() - 0.5) == len(self.nodes), _PAUSE):
            raise Abort(f"a member says that it is ready and gives no RECEIPT, after {book.fault}")
        earlier = {*book.holders.values()} - self.clients.links  # What these held is an earlier fault's.
        exposed = [link for link in self.clients.links if link.held and link.node in strike.victims]
        book.fault, book.repeats = fault, []
        book.owed = {entry for link in exposed for entry, _ in link.held if entry.confirmed}
        for link in exposed:
            link.frozen = fault not in _PLANNED  # With no more ACKs, the broker owes us all of these.
        began, held = now(), len(book.owed)
        strike.say(f"{fault} of {strike.describe_victims()}")
        await getattr(strike, fault.replace("-", "_"))()
        over = now()
        for link in exposed:
            link.frozen = False
        primary = await group.wait_until_whole()
        whole = now()
        if not await until(lambda: book.serving_since(whole) == len(self.nodes), _PAUSE):
            raise Abort(f"a member says that it is ready and gives no RECEIPT, after {fault}")
        if not await until(lambda: not book.owed, self.opt.within):
            book.flag("late", f"{len(book.owed)} of {held} still out")
        pause = book.longest_pause(strike.began, strike.needed)
        outcome = Outcome(fault, pause, sum(link not in earlier for link in book.repeats), whole - over)
        self._judge(outcome, has_moved=primary is not strike.primary)
        strike.say(
            f"  paused {pause:.2f} s, repeated {outcome.repeated}, whole {outcome.whole:.1f} s later, "
            f"with {primary.name} as the primary"
        )
        for link in self.clients.links:
            if link.node is not link.home:  # This spreads the clients out again for the next fault.
                link.reset()
        return began

    def _judge(self, outcome, *, has_moved):
        is_planned = outcome.fault in _PLANNED
        self.book.outcomes.append(outcome)
        if outcome.pause > (_PLANNED_PAUSE if is_planned else _PAUSE):
            self.book.flag("slow", f"{outcome.pause:.2f} s")
        if is_planned and outcome.repeated:
            self.book.flag("repeated", f"{outcome.repeated} messages")
        if is_planned and not has_moved:
            raise Abort(f"{outcome.fault} did not move the primary")


class Strike:
    """Chooses the victims of one fault. Each fault's method returns when the fault is over."""

    def __init__(self, fault, primary, faults, rng):
        self.book, self.clients, self.group = faults.book, faults.clients, faults.site
        self.primary, self.rng, self.router = primary, rng, faults.site.router
        members = self.group.nodes
        replicas = rng.sample([each for each in members if each is not primary], len(members) - 1)
        takes_primary = fault in ("isolate-primary", *_PLANNED) or (
            fault != "isolate-replica" and rng.random() < 0.7
        )
        line = [primary, *replicas] if takes_primary else [*replicas, primary]
        count = 1 if fault in (*_PLANNED, "cut-between") else rng.randint(1, self.group.minority)
        count = len(members) if fault == "power-cut" else count
        self.victims, self.others = line[:count], line[count:]
        # The pause is timed from `began`, and lasts until so many members give RECEIPTs.
        self.began, self.needed = now(), len(members if fault in ("switchover", "power-cut") else self.others)

    def describe_victims(self):
        return ", ".join(each.name + " (primary)" * (each is self.primary) for each in self.victims)

    def say(self, text):
        """Prints with the time of day, by which the members' logs can be read beside it."""
        print(f"{datetime.datetime.now(datetime.UTC):%T.%f}"[:-3], text, flush=True)

    async def isolate_replica(self):
        """Cuts the victims off from the other members. Clients still reach them."""
        self._isolate()
        await self._watch_minority()
        self.router.heal()

    isolate_primary = isolate_replica

    async def cut_between(self):
        """Cuts the link between two members, each of which still reaches the rest."""
        one, other = self.victims[0], self.rng.choice(self.others)
        self.say(f"  from {other.name}{' (primary)' * (other is self.primary)}")
        self.router.drop([(one, other), (other, one)])
        await self._outlast()
        self.router.heal()

    async def one_way(self):
        """Drops what goes to the victims or what comes from them: every packet, or only their calls."""
        is_outward, only_calls = self.rng.random() < 0.5, self.rng.random() < 0.5
        self.say(f"  {'calls' if only_calls else 'packets'} {'from' if is_outward else 'to'} there are lost")
        sides = (self.victims, self.others) if is_outward else (self.others, self.victims)
        self.router.drop(itertools.product(*sides), only_calls=only_calls)
        await (self._outlast() if only_calls else self._watch_minority())
        self.router.heal()

    async def flap(self):
        """Cuts the victims off again and again, for longer in all than sends may pause.

        In half of the strikes no cut is long enough to start a failover, while TCP backs off further and
        further.
        """
        downs, ups = self.rng.choice([((0.2, 4), (0.1, 1.5)), ((1, 1.6), (0.2, 0.6))])
        while now() < self.began + _PAUSE + 2:
            down, up = self.rng.uniform(*downs), self.rng.uniform(*ups)
            self.say(f"  down for {down:.1f} s, and up for {up:.1f} s")
            self._isolate()
            await asyncio.sleep(down)
            self.router.heal()
            await asyncio.sleep(up)

    async def kill_member(self):
        """Kills all the victims' processes. Half the time the others hear nothing, as when a machine dies."""
        async with self._dead():
            pass

    async def wipe_disk(self):
        """Kills the victims, which come back with no data folder."""
        async with self._dead():
            for member in self.victims:
                member.disk.wipe()

    async def old_disk(self):
        """Kills the victims, which come back with a copy of their data folder from earlier in the run."""
        async with self._dead():
            for member in self.victims:
                member.disk.put_back(self.rng.choice(member.disk.copies))

    async def kill_only_node(self):
        """Kills the process that was started, and leaves its Redis and Sentinel to notice."""
        for member in self.victims:
            member.family()  # This remembers the children, which are about to be orphans.
            member.top.kill()
        await self._stay_down()
        await self._start_victims()

    async def kill_only_redis(self):
        """Kills the victims' Redis, which they must start again."""
        await self._kill_child(is_sentinel=False)

    async def kill_only_sentinel(self):
        """Kills the victims' Sentinel, which they must start again."""
        await self._kill_child(is_sentinel=True)

    async def freeze_member(self):
        """Stops all the victims' processes for a time."""
        await self._freeze([pid for member in self.victims for pid in member.family()])

    async def freeze_only_node(self):
        """Stops the victims' nodes for a time, while their Redis and Sentinel run."""
        await self._freeze([member.top.pid for member in self.victims])

    async def fill_disk(self):
        """Fills the victims' disks to the last byte, and keeps them full for a time."""
        disks = [member.disk for member in self.victims]
        for disk in disks:
            disk.shrink()
        outlasting = asyncio.create_task(self._outlast())
        while not outlasting.done():
            for disk in disks:
                disk.fill()
            await asyncio.wait([outlasting], timeout=0.05)
        for disk in disks:
            disk.make_room()

    async def power_cut(self):
        """Kills every process, and starts the members in any order. The last start begins the pause."""
        await self._kill_victims()
        for member in self.rng.sample(self.victims, len(self.victims)):
            await asyncio.sleep(self.rng.uniform(0, 1.5))
            member.start()
        self.began = now()

    async def switchover(self):
        """Runs `hoofbeat switchover` against any member."""
        await self.group.switch_over(self.rng.choice(self.group.nodes))

    async def term_primary(self):
        """Sends SIGTERM to the primary's member, and starts it again once it has stopped."""
        top = self.primary.top
        self.primary.family()  # This remembers the children, in case they are left behind.
        top.terminate()
        if not await until(lambda: top.poll() is not None, _SHUTDOWN_GRACE + 10):
            raise Abort(f"{self.primary.name} would not stop")
        self.say(f"  stopped after {now() - self.began:.1f} s")
        if top.returncode or self.primary.family():
            self.book.flag("crashed", f"exit {top.returncode}, leaving {[*self.primary.family().values()]}")
        await asyncio.sleep(self.rng.uniform(0, 2))
        self.primary.start()

    def _isolate(self):
        ways = [*itertools.product(self.victims, self.others)]
        self.router.drop(ways + [way[::-1] for way in ways])

    async def _watch_minority(self):
        """Lasts as `_outlast` does, and until the victims, which have just been cut off, fail /readyz."""
        outlasting = asyncio.create_task(self._outlast())
        await asyncio.gather(*(self._watch(member, outlasting) for member in self.victims))

    async def _watch(self, member, outlasting):
        cut_at, is_ready = now(), True
        while not outlasting.done() or (is_ready and now() < cut_at + _PAUSE):
            if await self.clients.is_receipted(member):
                self.book.flag("split", f"{member.name}, {now() - cut_at:.1f} s after it was cut off")
            status, _ = await member.get("/readyz")
            if status == 200 and not is_ready:
                self.book.flag("ready", f"{member.name} again, {now() - cut_at:.1f} s after it was cut off")
            if status != 200 and is_ready:
                self.say(f"  {member.name} fails /readyz after {now() - cut_at:.1f} s")
            is_ready = status == 200
            await asyncio.sleep(0.1)
        if is_ready:
            self.book.flag("ready", f"{member.name} still, {now() - cut_at:.1f} s after it was cut off")
        # A RECEIPT that was on its way at the cut has had a second to arrive.
        if (last := self.book.receipts[member][-1]) > cut_at + 1:
            self.book.flag("split", f"{member.name}, {last - cut_at:.1f} s after it was cut off")

    async def _outlast(self):
        """Waits until the rest have served for a time, so that the fault's end cannot be what mends them."""
        await asyncio.sleep(self.rng.uniform(4, 7))
        settled = now()
        await until(lambda: self.book.serving_since(settled) >= self.needed, 2 * _PAUSE)
        await asyncio.sleep(self.rng.uniform(0.2, 1))

    async def _stay_down(self):
        """Waits no time, so that no failover begins; or until one may be under way; or until it is over."""
        seconds = self.rng.choice([0, self.rng.uniform(0.5, 4), None])
        self.say("  until the rest serve" if seconds is None else f"  for {seconds:.1f} s")
        await (self._outlast() if seconds is None else asyncio.sleep(seconds))

    @contextlib.asynccontextmanager
    async def _dead(self):
        if self.rng.random() < 0.5:
            self.say("  in silence")
            self._isolate()
        await self._kill_victims()
        yield
        await self._stay_down()
        self.router.heal()
        await self._start_victims()

    async def _kill_victims(self):
        for number in signal.SIGSTOP, signal.SIGKILL:  # No process may live to act on the death of another.
            signal_all([pid for member in self.victims for pid in member.family()], number)
        if not await until(lambda: not any(member.family() for member in self.victims), _PAUSE):
            raise Abort("a process has outlived SIGKILL")

    async def _start_victims(self):
        await until(lambda: all(member.top.poll() is not None for member in self.victims), _PAUSE)
        for member in self.victims:
            member.start()

    async def _kill_child(self, *, is_sentinel):
        pids = [pid for member in self.victims for pid in member.child(is_sentinel=is_sentinel)]
        signal_all(pids, signal.SIGKILL)
        await asyncio.sleep(1)  # The members need a moment to see that the group is no longer whole.

    async def _freeze(self, pids):
        signal_all(pids, signal.SIGSTOP)
        await (self._outlast() if self.rng.random() < 0.7 else asyncio.sleep(self.rng.uniform(0.5, 4)))
        signal_all(pids, signal.SIGCONT)
        for member in self.victims:
            member.woke = now()
