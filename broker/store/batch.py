"""What the commit script is given: steps, turned into JSON, keys and payloads."""

import json
from collections.abc import Sequence
from typing import Any

from broker.model.destination import Destination
from broker.store.keys import Keys
from broker.store.link import Argument

Op = dict[str, object]  # the arguments of one Lua step, with its name under "op"

# Work is weighed in bytes. This is what a step or a message costs beyond its payload.
OVERHEAD = 512

_to_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, check_circular=False).encode


class Step:
    """Something to be done in Redis, all or nothing."""

    ticket = 0  # the number of the client's frame that asked for it
    weight = OVERHEAD
    # If its reply is lost it simply runs again, since no client was promised its outcome.
    repeatable = False
    # It runs even after an earlier step of its lane has failed, and may take several batches.
    cleanup = False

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
    def __init__(self, keys: Keys, lease: str, *, full: bool = False) -> None:
        self.names = keys
        self.lease = lease
        self.full = full  # Redis has no room, so payloads need not travel
        self.grows = False  # it must not run in a Redis that has no room
        self.fed: set[Destination] = set()  # queues that it adds to
        # In the order that batch.lua expects.
        self.keys = [keys.nodes, keys.lease(lease), keys.lapsed, keys.queues, keys.due]
        self.units: list[Op] = []
        self._payloads: list[bytes] = []
        self._places: dict[str | Destination, int] = {}

    def add(self, lane: int, step: Step) -> None:
        self.units.append({"lane": lane, "ops": step.encode(self), "cleanup": step.cleanup})

    def key(self, name: str) -> int:
        """Declare a key, and return its place in KEYS."""
        if name not in self._places:
            self.keys.append(name)
            self._places[name] = len(self.keys)
        return self._places[name]

    def queue(self, queue: Destination) -> int:
        """Declare a queue's keys, and return the place of the first."""
        if queue not in self._places:
            self._places[queue] = len(self.keys) + 1
            self.keys += self.names.queue(queue)
        return self._places[queue]

    def payloads(self, items: list[bytes]) -> tuple[int, int]:
        """Add items that are to be stored, and return the places in ARGV of the first and last."""
        first = len(self._payloads) + 2
        if not self.full:
            self.grows = True
            self._payloads += items
        return first, first + len(items) - 1

    def arguments(self, **header: object) -> list[Argument]:
        header.update(lease=self.lease, full=self.full, units=self.units)
        return [_to_json(header), *self._payloads]
