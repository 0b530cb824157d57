"""What the commit script is given: steps, turned into JSON, keys and payloads."""

from collections.abc import Sequence
from typing import Any

import orjson

from broker.config import Policies
from broker.model.destination import Destination, Kind, stream_and_group, virtual_topic_of
from broker.model.fate import EXPIRED_REASON
from broker.model.route import spell_routes
from broker.store.keys import Keys, Place, tag_of
from frames import Version, escape_value

Op = dict[str, object]  # the arguments of one Lua step, with its name under "op"

# Work is weighed in bytes. This is what a step or a message costs beyond its payload.
OVERHEAD = 512


class Step:
    """Something to be done in Redis, all or nothing."""

    ticket = 0  # the number of the client's frame that asked for it
    weight = OVERHEAD
    # If its reply is lost it simply runs again, since no client was promised its outcome.
    repeatable = False
    # It runs even after an earlier step of its lane has failed, and may take several batches.
    cleanup = False
    # If it is refused it is tried again now and then, since nothing else would.
    insistent = False
    # In a cluster it may be stored, and then run by another node. See crossing.py.
    portable = False
    pins = ""  # a pending list that must not be requeued while the step is stored
    place: Place = None

    def parts(self, policies: Policies) -> list["Step"]:
        """Steps that each run in one slot, and together do all that it does."""
        return [self]

    def sequels(self, policies: Policies) -> list["Step"]:
        """Of a part: what it may or may not go on to do. In another slot, that goes by letter."""
        return []

    def seal(self, lease: str) -> None:
        """Called when it joins a batch, by which time every earlier batch has finished."""

    def encode(self, batch: "Batch") -> list[Op]:
        """May be called again for the same attempt, so it changes nothing but the batch."""
        return []

    def finish(self, results: Sequence[Any]) -> bool | None:
        """Takes a result for each op. Returns True to be run again."""
        return None

    def refused(self, reason: str) -> None:
        """Redis would not do it. Only for a step outside the lanes, which has nobody else to tell."""


class Batch:
    def __init__(self, keys: Keys, policies: Policies, slot: int, lease: str, *, full: str = "") -> None:
        self.names = keys
        self.slot = slot
        self.policies = policies
        self.lease = lease
        self.full = full  # why there is no room for more messages, whose payloads then need not travel
        self.grows = False  # it must not run in a Redis that has no room
        self.routed = False  # it must not run if the bindings have changed
        self.fed: set[Destination] = set()  # queues that it adds to
        self.keys = list(keys.common(slot).declared)
        self.keys.insert(1, keys.lease(slot, lease))
        self.units: list[Op] = []
        self._rules: dict[int, Op] = {}  # by the place of a queue's keys
        self._payloads: list[bytes] = []
        self._spans: dict[tuple[int, bool], tuple[list[bytes], Op]] = {}  # by the identity of a list
        self._places: dict[str | Destination, int] = {}

    def add(self, lane: int, step: Step) -> None:
        self.units.append({"lane": lane, "ops": step.encode(self), "cleanup": step.cleanup})

    def key(self, name: str) -> int:
        """Declare a key, and return its place in KEYS."""
        if not (place := self._places.get(name)):
            self.keys.append(name)
            place = self._places[name] = len(self.keys)
        return place

    def queue(self, queue: Destination) -> int | str:
        """Declare a queue's keys, and return the place of the first. See post.lua for a far queue."""
        if not (place := self._places.get(queue)):
            if (slot := self.names.slot_of(queue)) != self.slot:
                return f"{slot} {tag_of(queue)}"
            place = self._places[queue] = len(self.keys) + 1
            *keys, ranks = self.names.queue(queue)
            self.keys += [*keys, *ranks]
            if rules := self._rules_of(queue):
                self._rules[place] = rules
        return place

    def _rules_of(self, queue: Destination) -> Op:
        """What Lua knows as a queue's `policy`. Most queues have none."""
        policy = self.policies.of(queue)
        if queue.kind in (Kind.STREAM, Kind.GROUP):
            stream, group = stream_and_group(queue)
            rules: Op = {"stream": self.key(self.names.stream(stream)), "group": group}
            if not group:
                rules.update(keep_length=policy.max_length, keep_ms=policy.ttl_ms)
        elif queue.kind is Kind.SYSTEM:
            rules = {"system": True}
        elif policy.shapes_storage:
            buries = policy.overflow == "dead-letter" and policy.retry.dead_letters
            rules = {
                "name": str(queue),
                "ranked": policy.priority,
                "raw": policy.raw,
                "max_length": policy.max_length,
                "max_bytes": policy.max_bytes,
                "overflow": policy.overflow,
                "overflow_burial": buries
                and self.burial(queue, buries, "overflow: the queue was over its cap"),
                "caps_dead_letters": policy.caps_dead_letters,
                "ttl": policy.ttl_ms,
                "expire_after": policy.expire_after_ms,
            }
        else:
            rules = {}
        if topic := virtual_topic_of(queue):
            rules["routes"] = spell_routes([topic])
        return {name: value for name, value in rules.items() if value}

    def pending(self, queue: Destination, holder: str) -> int:
        return self.key(self.names.pending(queue, holder))

    def burial(self, origin: Destination, graveyard: Destination | None, reason: str) -> Op:
        """Where and how a queue's dead go. See Queue:give_up in fates.lua."""
        return {
            "queue": self.queue(graveyard) if graveyard else False,
            "origin": escape_value(str(origin), Version.V1_2),
            "path": origin.kind is not Kind.QUEUE and escape_value(origin.path, Version.V1_2),
            "reason": escape_value(reason, Version.V1_2),
            "persistent_only": reason == EXPIRED_REASON and self.policies.of(origin).drops_volatile_expired,
        }

    def feed(self, queue: Destination) -> int | str:
        """As `queue`, for an op that adds to it."""
        if isinstance(place := self.queue(queue), int):
            self.fed.add(queue)
        return place

    def payloads(self, items: list[bytes], *, stored: bool = True) -> Op:
        """Add items, and return the places in ARGV of the first and last. The same list travels once."""
        travels = not (stored and self.full)
        self.grows |= stored and travels
        if not (known := self._spans.get(identity := (id(items), travels))):
            first = len(self._payloads) + 2
            known = self._spans[identity] = items, {"first": first, "last": first + len(items) - 1}
            self._payloads += items if travels else ()
        return known[1]

    @property
    def size(self) -> int:
        return sum(map(len, self._payloads))

    def sent(self, first: int, last: int) -> list[bytes]:
        """The items at these places in ARGV."""
        return self._payloads[first - 2 : last - 1]

    def arguments(self, **header: object) -> list[bytes]:
        header.update(
            lease=self.lease,
            full=self.full or False,
            routed=self.routed,
            policies=self._rules,
            units=self.units,
        )
        return [orjson.dumps(header, option=orjson.OPT_NON_STR_KEYS), *self._payloads]
