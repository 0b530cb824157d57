"""One queue as this node consumes it: when to claim, for whom, and what to do with the answer."""

import asyncio
import math
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from itertools import groupby, islice
from operator import attrgetter
from time import monotonic

from broker.delivery.consumer.subscription import LEAST_CLAIM_LIMIT, Consumer
from broker.delivery.queues.matcher import Matcher
from broker.model import envelope
from broker.model.destination import Destination, Kind
from broker.model.envelope import Fresh
from broker.model.errors import ClientError, Code, Refused
from broker.model.timings import WAITS, observe_waits
from broker.store import (
    Claim,
    ClaimAnswer,
    CommitLoop,
    Look,
    PendingList,
    Portion,
    Take,
    Taker,
    Tracer,
    Want,
    read_seen,
)

# A claim names only as many consumers as it is likely to have messages for, chosen among a few more.
_GUESSED_DEPTH, _FEWEST_COMPARED, _MOST_TAKERS = 8, 16, 256
_ECHO_TIME = 0.002  # seconds
_PATIENCE = 0.1  # Messages are left for other nodes for so many seconds.
_SHORTEST_TURN_MS = 4  # A high max_rate is kept a few messages at a time.
# Messages that bypass the ready list cause no notice, and wildcard subscribers find queues by notices.
# It must be no longer than `Peers` waits for an answer, since it also ends the shortcut at a silent node.
_LONGEST_UNSEEN = 1  # seconds
_LOST = "Redis no longer knows this subscription; what it held may be delivered again"

_flags = attrgetter("flags")
_load = attrgetter("subscription.held")
_priority = attrgetter("subscription.options.priority")

Arrival = tuple[Consumer, PendingList, int, list[bytes], int]  # as `Consumer.receive` takes them


class FairShare:
    """What a node knows of, and has told, the other nodes that consume a queue. See lua/fair_share.lua."""

    def __init__(self, claim_again: Callable[[], None]) -> None:
        self.is_contested = False  # Other nodes consume the queue too.
        self.posted: Want | None = None  # Redis is known to have this.
        self.insist_at = -1  # The next claim takes the others' share, if `dispatched` is still this.
        self._claim_again = claim_again
        self._insistence: asyncio.TimerHandle | None = None

    def is_news(self, want: Want) -> bool:
        """Whether Redis has to be told. A lone node may go on seeming hungry, which harms nobody."""
        if (posted := self.posted) is None or want.exclusive != posted.exclusive:
            return True
        has_changed = bool(want.weight) != bool(posted.weight) or want.priority != posted.priority
        return has_changed and bool(want.weight or self.is_contested)

    def leave_their_share(self, dispatched: int) -> None:
        """Leaves messages for other nodes, but claims them if nobody has taken any a moment later."""

        def insist() -> None:
            self._insistence, self.insist_at = None, dispatched
            self._claim_again()

        if not self._insistence:
            self._insistence = asyncio.get_running_loop().call_later(_PATIENCE, insist)


class QueueDispatcher:
    """Plans this node's claims on one queue, and shares out what they bring.

    A consumer is *hungry* until it is found to have no credit. It is then *parked* until it has some again.
    """

    def __init__(
        self, queue: Destination, loop: CommitLoop, arrivals: deque[Arrival], tracer: Tracer
    ) -> None:
        self.queue = queue
        self.loop = loop
        self.consumers: dict[Consumer, partial[None]] = {}  # Each, oldest first, has what ends its parking.
        self.depth = 0  # This is as last heard.
        self.takers: list[Consumer] = []  # These are named in the claim in flight.
        self._arrivals = arrivals  # What is claimed waits here until the next batch has left.
        self._tracer = tracer
        self._hungry: OrderedDict[Consumer, None] = OrderedDict()  # The longest unserved is first.
        self._expected = 0  # There may be so many messages for this node that no claim has asked for.
        self._fair_share = FairShare(self.wake)
        self._matcher: Matcher | None = None  # Most queues never need one.
        self._exclusive: dict[Consumer, None] = {}  # The oldest is first.
        self._prioritised = self._selective = 0  # So many consumers have priorities, and selectors.
        self._acknowledging = 0  # So many consumers are not in `auto` mode.
        self._has_groups = False
        self._was_clear = False  # The last claim's answer said so.
        self._is_simple = False  # Its consumers are all alike, and Redis need not be told of them.
        self._claimed_at = self._unseen_until = -math.inf
        self._echo: asyncio.TimerHandle | None = None
        self._next_turn: asyncio.TimerHandle | None = None  # Until then, max_rate lets nothing be claimed.
        self._is_full = False  # Until it is woken, max_pending lets nothing be claimed.

    # Consumers

    def add(self, consumer: Consumer) -> None:
        if consumer not in self.consumers:
            self.consumers[consumer] = partial(self._resume, consumer)
            self._hungry[consumer] = None
            if consumer.subscription.options.exclusive:
                self._exclusive[consumer] = None
            if self._matcher:
                self._matcher.add(consumer)
            self._count(consumer, +1)

    def remove(self, consumer: Consumer) -> None:
        if self.consumers.pop(consumer, None):
            consumer.subscription.starved.pop(consumer, None)
            self._hungry.pop(consumer, None)
            self._exclusive.pop(consumer, None)
            if self._matcher:
                self._matcher.forget(consumer)
            self._count(consumer, -1)

    def _count(self, consumer: Consumer, change: int) -> None:
        self._prioritised += change * bool(consumer.subscription.options.priority)
        self._selective += change * bool(consumer.subscription.selector)
        self._acknowledging += change * (not consumer.subscription.auto)
        if self._matcher:
            self._matcher.serve_only(next(iter(self._exclusive), None))
            if not (self._selective or self._has_groups):
                self._matcher.stand_down()
        self._fair_share.posted, self._is_simple = None, False
        self.wake()

    def _park(self, consumer: Consumer) -> None:
        self._hungry.pop(consumer, None)
        consumer.subscription.starved[consumer] = self.consumers[consumer]

    def _resume(self, consumer: Consumer) -> None:
        if consumer in self.consumers:
            self._hungry[consumer] = None
            if self._matcher:
                self._matcher.resume(consumer)
            if self.depth and (self._selective or self._has_groups):  # Its answer may have freed a group.
                self._expected += 1
            if self._expected or not self._is_simple:
                self._schedule_if_useful()

    def _tiers(self) -> list[list[Consumer]]:
        """Returns the hungry consumers that may be served, highest priority first."""
        if self._exclusive:
            return [[owner]] if (owner := next(iter(self._exclusive))) in self._hungry else []
        if not self._prioritised:
            return [[*self._hungry]] if self._hungry else []
        return [[*tier] for _, tier in groupby(sorted(self._hungry, key=_priority, reverse=True), _priority)]

    def _want(self) -> Want:
        exclusive = next(iter(self._exclusive)).subscription.number if self._exclusive else 0
        matcher = self._matcher if self._selective else None
        insist_at = self._fair_share.insist_at
        if not (exclusive or self._prioritised):
            return Want(matcher.count_likely() if matcher else len(self._hungry), insist_at=insist_at)
        for tier in self._tiers():
            if weight := sum(map(matcher.is_likely, tier)) if matcher else len(tier):
                return Want(weight, _priority(tier[0]), exclusive, insist_at)
        return Want(weight=0, exclusive=exclusive, insist_at=insist_at)

    # When to claim

    def wake(self) -> None:
        """Has a claim made, since there may be messages that the node does not know of."""
        if self._echo:
            self._echo.cancel()
            self._echo = None
        self._expected, self._is_full = max(self._expected, _GUESSED_DEPTH), False
        self._schedule_if_useful()

    def notice(self) -> None:
        """Takes Redis's notice that the list has changed, which also follows this node's own claims.

        So a notice during or just after a claim waits a moment, for a later claim to make it needless.
        """
        if self._fair_share.is_contested or not (self.takers or monotonic() < self._claimed_at + _ECHO_TIME):
            self.wake()
        elif not self._echo:
            self._echo = asyncio.get_running_loop().call_later(_ECHO_TIME, self.wake)

    def _take_turn(self) -> None:
        self._next_turn = None
        self.wake()

    def review(self) -> None:
        """Forgets what was concluded from the queue's policy, since that may have changed."""
        if self._next_turn:
            self._next_turn.cancel()
        if self._matcher:
            self._matcher.start_afresh()
        self._take_turn()

    def _schedule_if_useful(self) -> None:
        may_serve = next(iter(self._exclusive)) in self._hungry if self._exclusive else self._hungry
        is_matching = self._matcher and self._matcher.has_work and (self._selective or self._has_groups)
        has_work = may_serve and not (self._next_turn or self._is_full) and (self._expected or is_matching)
        if has_work or (not self._is_simple and self.consumers and self._fair_share.is_news(self._want())):
            self.loop.schedule(self)

    # Delivering without a claim

    @property
    def is_clear(self) -> bool:
        """Whether the last claim found the queue empty and this node's alone, and nothing has changed."""
        if self._expected or self._echo or self._acknowledging:
            return False
        return self._was_clear and self._is_simple and monotonic() < self._unseen_until

    def pass_through(self, items: list[bytes]) -> int:
        """Writes new messages to the consumers that a claim would give them to. Returns how many it could."""
        if not self.is_clear:
            return 0
        envelopes, are_ordinary = envelope.unpack_all(Fresh(items))
        if not are_ordinary or any(map(_flags, envelopes)):
            return 0
        takers, done = [*islice(self._hungry, len(items))], 0
        for left, consumer in zip(range(len(takers), 0, -1), takers):
            subscription, share = consumer.subscription, math.ceil((len(items) - done) / left)
            if subscription.held or subscription.credit < share:  # What it holds is still to be written.
                break
            if not subscription.sink.try_to_write(self.queue, envelopes[done : done + share]):
                break
            if self._tracer.modes[self.queue]:
                self._tracer.note_passed(self.queue, items[done : done + share], consumer.pending.who)
            done += share
            consumer.was_used = True
            self._hungry.move_to_end(consumer)
        WAITS.observe(0, done)
        return done

    # Claiming

    def plan(self, arriving: int, most: int, size: int) -> Claim | None:
        self._expected += arriving
        takers: list[Taker] = []
        take = look = None
        may_claim = not (self._next_turn or self._is_full)
        if may_claim and (self._selective or self._has_groups):
            take, look = self._match(takers)
        elif may_claim and self._expected:
            self._name_takers(takers)
        if self._is_simple:
            want, must_post = Want(len(self._hungry)), False
        else:
            want, self._fair_share.insist_at = self._want(), -1
            must_post = bool(self.consumers) and self._fair_share.is_news(want)
        if not (takers or look or must_post):
            return None
        is_direct = monotonic() < self._unseen_until
        return Claim(want, must_post, takers, most, size, is_direct, take, look)

    def _name_takers(self, takers: list[Taker]) -> None:
        """Chooses the takers of a plain claim, which are the least loaded of those whose turn is near."""
        wanted = min(self._expected, _MOST_TAKERS)
        are_alike = not (self._exclusive or self._prioritised)
        while not takers and (tier := self._hungry if are_alike else next(iter(self._tiers()), [])):
            for consumer in sorted(islice(tier, max(_FEWEST_COMPARED, wanted)), key=_load)[:wanted]:
                subscription = consumer.subscription
                if credit := consumer.credit if consumer.claim_limit else subscription.credit:
                    subscription.reserved += credit
                    takers.append(Taker(consumer.pending, credit, subscription.room))
                    self.takers.append(consumer)
                    self._expected = 0
                else:
                    self._park(consumer)

    def _match(self, takers: list[Taker]) -> tuple[Take | None, Look | None]:
        """Plans a claim through the matcher: it takes what that has picked, and looks further."""
        if not self._matcher:
            self._matcher = Matcher(self.consumers, self._park)
            self._matcher.serve_only(next(iter(self._exclusive), None))
        counts, take = self._matcher.next_take() or ({}, None)
        for consumer, count in counts.items():
            consumer.subscription.reserved += count
            takers.append(Taker(consumer.pending, count, size=0))
        self.takers, changes, self._expected = [*counts], self._expected, 0
        return take, self._matcher.next_look(changes)

    def claimed(self, claim: Claim, answer: ClaimAnswer, portions: list[Portion]) -> None:
        wait_ms, self._was_clear = answer.wait_ms, answer.is_clear
        self.depth = answer.depth or int(wait_ms > 0 or answer.is_full)
        # A wake that came while the claim was in flight may be for a vacancy that the claim has not seen.
        self._is_full = answer.is_full and not self._expected
        if wait_ms > 0 and not self._next_turn:
            wait = max(wait_ms, _SHORTEST_TURN_MS) / 1000
            self._next_turn = asyncio.get_running_loop().call_later(wait, self._take_turn)
        takers, hungry = self.takers, self._hungry
        size_of = envelope.whole_size_of if answer.has_stubs else len
        for index, first, items in portions:
            consumer, size = takers[index], sum(map(size_of, items))
            consumer.was_used = True
            consumer.subscription.held += len(items)
            consumer.subscription.room -= size
            if consumer.claim_limit:
                consumer.claim_limit = max(LEAST_CLAIM_LIMIT, 2 * len(items))
            if consumer in hungry:
                hungry.move_to_end(consumer)
            self._arrivals.append((consumer, claim.takers[index].pending, first, items, size))
        if 0 in answer.portions:
            self._fail_lost_takers(claim, answer)
        self._return_credit(claim)

        if portions:
            if self.queue.kind is not Kind.SYSTEM:
                observe_waits(portions)
            self._claimed_at = monotonic()
            if not claim.direct:
                self._unseen_until = self._claimed_at + _LONGEST_UNSEEN
        if claim.take or claim.look:
            self._note_matched(claim, answer, takers)
        elif takers:
            self._expected += answer.share
            self._has_groups = self._has_groups or answer.met_group
            if answer.share < answer.depth:
                self._fair_share.leave_their_share(answer.dispatched)
        if answer.is_contested or answer.met_group or not self._is_simple:
            self._note_posted(claim, answer.is_contested)
        if self._expected or answer.seen or not self._is_simple:
            self._schedule_if_useful()

    def _fail_lost_takers(self, claim: Claim, answer: ClaimAnswer) -> None:
        for consumer, taker, portion in zip(self.takers, claim.takers, answer.portions, strict=True):
            # Redis cannot know a pending list whose Attach has been refused or put off.
            if portion == 0 and taker.pending.is_attached:
                consumer.fail(ClientError(_LOST, Code.REQUEUED))

    def _return_credit(self, claim: Claim) -> None:
        """Gives back the credit that a claim reserved, and parks the takers that have none even so."""
        takers, self.takers = self.takers, []
        for consumer, taker in zip(takers, claim.takers, strict=True):
            subscription = consumer.subscription
            subscription.reserved -= taker.most
            if subscription.starved:
                subscription.free(0, 0)
            if consumer in self._hungry and not subscription.credit:
                self._park(consumer)

    def _note_matched(self, claim: Claim, answer: ClaimAnswer, takers: list[Consumer]) -> None:
        assert self._matcher is not None
        if claim.take:
            self._matcher.note_taken(takers, answer.order or [])
        if claim.look:
            share = answer.share if answer.share < answer.depth else math.inf
            most = answer.depth + 1 if answer.wait_ms >= 0 else math.inf
            if self._matcher.choose(
                claim.look, read_seen(answer), share, most, is_alone=not answer.is_contested
            ):
                self._fair_share.leave_their_share(answer.dispatched)
        if self._has_groups and self._matcher.is_past_groups and not self._selective:
            self._matcher.stand_down()
            self._has_groups, self._expected = False, self._expected + answer.share

    def _note_posted(self, claim: Claim, contested: bool) -> None:
        """Notes what Redis now knows of the consumers, and whether the next claims can be simple."""
        fair_share = self._fair_share
        fair_share.is_contested = contested
        if claim.must_post or contested:
            fair_share.posted = claim.want
        is_special = contested or self._exclusive or self._prioritised or self._selective or self._has_groups
        self._is_simple = not is_special and fair_share.posted is not None and fair_share.posted.weight > 0

    def failed(self, claim: Claim, refusal: Refused | None) -> None:
        takers = self.takers
        self._return_credit(claim)
        self._fair_share.posted, self._is_simple = None, False
        if self._matcher:
            self._matcher.note_taken(takers, [])
            self._matcher.start_afresh()
        if refusal:
            for consumer in list(self.consumers):
                consumer.fail(refusal)
