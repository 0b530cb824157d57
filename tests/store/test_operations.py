"""The store's operations on a real Redis, with no STOMP session in between."""

import asyncio
import contextlib
import itertools
import random

import pytest
import uvloop

from broker.config import Policies, Settings
from broker.model import envelope
from broker.model.declaration import Declaration, Terms
from broker.model.destination import Destination, Kind
from broker.model.fate import CONSUME, REQUEUE, Cause, DeadLetter, Retry
from broker.model.job import JOBS, Job
from broker.model.message import Flag, Message, now_ms
from broker.model.schedule import Schedule
from broker.store import (
    Attach,
    Bar,
    Cancel,
    Choice,
    Claim,
    Declare,
    Dedupe,
    Dispose,
    Move,
    Once,
    Publish,
    Refused,
    Release,
    State,
    Store,
    Taker,
    Unavailable,
    Want,
    calls,
)
from broker.store.ops.batch import Batch
from tests.support.servers import Redis
from tests.support.stored import Stored

PLAIN, OTHER, DEAD, CAPPED, SHORT, SHEDDING, RANKED = (
    Destination(Kind.QUEUE, name)
    for name in ("plain", "other", "dead", "capped", "short", "shedding", "ranked")
)
POLICIES = [
    {"match": ">", "dead_letter_queue": "dead"},
    {"match": "capped", "max_bytes": 100},
    {"match": "short", "max_length": 2},
    {"match": "shedding", "max_bytes": 100, "overflow": "dead-letter", "dead_letter_queue": "dead"},
    {"match": "ranked", "priority": True},
]
REJECTED = DeadLetter(Cause.DEAD, "it was: rejected")
HOUR = 3_600_000
IDS = envelope.message_ids()


def pack(*bodies, **fields):
    return [envelope.pack(Message({}, body.encode(), **fields), next(IDS)) for body in bodies]


class Bystander:
    """An observer that has no consumers to tell."""

    def __getattr__(self, event):
        return lambda *arguments, **details: False


class Holder:
    """A pending list, and the claimant that fills it. `held` has each message's number, by its body."""

    def __init__(self, node, queue):
        self.queue, self.pending, self.held = queue, node.store.new_pending_list(queue), {}
        self._node, self._loop = node, node.store.loop_for(queue)
        node.perform(Attach(self.pending, lambda: 1))

    def ask(self, most, size=2**20):
        """Have the next batch claim."""
        self._claim = Claim(Want(1), False, [Taker(self.pending, most, size)], most, size, True, None, None)
        self._answer = self._node.loop.create_future()
        self._loop.schedule(self)

    def collect(self):
        envelopes = []
        for _, first, items in self._node.run(self._answer):
            for number, stored in enumerate(map(envelope.unpack, items), first):
                self.held[stored.body().decode()] = number
                envelopes.append(stored)
        return envelopes

    def claim(self, most=1000, size=2**20):
        self.ask(most, size)
        return self.collect()

    def plan(self, arriving, most, size):
        return self._claim

    def claimed(self, claim, answer, portions):
        self.answer = answer
        self._answer.set_result(portions)

    def failed(self, claim, refusal):
        self._answer.set_exception(AssertionError(f"the claim failed: {refusal}"))

    def record(self, lane, bodies, fate=CONSUME):
        lane.settle(self.pending, [self.held.pop(body) for body in bodies], fate, True)

    def settle(self, bodies, fate=CONSUME):
        with self._node.lane() as lane:
            self.record(lane, bodies, fate)

    def release(self):
        self._node.perform(Release(self.queue, self.pending.holder, len(self.pending)))

    def entries(self):
        """The bodies in Redis's list, oldest first, with None for a blank."""
        items = reversed(self._node.redis.lrange(self.pending.key, 0, -1))
        return [envelope.unpack(item).body().decode() if item else None for item in items]


class Node:
    """A started store. Its event loop runs only while a test waits for something."""

    def __init__(self, loop, redis):
        self.loop, self.redis, self._tasks = loop, redis.client, []
        self.run(self._start(redis.url))

    async def _start(self, url):
        settings = Settings(queues=POLICIES, lease="10m")
        self.store = Store(url, settings, Policies(settings.queues), self._spawn)
        await self.store.connect()
        await self.store.start(Bystander(), alone=True)

    def _spawn(self, work):
        self._tasks.append(self.loop.create_task(work))

    async def stop(self):
        for task in self._tasks:
            task.cancel()
        outcomes = await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.store.close()
        assert not [each for each in outcomes if isinstance(each, Exception)]

    def run(self, work):
        return self.loop.run_until_complete(asyncio.wait_for(work, 10))

    @contextlib.contextmanager
    def lane(self):
        """What the block records goes in one batch, which is awaited."""
        manager = self.store.internal_lane()
        yield self.run(manager.__aenter__())
        self.run(manager.__aexit__(None, None, None))

    def perform(self, *steps):
        self.run(self.store.perform(*steps))

    def send(self, queue, *bodies):
        """In a section."""
        with self.lane() as lane:
            lane.send(queue, pack(*bodies))

    def publish(self, queue, *bodies, delay=None, **fields):
        """As a step."""
        with self.lane() as lane:
            lane.publish(Publish(queue, {} if delay is None else {"delay": delay}), pack(*bodies, **fields))

    def holding(self, queue, *bodies):
        self.publish(queue, *bodies)
        holder = Holder(self, queue)
        assert len(holder.claim(len(bodies))) == len(bodies)
        return holder

    def total(self, slices):
        async def add_up():
            return sum([count async for count in slices])

        return self.run(add_up())

    def figures(self, queue):
        return self.run(self.store.catalogue.figures([queue]))[0]

    def depths(self, queue):
        figures = self.figures(queue)
        return figures.ready, figures.pending, figures.delayed

    def ready(self, queue):
        return Stored(self.redis).ready(str(queue))

    def until(self, condition):
        async def wait():
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(0.005)

        self.run(wait())


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis"), appendfsync="no") as redis:
        yield redis


@pytest.fixture
def node(redis):
    redis.client.flushall()
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        node = Node(runner.get_loop(), redis)
        yield node
        node.run(node.stop())


def bodies(envelopes):
    return [stored.body().decode() for stored in envelopes]


def numbered(count):
    return [str(number) for number in range(count)]


# Sections


def test_send_claim_and_settle(node):
    node.send(PLAIN, *"abc")
    holder = Holder(node, PLAIN)

    assert bodies(holder.claim(2)) == holder.entries() == ["a", "b"]
    assert (holder.answer.depth, holder.answer.dispatched, node.depths(PLAIN)) == (1, 2, (1, 2, 0))
    holder.settle("ab")

    assert (holder.entries(), node.ready(PLAIN)) == ([], ["c"])
    assert [*map(node.figures(PLAIN).total, ["enqueued", "dispatched", "acked"])] == [3, 2, 2]


def test_one_batch_settles_sends_and_claims_without_overtaking(node):
    holder = node.holding(PLAIN, "a")
    node.send(PLAIN, "b")
    serial = node.store.loop_for(PLAIN).lease.serial

    with node.lane() as lane:
        holder.record(lane, "a")
        lane.send(PLAIN, pack(*"cde"))
        holder.ask(3)

    assert bodies(holder.collect()) == holder.entries() == ["b", "c", "d"]
    assert node.ready(PLAIN) == ["e"]
    assert node.store.loop_for(PLAIN).lease.serial == serial + 1


def test_sections_and_steps_of_one_lane_keep_their_order(node):
    with node.lane() as lane:
        lane.send(PLAIN, pack("a"))
        lane.publish(Publish(PLAIN), pack("b"))
        lane.send(PLAIN, pack("c"))

    assert node.ready(PLAIN) == ["a", "b", "c"]


def test_a_claim_passes_its_size_by_one_message_at_most(node):
    node.send(PLAIN, *(letter * 1000 for letter in "abc"))

    assert bodies(Holder(node, PLAIN).claim(size=1500)) == ["a" * 1000, "b" * 1000]


def test_a_pause_or_a_bar_stops_claims_until_it_is_lifted(node):
    node.send(PLAIN, *"ab")
    holder, bar = Holder(node, PLAIN), node.store.new_pending_list(PLAIN)
    for stop, lift, body in [
        (calls.mark(PLAIN, "paused", True), calls.mark(PLAIN, "paused", False), "a"),
        (Bar(bar), Release(PLAIN, bar.holder, 0), "b"),
    ]:
        node.perform(stop)
        assert holder.claim() == []
        node.perform(lift)
        assert bodies(holder.claim(1)) == [body]


# Pending lists


def test_settling_out_of_order_leaves_blanks_until_the_oldest_goes(node):
    holder = node.holding(PLAIN, *"abcde")

    holder.settle("db")
    assert holder.entries() == ["a", None, "c", None, "e"]
    holder.settle("a")
    assert holder.entries() == ["c", None, "e"]
    holder.settle("ec")
    assert (holder.entries(), node.depths(PLAIN)) == ([], (0, 0, 0))


def test_blanks_are_squeezed_out_and_positions_stay_right(node):
    sent = numbered(200)
    holder = node.holding(PLAIN, *sent)

    holder.settle(body for body in sent if int(body) % 50)
    assert holder.entries() == ["0", "50", "100", "150"]
    holder.settle(["100"], REQUEUE)

    assert (holder.entries(), node.ready(PLAIN)) == (["0", "50", None, "150"], ["100"])


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_fates_takes_out_the_right_messages(node, seed):
    chance, fresh, dead = random.Random(seed), map(str, itertools.count(300)), []
    holder = node.holding(PLAIN, *numbered(300))
    while holder.held:
        with node.lane() as lane:
            for _ in range(chance.randint(1, 3)):
                chosen = chance.sample([*holder.held], min(len(holder.held), chance.randint(1, 15)))
                fate = chance.choice([CONSUME, CONSUME, REJECTED])
                dead += chosen if fate is REJECTED else []
                if chosen:
                    holder.record(lane, chosen, fate)
            if holder.held:
                lane.send(PLAIN, pack(next(fresh)))
            holder.ask(1)
        holder.collect()
        assert [*filter(None, holder.entries())] == [*holder.held]

    assert sorted(node.ready(DEAD)) == sorted(dead)
    assert node.depths(PLAIN) == (0, 0, 0)


def test_requeued_messages_go_to_the_front_in_their_first_order(node):
    holder = node.holding(PLAIN, *"abcd")
    node.send(PLAIN, "e")

    holder.settle("dac", REQUEUE)

    again = holder.claim()
    assert bodies(again) == ["a", "c", "d", "e"]
    assert [(each.deliveries, each.nacks) for each in again] == [(1, 0), (1, 0), (1, 0), (0, 0)]


def test_a_requeued_message_keeps_its_priority(node):
    node.publish(RANKED, "low", priority=1)
    holder = Holder(node, RANKED)
    holder.claim()
    node.publish(RANKED, "lower", priority=0)
    node.publish(RANKED, "low too", priority=1)
    node.publish(RANKED, "high", priority=9)

    holder.settle(["low"], REQUEUE)

    assert bodies(holder.claim()) == ["high", "low", "low too", "lower"]


def test_a_retry_waits_and_then_goes_to_the_front(node):
    holder = node.holding(PLAIN, "soon", "late")
    node.send(PLAIN, "behind")

    holder.settle(["late"], Retry(HOUR))
    holder.settle(["soon"], Retry(20))
    node.until(lambda: len(node.ready(PLAIN)) == 2)

    again = holder.claim()
    assert [(each.body(), each.deliveries, each.nacks) for each in again] == [
        (b"soon", 1, 1),
        (b"behind", 0, 0),
    ]
    assert (node.depths(PLAIN), node.figures(PLAIN).total("retried")) == ((0, 2, 1), 2)


def test_a_dead_letter_keeps_its_id_and_says_where_it_came_from(node):
    node.send(PLAIN, "kept", "dropped")
    holder = Holder(node, PLAIN)
    original, _ = holder.claim()

    holder.settle(["dropped"], DeadLetter(Cause.EXPIRED, "too old"))
    holder.settle(["kept"], REJECTED)

    (dead,) = Holder(node, DEAD).claim()
    assert (dead.id, dead.body()) == (original.id, b"kept")
    assert dead.headers()["original-destination"] == "/queue/plain"
    assert dead.headers()["dlqDeliveryFailureCause"] == "it was: rejected"
    figures = node.figures(PLAIN)
    assert (figures.total("dead_lettered"), figures.total("expired"), figures.pending) == (1, 1, 0)


def test_dispose_finds_a_message_by_value_and_counts_once(node):
    node.send(PLAIN, *"abc")
    holder = Holder(node, PLAIN)
    _, b, c = holder.claim()

    node.perform(*(Dispose(holder.pending, b.item, fires=True) for _ in range(2)))
    node.perform(Dispose(holder.pending, c.item, *pack("instead"), {"delay": HOUR}))

    assert (holder.entries(), node.depths(PLAIN), node.figures(PLAIN).total("acked")) == (["a"], (0, 1, 1), 1)


def send_version(node, body):
    """Sends a message with the replace-id that all such have."""
    item = envelope.pack(Message({"replace-id": "k"}, body.encode(), flags=Flag.REPLACEABLE), next(IDS))
    with node.lane() as lane:
        lane.publish(Publish(PLAIN), [item])


@pytest.mark.parametrize("is_put_off", [False, True], ids=["consumed", "put off"])
def test_dispose_forgets_that_a_replace_id_is_held(node, is_put_off):
    send_version(node, "only")
    (held,) = (holder := Holder(node, PLAIN)).claim()

    node.perform(
        Dispose(
            holder.pending, held.item, held.item if is_put_off else b"", {"delay": HOUR}, fires=not is_put_off
        )
    )

    assert (node.redis.keys("hb:held:*"), node.depths(PLAIN)) == ([], (0, 0, is_put_off))


def hourly_job(body, step=0, period=HOUR, message_id=None):
    schedule, due = Schedule(period=period, repeat=-1), now_ms() + HOUR
    job = Job([PLAIN], schedule, due, 0, False, 0, "k", step=step)
    return job.wrap(Message({}, body.encode()), message_id or next(IDS))


def register(node, item, delay):
    with node.lane() as lane:
        lane.publish(Publish(JOBS, {"delay": delay, "keeps_turn": True}), [item])


@pytest.mark.parametrize(
    ("way", "period", "step"),
    [
        ("fires", HOUR, 8),
        ("is put off", HOUR, 7),
        ("is requeued", HOUR, 7),
        ("is requeued", 2 * HOUR, 0),
        ("is cancelled", HOUR, 0),
    ],
)
def test_a_job_that_is_held_hands_its_turn_to_one_with_its_schedule(node, way, period, step):
    with node.lane() as lane:
        lane.publish(Publish(JOBS), [hourly_job("old", step=7)])
    (old,) = (holder := Holder(node, JOBS)).claim()
    if way == "is cancelled":
        node.perform(Cancel(PLAIN, "k", next(IDS), 0, list, None, lambda found: None))
    register(node, hourly_job("new", period=period), HOUR)

    if way == "is requeued":
        node.perform(Release(JOBS, holder.pending.holder, 1))
    else:
        instead = hourly_job("old", step=7 + (way == "fires"), message_id=old.id)
        node.perform(Dispose(holder.pending, old.item, instead, {"delay": HOUR}, fires=way == "fires"))

    if not (waiting := node.redis.zrange("hb:delayed:{~system/scheduler}", 0, -1, withscores=True)):
        waiting = [(bytes(16) + node.redis.lindex("hb:queue:{~system/scheduler}", 0), 0)]  # It was due.
    ((member, due),) = waiting
    heir = envelope.unpack(member[16:])
    assert (heir.body(), Job.of(heir).step, sum(node.depths(JOBS))) == (b"new", step, 1)
    assert due <= now_ms() + HOUR + 1


def test_a_job_that_was_replaced_while_it_was_held_is_neither_fired_nor_put_off(node):
    send_version(node, "old")
    (old,) = (holder := Holder(node, PLAIN)).claim()
    send_version(node, "new")

    with pytest.raises(Refused, match="replaced"):
        node.perform(Dispose(holder.pending, old.item, fires=True))
    node.perform(Dispose(holder.pending, old.item, old.item, {"delay": HOUR}))

    assert (node.ready(PLAIN), node.depths(PLAIN)) == (["new"], (1, 0, 0))
    assert (node.figures(PLAIN).total("replaced"), node.redis.keys("hb:held:*")) == (1, [])


@pytest.mark.parametrize("count", [5, 3000], ids=["one slice", "several slices"])
def test_release_returns_all_but_the_blanks_in_order(node, count):
    sent = numbered(count)
    holder = node.holding(PLAIN, *sent)
    holder.settle([sent.pop(3), sent.pop(1)])
    node.send(PLAIN, "behind")

    holder.release()
    holder.release()

    assert node.ready(PLAIN) == [*sent, "behind"]
    figures = node.figures(PLAIN)
    assert (figures.total("returned"), figures.pending, figures.consumers) == (count - 2, 0, 0)
    assert (holder.claim(), holder.answer.portions) == ([], [0])


def test_a_settle_is_refused_if_the_list_is_not_as_the_node_believes(node):
    holder = node.holding(PLAIN, *"abc")
    node.redis.rpop(holder.pending.key)

    with pytest.raises(Refused, match="no longer has the messages"):
        holder.settle("a")

    assert holder.entries() == ["b", "c"]


# Caps


def assert_holds_bytes(node, queue, size):
    """The count in Redis is right without being weighed again, and the cap of 100 goes by it."""
    figures = node.figures(queue)
    assert (figures.total("bytes"), figures.total("bytes_cover")) == (size, figures.ready + figures.delayed)
    assert_has_room(node, queue, 100 - size)


def assert_has_room(node, queue, room):
    with pytest.raises(Refused, match="max_bytes is 100"):
        node.publish(queue, "x" * (room + 1))
    node.publish(queue, "x" * room)


@pytest.mark.parametrize(
    ("fate", "size"), [(CONSUME, 20), (REJECTED, 20), (REQUEUE, 50), (Retry(HOUR), 50)], ids=str
)
def test_only_what_waits_counts_towards_max_bytes(node, fate, size):
    holder = node.holding(CAPPED, "a" * 30)
    node.publish(CAPPED, "b" * 20)

    holder.settle(["a" * 30], fate)

    assert_holds_bytes(node, CAPPED, size)


def test_bytes_are_counted_again_on_release(node):
    holder = node.holding(CAPPED, "a" * 30, "b" * 20, "c" * 5)
    holder.settle(["b" * 20])

    holder.release()

    assert_holds_bytes(node, CAPPED, 35)


def test_bytes_are_counted_once_when_a_delay_ends(node):
    node.publish(CAPPED, "a" * 30, delay=10)
    node.until(lambda: node.ready(CAPPED))

    assert_holds_bytes(node, CAPPED, 30)


def test_expiry_frees_bytes(node):
    node.publish(CAPPED, "a" * 20)
    node.publish(CAPPED, "b" * 30, expires=1)
    node.until(lambda: len(node.ready(CAPPED)) == 1)

    assert node.figures(CAPPED).total("expired") == 1
    assert_holds_bytes(node, CAPPED, 20)


@pytest.mark.parametrize("to", [None, OTHER], ids=["remove", "move"])
@pytest.mark.parametrize("state", [State.READY, State.DELAYED])
def test_relocating_frees_bytes(node, state, to):
    node.publish(CAPPED, "a" * 5, "b" * 30, "c" * 20, delay=HOUR if state is State.DELAYED else None)

    def decide(stored):
        return Move(to) if stored.body_size == 30 else None

    assert node.total(node.store.editor.relocate(CAPPED, [state], Choice(decide))) == 1

    assert (node.ready(OTHER), node.figures(CAPPED).pending) == (["b" * 30] if to else [], 0)
    assert_holds_bytes(node, CAPPED, 25)


def test_a_purge_ends_well_though_the_emptied_queue_has_gone_meanwhile(node):
    node.send(PLAIN, *"abc")
    editor = node.store.editor
    slices = editor.purge(PLAIN)
    assert node.run(anext(slices)) == 3

    assert node.run(editor.delete(PLAIN, {}))

    assert node.total(slices) == 0


def test_a_purge_frees_all_bytes(node):
    node.publish(CAPPED, "a" * 30)
    node.publish(CAPPED, "b" * 20, delay=HOUR)

    assert node.total(node.store.editor.purge(CAPPED)) == 2

    assert_holds_bytes(node, CAPPED, 0)


def test_a_cap_notices_what_other_programs_push_and_pop(node):
    node.publish(CAPPED, "a" * 60, "b" * 10, "c" * 10)
    node.redis.rpop("hb:queue:{capped}", 2)
    node.redis.lpush("hb:queue:{capped}", "d" * 5)

    assert_has_room(node, CAPPED, 85)


def test_overflow_dead_letters_just_enough_of_the_oldest(node):
    node.publish(SHEDDING, "a" * 10, "b" * 40, "c" * 40)

    node.publish(SHEDDING, "d" * 60)

    assert (node.ready(DEAD), node.ready(SHEDDING)) == (["a" * 10, "b" * 40], ["c" * 40, "d" * 60])
    figures = node.figures(SHEDDING)
    assert (figures.total("bytes"), figures.total("dead_lettered"), figures.pending) == (100, 2, 0)


def test_a_declared_length_binds_sections_too(node):
    node.perform(Declare(PLAIN, Declaration(Terms(max_length=2))))

    node.send(PLAIN, *"abc")

    assert (node.ready(PLAIN), node.figures(PLAIN).total("dropped")) == (["b", "c"], 1)


# Refusals


def queues_keys(node):
    return {key: node.redis.dump(key) for key in node.redis.scan_iter("hb:*:{*") if b":meta:" not in key}


def test_a_refused_atomic_step_leaves_nothing(node):
    holder = node.holding(PLAIN, "held")
    node.publish(SHORT, "a")
    before = queues_keys(node), [node.figures(queue) for queue in (PLAIN, OTHER, SHORT)]

    def transact():
        with node.lane() as lane, lane.atomic():
            holder.record(lane, ["held"])
            with lane.atomic(lambda steps: Once(OTHER, Dedupe(["id"], HOUR, print), [0], steps)):
                lane.send(OTHER, pack("new"))
            lane.publish(Publish(SHORT), pack("fits"))
            lane.publish(Publish(SHORT, {"delay": HOUR}), pack("does not"))

    with pytest.raises(Refused, match="max_length is 2"):
        transact()

    assert (queues_keys(node), [node.figures(queue) for queue in (PLAIN, OTHER, SHORT)]) == before


def test_a_refusal_keeps_what_came_before_and_skips_all_after_but_clean_up(node):
    holder = node.holding(PLAIN, "held")
    node.redis.set("hb:queue:{dead}", "not a list")

    def record():
        with node.lane() as lane:
            lane.send(OTHER, pack("before"))
            lane.send(DEAD, pack("refused"))
            lane.send(OTHER, pack("after"))
            lane.add(Release(PLAIN, holder.pending.holder, 1))

    with pytest.raises(Refused, match=r"hb:queue:\{dead\}"):
        record()

    assert (node.ready(OTHER), node.ready(PLAIN)) == (["before"], ["held"])


@pytest.fixture
def batches(monkeypatch):
    """Each batch as it is made, and again whenever Redis has turned it back."""
    made, make_sections = [], Batch.make_sections
    monkeypatch.setattr(
        Batch, "make_sections", lambda batch, *more: made.append(batch) or make_sections(batch, *more)
    )
    return made


@pytest.mark.parametrize("sends", [0, 1])
@pytest.mark.parametrize(("acked", "left"), [("abc", []), ("ab", ["c"]), ("b", ["a", None, "c"])])
def test_plain_work_is_not_turned_back(node, batches, sends, acked, left):
    holders = [node.holding(queue, *"abc") for queue in (PLAIN, PLAIN, OTHER)]
    batches.clear()

    with node.lane() as lane:
        for holder in holders:
            holder.record(lane, acked)
        for _ in range(sends):
            lane.send(PLAIN, pack("new"))

    assert [len(batch.acks) for batch in batches if batch.acks] == [3]
    assert not [unit for batch in batches for unit in batch.units if unit["ops"][0]["op"] == "settle"]
    assert [holder.entries() for holder in holders] == [left] * 3
    assert node.figures(PLAIN).total("acked") == 2 * len(acked)


def test_a_bunch_of_senders_is_split_between_two_batches_and_keeps_its_order(node, batches):
    async def send(body):
        async with node.store.internal_lane() as lane:
            lane.send(PLAIN, pack(body))

    async def send_all():
        await asyncio.gather(*map(send, bodies))

    bodies = [str(number) for number in range(40)]
    node.run(send_all())

    first, second = (len(batch.sends[PLAIN]) for batch in batches if batch.sends)
    assert abs(first - second) < 10
    assert node.ready(PLAIN) == bodies


def test_a_refused_section_fails_only_its_own_lane(node):
    node.redis.set("hb:queue:{dead}", "not a list")

    async def send(queue):
        async with node.store.internal_lane() as lane:
            lane.send(queue, pack("a"))

    async def together():
        return await asyncio.gather(*map(send, [PLAIN, DEAD, OTHER]), return_exceptions=True)

    assert [*map(type, node.run(together()))] == [type(None), Refused, type(None)]
    assert node.ready(PLAIN) == node.ready(OTHER) == ["a"]


def test_once_skips_a_repeat(node):
    repeats = []
    for body, dedupe_id in [("a", "1"), ("b", "1"), ("c", "2")]:
        step = Publish(PLAIN)
        step.items += pack(body)
        node.perform(Once(PLAIN, Dedupe([dedupe_id], HOUR, repeats.append), [body], [step]))

    assert (node.ready(PLAIN), repeats) == (["a", "c"], ["b"])


# The fence


def test_the_serial_number_rises_only_with_a_change(node):
    node.send(PLAIN, "a")
    lease = node.store.loop_for(PLAIN).lease
    serial = lease.serial

    node.figures(PLAIN)
    assert lease.serial == serial
    node.send(PLAIN, "b")
    assert lease.serial == int(node.redis.hget(lease.key, "serial")) == serial + 1


@pytest.mark.parametrize("mishap", ["Redis forgot a batch", "a batch arrived late", "the lease was revoked"])
def test_a_fenced_batch_does_nothing_and_the_node_starts_afresh(node, mishap):
    holder = node.holding(PLAIN, "held")
    lease = node.store.loop_for(PLAIN).lease
    old = lease.id

    def record():
        with node.lane() as lane:
            holder.record(lane, ["held"])
            lane.send(PLAIN, pack("fenced"))
            if mishap == "the lease was revoked":
                node.redis.sadd("hb:lapsed", old)
                node.redis.hdel("hb:nodes", old)
            else:
                node.redis.hincrby(lease.key, "serial", -1 if mishap == "Redis forgot a batch" else 1)

    with pytest.raises(Unavailable, match="lease has lapsed"):
        record()

    node.until(lambda: node.ready(PLAIN))
    node.send(PLAIN, "later")
    assert node.store.lease() != old
    assert (node.ready(PLAIN), node.figures(PLAIN).total("acked")) == (["held", "later"], 0)
