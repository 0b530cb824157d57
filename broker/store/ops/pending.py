"""The node's picture of a pending list.

A pending list has one writer, so the node knows where each message is. Settling in order trims the
list. Settling out of order leaves blanks, which are squeezed out once they outnumber the messages.
"""

import itertools
from bisect import bisect_left
from collections.abc import Iterable
from typing import Any

from broker.model import envelope
from broker.model.destination import Destination
from broker.model.envelope import FLAGS_AT
from broker.model.events import Who
from broker.model.message import Flag

Removal = int | dict[str, Any]  # A number is how many of the oldest go. lua/pending.lua explains the fields.

_BLANKS_TOLERATED = 64
_holder_numbers = itertools.count(1)


class PendingList:
    """What one connection holds from one queue, under one lease. Its messages are numbered as they come."""

    def __init__(self, queue: Destination, lease: str, key_prefix: str, who: Who | None = None) -> None:
        self.queue = queue
        self.who = who
        self.lease = lease
        self.holder = f"{lease}.{next(_holder_numbers)}"
        self.key = (key_prefix + self.holder).encode()
        self.is_attached = False  # Redis has registered it.
        self.acks_free_memory = True  # The last claim said so. See `Lane.allowance`.
        self.size_beside_redis = 0  # So much of what was last claimed is bodies in the page store.
        self.added = 0  # This is also the next message's number.
        self.numbers: list[int] = []  # There is one for each entry in Redis, oldest first.
        self._blanks: set[int] = set()
        # The messages with these numbers have a group. Each has it as `groups.note_settled` takes it in Lua.
        self.grouped: dict[int, bytes] = {}
        self.replaceable: set[int] = set()  # Those with these numbers have a replace-id.

    def __len__(self) -> int:
        return len(self.numbers) - len(self._blanks)

    def note_groups(self, items: list[bytes]) -> None:
        """Notes which of the items about to be added have a group, since Redis must hear of their ACKs."""
        for number, item in enumerate(items, self.added):
            if (group := envelope.group_of(item)) is not None:
                self.grouped[number] = (b"!%b\n" if item[FLAGS_AT] & Flag.CLOSES_GROUP else b" %b\n") % group

    def positions(self, settled: Iterable[int]) -> list[int]:
        return sorted(map(bisect_left, itertools.repeat(self.numbers), settled))

    def plan(self, settled: list[int]) -> Removal:
        """Works out how Redis is to remove these messages. Only `apply` changes the picture."""
        numbers, blanks, count = self.numbers, self._blanks, len(settled)
        is_in_order = not blanks and settled == numbers[:count]
        if is_in_order and not (self.grouped or self.replaceable):
            return count
        removal: dict[str, Any] = {"count": count, "trim": count}
        if self.grouped and (groups := [*filter(None, map(self.grouped.get, settled))]):
            removal["groups"] = b"".join(groups)  # The batch turns this into the place of a payload.
        if self.replaceable and (replaceable := self.replaceable.intersection(settled)):
            removal["replaceable"] = self.positions(replaceable)
        if not is_in_order:
            gone, trim = set(settled), 0
            while trim < len(numbers) and (numbers[trim] in gone or numbers[trim] in blanks):
                trim += 1
            holes = [position - trim for position in self.positions(settled) if position > trim]
            compact = len(numbers) - trim > 2 * (len(self) - count) + _BLANKS_TOLERATED
            removal.update(trim=trim, holes=holes, compact=compact)
        return removal

    def apply(self, removal: Removal) -> None:
        if isinstance(removal, int):
            del self.numbers[:removal]
            return
        numbers, blanks = self.numbers, self._blanks
        for number in numbers[: removal["trim"]] if "groups" in removal else ():
            self.grouped.pop(number, None)
        self.replaceable.difference_update(map(numbers.__getitem__, removal.get("replaceable", ())))
        blanks.difference_update(numbers[: removal["trim"]])
        del numbers[: removal["trim"]]
        for number in map(numbers.__getitem__, removal.get("holes", ())):
            blanks.add(number)
            self.grouped.pop(number, None)
        if removal.get("compact"):
            numbers[:] = itertools.filterfalse(blanks.__contains__, numbers)
            blanks.clear()


def lease_of(holder: str) -> str:
    return holder.partition(".")[0]
