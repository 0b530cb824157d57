"""Reads the delayed messages of many queues as one list, the soonest first.

Each queue has a delayed set of its own, and there is no index over them all, which every delayed send would
have to pay for. So each queue is first asked when its next message is due, and is read only once the list has
got that far. A page therefore costs a little for each queue, and nothing for the messages behind it.

Here a message's mark is its due time, its queue's rank, and its sequence number.
"""

import hashlib
import heapq
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable
from dataclasses import dataclass, field

from broker.model import envelope
from broker.model.destination import Destination
from broker.store.cluster.slots import Slots
from broker.store.ops.calls import Call
from broker.store.queries.catalogue import Found, Mark
from broker.store.records import DelayedItem, DelayedRest

_OPENED_AT_ONCE = 16  # So many queues have their first slices read in one batch.
_FIRST_SLICE = 4  # messages


def rank_of(queue: Destination) -> int:
    """Returns a number that stands for a queue in a mark, and orders those with messages due at one time."""
    return int.from_bytes(hashlib.blake2b(queue.path.encode(), digest_size=5).digest())


@dataclass(order=True, slots=True)
class _Reading:
    """The state of reading one queue's delayed set."""

    mark: Mark  # None of its messages that are still to be yielded comes before this.
    queue: Destination
    after: dict[str, int] = field(compare=False)  # The next slice follows this place.
    unread: int = field(compare=False)
    slice_size: int = _FIRST_SLICE
    messages: deque[Found] = field(default_factory=deque, compare=False)


def _place_before(first: Mark, queue: Destination) -> dict[str, int]:
    """Returns the place in a queue's delayed set that is followed by its messages from `first` on."""
    due, first_rank, sequence = first
    if rank_of(queue) == first_rank:
        return {"due": due, "sequence": sequence - 1}
    return {"due": due + 1 if rank_of(queue) < first_rank else due, "sequence": 0}


class Timetable:
    """Merges queues' delayed sets. What it yields is no snapshot, since they may change meanwhile."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots

    async def read(
        self, queues: AsyncIterable[list[Destination]], first: Mark
    ) -> AsyncGenerator[tuple[Destination, Found], None]:
        """Yields each message beside its queue, from the mark `first` on. The queues come in slices."""
        unopened = deque(sorted([each async for some in queues for each in await self._survey(some, first)]))
        opened: list[_Reading] = []  # This is a heap, and each of these has a message ready.
        while unopened or opened:
            if unopened and (not opened or unopened[0] < opened[0]):
                readings = [unopened.popleft() for _ in range(min(_OPENED_AT_ONCE, len(unopened)))]
            else:
                readings = [reading := heapq.heappop(opened)]
                yield reading.queue, reading.messages.popleft()
            if spent := [each for each in readings if each.unread > 0 and not each.messages]:
                await self._read_slices(spent)
            for reading in readings:
                if reading.messages:
                    reading.mark = reading.messages[0].mark
                    heapq.heappush(opened, reading)

    async def at(self, queue: Destination, due: int, sequence: int) -> Found | None:
        """Returns the message at one place in a queue's delayed set, if it is still there."""
        mark = due, rank_of(queue), sequence
        reading = _Reading(mark, queue, _place_before(mark, queue), unread=1, slice_size=1)
        await self._read_slices([reading])
        return next((found for found in reading.messages if found.mark == mark), None)

    async def _survey(self, queues: list[Destination], first: Mark) -> list[_Reading]:
        """Returns a reading for each of the queues that has messages from the mark `first` on."""
        places = {queue: _place_before(first, queue) for queue in queues}
        calls = [
            Call("delayed_after", DelayedRest._make, None, queue=queue, **place)
            for queue, place in places.items()
        ]
        await self._slots.perform(*calls)
        return [
            _Reading((call.result.due, rank_of(queue), 0), queue, place, call.result.length)
            for (queue, place), call in zip(places.items(), calls, strict=True)
            if call.result.length
        ]

    async def _read_slices(self, readings: list[_Reading]) -> None:
        """Reads the next slice of each queue. A queue that the list keeps coming back to gets larger ones."""
        calls = [
            Call("browse_delayed", list, None, queue=each.queue, most=each.slice_size, **each.after)
            for each in readings
        ]
        await self._slots.perform(*calls)
        for reading, call in zip(readings, calls, strict=True):
            for due, sequence, item in map(DelayedItem._make, call.result):
                reading.after = {"due": due, "sequence": sequence}
                mark = due, reading.mark[1], sequence
                reading.messages.append(Found(envelope.unpack(item), reading.after, mark))
            reading.unread -= len(reading.messages)
            reading.slice_size = min(2 * reading.slice_size, max(1, reading.unread))
