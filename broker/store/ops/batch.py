"""What the commit script is given: sections and units, turned into JSON, keys and payloads."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from broker.config import Policies
from broker.config.policy import Policy
from broker.model.dead_letter_route import IN_TRANSIT, ROUTE_HEADER, DeadLetterRoute
from broker.model.destination import Destination, Kind, stream_and_group, virtual_topic_of
from broker.model.envelope import Fresh, any_replaces, expiring_by, sender_of, whole_size_of
from broker.model.fate import OVERFLOW, Cause, DeadLetter
from broker.model.message import DEFAULT_PRIORITY
from broker.store.bundles import Bundle
from broker.store.keys import Keys, Place, tag_of
from broker.store.meters import Meters
from broker.store.ops.claims import Claim, Portion, encode_look
from broker.store.ops.dedupe import Dedupe, digest
from broker.store.ops.pending import PendingList, Removal
from broker.store.ops.routes import Route, spell_routes
from broker.store.records import ClaimAnswer
from broker.store.script import POLICY_FIELDS
from broker.store.tracing import Tracing
from frames import Version, escape_value

Op = dict[str, object]  # The arguments of one Lua op, with its name under "op".

MEMORY_IS_FULL = "Redis is full (maxmemory), so the message was not stored; consumers can still drain it"
OVERHEAD = (
    512  # The cost of work is counted in bytes. This is what a step or a message costs beyond its payload.
)

# A field of `Policy` reaches Lua because some script reads it, so a new rule needs no entry here.
_SENT = [field.name for field in dataclasses.fields(Policy) if field.name in POLICY_FIELDS]


class Step:
    """Something to be done in Redis, all or nothing. It travels as one unit."""

    frame = 0  # This is the number of the client's frame that asked for it.
    cost = OVERHEAD
    repeatable = False  # If its reply is lost it simply runs again, since no client was promised its outcome.
    cleanup = False  # It runs even if an earlier step of its lane failed, and may take several batches.
    retries_if_refused = False  # If it is refused it is tried again now and then, since nothing else would.
    can_be_prepared = False  # In a cluster it may be stored, and then run by another node. See two_phase.py.
    # If it is recorded among steps that are all or nothing, it runs before them, alone.
    precedes_atomic = False
    pins = ""  # This pending list must not be requeued while the step is in a prepared part.
    place: Place = None

    def absorb(self, later: "Step") -> bool:
        """Takes on the work of the step that would follow it, if that is of its kind.

        Returns whether it did.
        """
        return False

    def split(self, policies: Policies) -> list["Step"]:
        """Returns steps that each run in one slot, and together do all that this one does."""
        return [self]

    def follow_ups(self, policies: Policies) -> list["Step"]:
        """Returns what the step may go on to do. In another slot, that goes through an outbox."""
        return []

    def may_redefine(self, policies: Policies) -> bool:
        """Whether it may change a queue's definition, in which case what follows needs a batch of its own."""
        return False

    def instead(self) -> "list[Step] | None":
        """Returns steps to try in its place now that Redis has refused it, or None to fail its lane."""
        return None

    def freeze(self, lease: str) -> None:
        """Fixes whatever depends on earlier batches. Those are over when the step joins a batch."""

    def encode(self, batch: "Batch") -> list[Op]:
        """Returns the step's ops. It may be called again for one attempt, so it changes only the batch."""
        return []

    def finish(self, results: Sequence[Any]) -> bool | None:
        """Takes a result for each op. Returns True to be run again."""
        return None


class Batch:
    """The arguments of one call of the commit script, as they are built up. See lua/commit.lua."""

    def __init__(
        self,
        keys: Keys,
        policies: Policies,
        meters: Meters,
        tracing: Tracing,
        slot: int,
        lease: str,
        bundle: Bundle,
        full: str = "",
    ) -> None:
        self.names = keys
        self.slot = slot
        self.policies = policies
        self.meters = meters
        self.tracing = tracing
        self.lease = lease
        self.bundle = bundle
        self.full = full  # If no message may be stored, this says why, and their payloads need not travel.
        self.grows = False  # It must not run in a Redis that has no room.
        self.request: dict[str, Any] = {"lease": lease}  # See lua/commit.lua.
        self.keys = [*keys.declared(slot, lease)]
        self.payloads: list[bytes] = []
        self.copied = 0  # It stores so many bytes beyond the first copy of each payload.
        # This is the plain work of all its lanes, by queue.
        self.sends: dict[Destination, list[bytes]] = {}
        self.unusual: set[Destination] = set()  # Some of the sends to these have flags or an expiry.
        self.dedupes: dict[Destination, Dedupe] = {}
        self.sent_by: dict[Destination, dict[bytes, int]] = {}  # It has sizes, if any user has a quota.
        self.acks: dict[PendingList, list[int]] = {}
        self.needs_units = False  # Some of that work has turned out not to be plain.
        self.removals: list[tuple[PendingList, Removal]] = []  # The ACKs come to these.
        self.sections: dict[Destination, dict[str, Any]] = {}
        self._sections_at = 0  # Their payloads begin here in ARGV.
        # This is all other work.
        self.units: list[Op] = []
        self.fed: set[Destination] = set()  # Units add to these queues and streams.
        # Each list of payloads that has been added is here, by its identity and whether it travels.
        self._spans: dict[tuple[int, bool], tuple[list[bytes], Op]] = {}
        self._places: dict[str | Destination, int] = {}
        self.named: dict[Destination, int] = {}  # These are named outside sections, at these places.
        self._named_by_unit: list[int] = []

    # Sections

    def _charges_for(self, sizes: Mapping[bytes, int]) -> Op:
        """Returns the `charges` of work that stores so many bytes from each sender, if any has a quota."""
        charges = (self.meters.sender_charge(sender, size, self.slot) for sender, size in sizes.items())
        return {"charges": found} if (found := [*filter(None, charges)]) else {}

    def sender_terms(self, items: list[bytes]) -> Op:
        """Returns the `charges` of an op that stores these envelopes, if their sender has a quota."""
        return self._charges_for({sender_of(items[0]): sum(map(len, items))}) if self.meters.quotas else {}

    def make_sections(self, passed: Mapping[Destination, int]) -> None:
        """Turns the sends and ACKs into sections, once all the lanes have added theirs.

        `passed` counts the messages of each queue that have gone straight to consumers.
        """
        sections, payloads, keys = self.sections, self.payloads, self.keys
        self._sections_at = len(payloads) + 2
        for queue, items in self.sends.items():
            first = len(payloads) + 2
            payloads += items
            section = sections[queue] = {
                "queue": self._declare(queue),
                "first": first,
                "last": len(payloads) + 1,
            }
            if queue in self.unusual:
                section.update(is_unusual=True, replaces=any_replaces(items))
            if queue in self.dedupes:
                section["dedupe"] = self.dedupe_terms(queue, self.dedupes[queue])
            if queue in self.sent_by:
                section |= self._charges_for(self.sent_by[queue])
            self.grows = True
        for pending, numbers in self.acks.items():
            section = sections.get(pending.queue) or self._new_section(pending.queue)
            keys.append(pending.key)
            self.removals.append((pending, removal := pending.plan(numbers)))
            terms = removal if isinstance(removal, int) else self.removal(removal)
            acks = len(keys), pending.holder, len(pending.numbers), terms  # These are a SectionAcks' fields.
            section.setdefault("acks", []).extend(acks)
        for queue, count in passed.items():
            (sections.get(queue) or self._new_section(queue))["passed"] = count

    def removal(self, removal: Op) -> Op:
        """Returns a removal as Lua takes it. Its groups travel as a payload, since they may be any bytes."""
        if not isinstance(groups := removal.get("groups"), bytes):
            return removal
        self.payloads.append(groups)
        return removal | {"groups": len(self.payloads) + 1}

    def _new_section(self, queue: Destination) -> dict[str, Any]:
        section = self.sections[queue] = {"queue": self._declare(queue)}
        return section

    def add_claim(self, queue: Destination, claim: Claim) -> None:
        """Adds a claim to its queue's section. Claims are answered in the order of `sections`."""
        keys, holders = self.keys, []
        takers: list[int] = []
        for taker in claim.takers:
            keys.append(taker.pending.key)
            holders.append(taker.pending.holder)
            takers += len(keys), taker.most, taker.size  # These are the fields of a ClaimTaker.
        op = {
            "want": [*claim.want],
            "post": claim.must_post,
            "holders": holders,
            "takers": takers,
            "count": claim.most,
            "size": claim.size,
            "direct": claim.direct,
        }
        if claim.take:
            op["take"] = claim.take._asdict() | {"heads": len(self.payloads) + 2}
            self.payloads += claim.take.heads
        if claim.look:
            op["look"] = encode_look(claim.look)
        (self.sections.get(queue) or self._new_section(queue))["claim"] = op

    def read_portions(self, claim: Claim, answer: ClaimAnswer) -> list[Portion]:
        """Returns what a claim has moved, and adds that to the node's pictures of the pending lists."""
        order, has_stubs, frees_memory = answer.order, answer.has_stubs, answer.frees_memory
        # Takers may share a pending list, and their messages have to be numbered as Redis has them.
        runs = _in_order(order, answer.portions) if order else enumerate(answer.portions)
        portions: list[Portion] = []
        for taker, items in runs:
            if not items:
                continue
            if type(span := items[0]) is list and len(items) == 1 and span[0] >= self._sections_at:
                items = Fresh(self._spelt_out(span))
            elif list in (types := set(map(type, items))):
                are_fresh = bytes not in types and min(items)[0] >= self._sections_at
                items = [item for each in items for item in self._spelt_out(each)]
                items = Fresh(items) if are_fresh else items
            pending = claim.takers[taker].pending
            if has_stubs:
                pending.size_beside_redis += sum(map(whole_size_of, items)) - sum(map(len, items))
                items = self.bundle.with_bodies(items)
            portions.append((taker, pending.added, items))
            if order:
                pending.note_groups(items)
            pending.numbers += range(pending.added, pending.added + len(items))
            pending.added += len(items)
            pending.acks_free_memory = frees_memory
        return portions

    def _spelt_out(self, entry: bytes | list[int]) -> list[bytes]:
        """Returns the items of an entry in a portion.

        The batch's own payloads come as a span of ARGV, followed by the expiry that a policy has given them.
        """
        if isinstance(entry, bytes):
            return [entry]
        items = self.payloads[entry[0] - 2 : entry[1] - 1]
        return expiring_by(items, entry[2]) if len(entry) > 2 else items

    # Units

    def add(self, lane: int, step: Step) -> None:
        named = self._named_by_unit = []
        self.units.append({"lane": lane, "ops": step.encode(self), "queues": named})
        self._named_by_unit = []
        self.request.update(
            units=self.units, full=self.full or False, lacks_memory=self.full == MEMORY_IS_FULL
        )

    def key(self, name: str) -> int:
        """Declares a key, and returns its place in KEYS."""
        if not (place := self._places.get(name)):
            self.keys.append(name.encode())
            place = self._places[name] = len(self.keys)
        return place

    def queue(self, queue: Destination) -> int | str:
        """Names a queue in an op.

        Returns the place of its first key, or for one in another slot its far name.
        """
        if not (place := self.named.get(queue)):
            if self.names.slot_of(queue) != self.slot:
                return self.far(queue)
            place = self.named[queue] = self._declare(queue)
            self.request.setdefault("other_queues", []).append(place)
        self._named_by_unit.append(place)
        return place

    def far(self, queue: Destination) -> str:
        """Returns the name by which an op reaches a queue through an outbox. See lua/outbox.lua."""
        return f"{self.names.slot_of(queue)} {tag_of(queue)}"

    def _declare(self, queue: Destination) -> int:
        """Adds a queue's keys and its policy, unless they are there already.

        Returns the place of the first key.
        """
        if not (place := self._places.get(queue)):
            place = self._places[queue] = len(self.keys) + 1
            self.keys += self.names.queue(queue)
            if mode := self.tracing[queue]:
                self.request.setdefault("traced", {})[str(place)] = mode
            if rules := _rules_for_script(queue, policy := self.policies.of(queue)):
                self.request.setdefault("policies", {})[str(place)] = rules | self._further_keys(
                    queue, policy
                )
        return place

    def _further_keys(self, queue: Destination, policy: Policy) -> Op:
        """Returns the parts of a policy that depend on the batch, such as the places of further keys."""
        places: Op = {}
        if policy.priority:
            ready = self.names.queue(queue).ready
            self.keys += [b"%b:%d" % (ready, each) for each in range(10) if each != DEFAULT_PRIORITY]
        if queue.kind in (Kind.STREAM, Kind.GROUP):
            places["stream"] = self.key(self.names.stream(stream_and_group(queue)[0]))
        if policy.budgets:
            places["budget_charges"] = self.meters.budget_charges(policy.budgets, self.slot)
        if policy.has_alias:
            places["alias"] = self.queue(Destination(Kind.QUEUE, queue.name))
        if policy.is_alias:
            places["stands_for"] = self.queue(Destination(Kind.STREAM, queue.name))
        if policy.overflow_goes_to:
            places["overflow_rule"] = self.dead_letter_rule(queue, OVERFLOW)
        return places

    def dead_letter_rule(self, origin: Destination, fate: DeadLetter) -> Op:
        """Says where and how a queue's dead letters go. See `give_up` in lua/admission.lua."""
        policy = self.policies.of(origin)
        if fate is OVERFLOW:
            target = policy.overflow_goes_to
        elif fate.cause is Cause.EXPIRED:
            target = policy.expired_go_to
        else:  # A message that fails in a dead-letter queue has nowhere further to go.
            target = policy.retry.dead_letters or origin
        is_unattended, headers = fate is OVERFLOW or fate.cause is Cause.EXPIRED, {}
        if target and (exchange := policy.dead_letter_exchange):
            route = DeadLetterRoute(origin, exchange, policy.dead_letter_routing_key, target, is_unattended)
            target, headers = IN_TRANSIT, {ROUTE_HEADER: escape_value(route.spell(), Version.V1_2)}
        if not target:
            place: int | str | bool = False
        elif self.policies.of(target).overflow_goes_to:
            # Clients can declare a chain or a circle of such queues, which one script must not follow round.
            place = self.far(target)
        else:
            place = self.queue(target)
        return {
            "queue": place,
            "origin": escape_value(str(origin), Version.V1_2),
            "path": origin.kind is not Kind.QUEUE and escape_value(origin.path, Version.V1_2),
            "reason": escape_value(fate.reason, Version.V1_2),
            "is_declared": policy.declares_dead_letters and not headers,
            "is_unattended": is_unattended,
            "headers": headers or False,
            "persistent_only": fate.cause is Cause.EXPIRED and policy.drops_volatile_expired,
        }

    def dedupe_terms(self, destination: Destination, dedupe: Dedupe) -> Op:
        """Says which ids a destination is to check and remember. See lua/dedupe.lua."""
        if self.policies.of(destination).is_alias:  # The ids are the stream's, by whichever name they come.
            destination = Destination(Kind.STREAM, destination.name)
        self.grows |= not self.full
        return {
            "seen": self.key(self.names.seen(destination) + (":capped" if dedupe.most else "")),
            "name": str(destination),
            "ids": [digest(each) if each else False for each in dedupe.ids],
            "window": dedupe.window_ms,
            "most": dedupe.most or False,
        }

    def feed(self, queue: Destination) -> int | str:
        """Names a queue as `queue` does, for an op that adds to it."""
        if isinstance(place := self.queue(queue), int):
            self.fed.add(queue)
        return place

    def with_stubs(self, queue: Destination, items: list[bytes]) -> list[bytes]:
        """Returns envelopes as they are to be stored in a queue, which is with stubs for the large ones."""
        if max(map(len, items)) <= self.bundle.large_size or self.names.slot_of(queue) != self.slot:
            return items
        return self.bundle.stubs_for(items) if takes_stubs(queue, self.policies) else items

    def span(
        self,
        items: list[bytes],
        to: Destination | None = None,
        *,
        stored: bool = True,
        on_allowance: bool = False,
    ) -> Op:
        """Adds payloads, and returns the places in ARGV of the first and last. The same list travels once.

        If they are envelopes that go `to` a queue, large bodies may be left out.
        """
        travels = not (stored and self.full) or (on_allowance and self.full == MEMORY_IS_FULL)
        self.grows |= stored and not self.full
        if to and travels:
            items = self.with_stubs(to, items)
        if not (known := self._spans.get(identity := (id(items), travels))):
            first = len(self.payloads) + 2
            known = self._spans[identity] = items, {"first": first, "last": first + len(items) - 1}
            self.payloads += items if travels else ()
        elif stored and travels:
            self.copied += sum(map(len, items))
        return known[1]


def takes_stubs(queue: Destination, policies: Policies) -> bool:
    """Whether a queue's messages may be stubs. The broker's own chores and other programs read the rest."""
    policy = policies.of(queue)
    return not (queue.kind in (Kind.STREAM, Kind.SYSTEM) or policy.raw or policy.is_alias)


def _in_order(order: list[int], moved: list[Any]) -> list[tuple[int, list[bytes]]]:
    """Cuts the takers' portions into runs, in the order of taking. `order` counts takers from 1."""
    rest = [iter(items or ()) for items in moved]
    return [(taker - 1, [next(rest[taker - 1]) for _ in run]) for taker, run in itertools.groupby(order)]


@lru_cache(maxsize=8192)
def _rules_for_script(queue: Destination, policy: Policy) -> dict[str, object]:
    """Returns what Lua knows as `queue.policy`, apart from the places of further keys, which `Batch` adds.

    Whatever is 0, empty or false is left out. So a plain queue has no rules at all, and takes the quick path.
    """
    rules = {name: getattr(policy, name) for name in _SENT}
    rules["system"] = queue.kind is Kind.SYSTEM
    if topic := virtual_topic_of(queue):
        rules["routes"] = spell_routes([Route(topic)])
    if queue.kind is Kind.GROUP:
        rules["group"] = stream_and_group(queue)[1]
    rules = {name: rule for name, rule in rules.items() if rule}
    if rules or queue.kind not in (Kind.QUEUE, Kind.DURABLE):
        rules["name"] = str(queue)
    return rules
