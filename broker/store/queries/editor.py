"""Removes and moves stored messages, a slice at a time. Each slice is atomic, so stopping loses nothing."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from broker.config import Policies
from broker.model.destination import Destination, Kind, stream_and_group
from broker.model.envelope import Envelope, unpack
from broker.model.errors import Conflict, Refused
from broker.model.message import DEFAULT_PRIORITY, HIGHEST_PRIORITY, LATEST_TIME
from broker.store.cluster.slots import Slots
from broker.store.ops import calls, claims
from broker.store.ops.batch import Batch, Op, Step, takes_stubs
from broker.store.ops.publishing import Append
from broker.store.paging.loader import Loader
from broker.store.queries.catalogue import FRONT, Catalogue, Found, Mark, State, entry_id, entry_number
from broker.store.queries.extent import Counted, Extent
from broker.store.records import Ends, Era, Relocated, Trimmed
from broker.store.script import read_refusal

_ERAS_AT_ONCE = 125
_MOST_BODY_BYTES = 4 * 2**20  # in one step
_TIME_SLICE = 0.005  # seconds
_WHOLE_TRIM = 5120  # A trim that drops fewer entries than this was the last. See `cut` in lua/streams.lua.


class Move(NamedTuple):
    """Says what is to become of one message."""

    to: Destination | None  # None drops the message.
    item: bytes | None = None  # This is the new envelope, if the message is to change on the way.


Decide = Callable[[Envelope], Move | None]  # None leaves the message where it is.


class Choice(NamedTuple):
    """Says what is to become of each message. They are given as they are stored, so some may be stubs."""

    decide: Decide
    # If this is given, a move is made only if it agrees. It is for a test that may have to read a body.
    confirm: Callable[[Envelope], Awaitable[bool]] | None = None


class _Relocate(Step):
    """Moves or drops the chosen messages of one slice, as a step.

    Afterwards `count` says how many it took, and `refusal` why a queue had no room for the next.
    """

    can_be_prepared = True

    def __init__(self, queue: Destination, moves: list[tuple[Found, Move]]) -> None:
        self.count, self.refusal = 0, b""
        self.place: Destination = queue
        self._moves = moves

    def follow_ups(self, policies: Policies) -> list[Step]:
        moves = ((move.to, move.item or found.envelope.item) for found, move in self._moves)
        return [Append(queue, [item], {}) for queue, item in moves if queue]

    def encode(self, batch: Batch) -> list[Op]:
        picks = []
        for found, move in self._moves:
            pick: Op = {**claims.pick(found.envelope.item, 0), **found.place}
            if move.to:
                pick["to"] = batch.queue(move.to)
            if move.item:  # It takes the original's room, so a full Redis need not refuse it.
                pick["item"] = batch.span([move.item], stored=False)["first"]
            picks.append(pick)
        op: Op = {"op": "relocate", "queue": batch.queue(self.place)}
        if "due" in picks[0]:
            return [op | {"delayed": picks}]
        first, last = picks[0], picks[-1]
        bounds = {
            "priority": first["priority"],
            "shift": first["shift"],
            "first": first["position"],
            "last": last["position"],
        }
        return [op | {"window": {**bounds, "picks": picks}}]

    def finish(self, results: Sequence[Any]) -> None:
        relocated = Relocated._make(results[0])
        self.count, self.refusal = relocated.taken, relocated.refusal or b""


async def _decide_on(messages: list[Found], choice: Choice) -> list[tuple[Found, Move]]:
    """Returns the moves that `choice` asks for.

    It lets other work run meanwhile, since a selector can be slow.
    """
    moves, deadline = [], time.monotonic() + _TIME_SLICE
    for found in messages:
        move = choice.decide(found.envelope)
        if move and (not choice.confirm or await choice.confirm(found.envelope)):
            moves.append((found, move))
        if time.monotonic() > deadline:
            await asyncio.sleep(0)
            deadline = time.monotonic() + _TIME_SLICE
    return moves


_DROP_ALL = Choice(lambda _: Move(None))


def _needing_room(batch: Batch) -> bool:
    """Marks the batch as one that adds messages, unless Redis is already known to be full."""
    batch.grows |= not batch.full
    return True


class Editor:
    """Purges, trims, rewinds and deletes queues and streams, and moves their messages.

    Each generator yields how many messages a slice dealt with. Pending messages are left alone.
    """

    def __init__(self, slots: Slots, catalogue: Catalogue, loader: Loader) -> None:
        self._loader = loader
        self._slots = slots
        self._catalogue = catalogue

    async def extent(self, queue: Destination, *, is_count: bool = True) -> Extent:
        """Notes which messages wait in the queue now, so that a later change can keep to those.

        Pass `is_count=False` for an extent that is only to be compared with an earlier one. That writes
        nothing.
        """
        ends = await self._slots.run(calls.Call("extent", Ends._make, queue=queue, is_count=is_count))
        return Extent.of(queue, ends)

    async def _counted(self, queue: Destination, extent: Extent) -> Counted:
        return Counted(queue, extent, await self.extent(queue, is_count=False))

    async def _counted_among(
        self, queue: Destination, messages: list[Found], counted: Counted
    ) -> list[Found]:
        """Returns the messages in a slice of a ready list that were counted, leaving out any newer ones."""
        if not messages:
            return []
        counted.update(await self.extent(queue, is_count=False))
        ids: set[bytes] = set()
        if doubtful := [each.envelope for each in messages if counted.may_be_replacement(each)]:
            named = [(each.key_digest(), each.id.decode()) for each in doubtful]
            replaced = counted.then.replaced
            ids.update(
                await self._slots.call("not_overwritten", queue=queue, messages=named, replaced=replaced)
            )
        return [found for found in messages if counted.includes(found, ids)]

    async def purge(self, queue: Destination, extent: Extent | None = None) -> AsyncIterator[int]:
        """Drops the messages of an extent, or those that wait now.

        A group passes over its unread entries, which stay in the stream.
        """
        extent = extent or await self.extent(queue)
        await self._counted(queue, extent)  # This refuses a queue that has been deleted since.
        await self.note_thinned(queue, extent)
        if queue.kind is Kind.STREAM:
            async for count in self.trim(queue, before=entry_id(extent.last + 1)):
                yield count
            await self._slots.call("note_era", queue=queue, name="purged", time=extent.time)
            return
        if queue.kind is Kind.GROUP:
            unread = await self._unread(queue)
            await self._slots.call("skip", queue=queue, after=entry_id(extent.last))
            yield max(0, unread - await self._unread(queue))
        total = 0
        async for count in self._drop_counted(queue, extent):
            total += count
            yield count
        await self._note_if_all_gone(queue, extent, total, "purged")

    async def _drop_counted(self, queue: Destination, extent: Extent) -> AsyncIterator[int]:
        """Drops an extent's messages, without reading them where that is safe."""
        async for count in self._drop_unseen(queue, extent):
            yield count
        # Whatever is left has newer messages among it, so it has to be read.
        counted = await self._counted(queue, extent)
        async for count in self._relocate_ready(queue, _DROP_ALL, counted):
            yield count
        if extent.delayed:
            async for count in self._relocate_delayed(queue, _DROP_ALL, counted):
                yield count

    async def _drop_unseen(self, queue: Destination, extent: Extent) -> AsyncIterator[int]:
        """Drops an extent's messages without reading them, for as long as no newer ones can be among them."""
        same_queue = {"created": extent.created} if extent.created else {}
        stretches: list[Op] = [{"expected": {**same_queue, "sequence": extent.sequence}}]
        for span in extent.spans:
            expected = {**same_queue, "replaced": extent.replaced, f"put_back:{span.priority}": span.put_back}
            stretches.append({"priority": span.priority, "to": span.end_at, "expected": expected})
        for stretch in stretches:
            while dropped := await self._slots.call("purge", queue=queue, **stretch):
                if isinstance(dropped, bytes):
                    await self._loader.wait_for(dropped)
                else:
                    yield dropped

    async def delete(self, queue: Destination, expected: Mapping[str, int]) -> bool:
        """Deletes the queue, or returns False if it has consumers or its counters are not as expected."""
        return bool(await self._slots.call("delete", queue=queue, expected=expected))

    async def eras(self, queues: Sequence[Destination]) -> list[Era]:
        reads = [calls.Call("era", Era._make, queue=queue) for queue in queues]
        for start in range(0, len(reads), _ERAS_AT_ONCE):
            await self._slots.perform(*reads[start : start + _ERAS_AT_ONCE])
        return [read.result for read in reads]

    async def note_thinned(self, queue: Destination, extent: Extent) -> None:
        """Tells imports and replays that some messages of the extent are being thrown away."""
        await self._slots.call("note_era", queue=queue, name="thinned", time=extent.time)

    async def note_removed(self, queue: Destination, extent: Extent, count: int) -> None:
        """Lets finished imports and replays start afresh, if removing `count` has left none of the extent."""
        # A group's count includes its unread entries, and so proves nothing.
        await self._note_if_all_gone(queue, extent, 0 if queue.kind is Kind.GROUP else count, "emptied")

    async def _note_if_all_gone(self, queue: Destination, extent: Extent, dropped: int, name: str) -> None:
        """Sets the time `name` in the queue's era, if none of the extent's messages is left.

        If fewer were dropped than the queue had, the rest may be there still, unless the queue is empty.
        """
        if_empty = dropped < extent.ready + extent.delayed + extent.pending
        await self._slots.call("note_era", queue=queue, name=name, time=extent.time, if_empty=if_empty)

    async def forget_keys(self, queue: Destination, window: int) -> None:
        """Forgets the keys of imported lines whose messages have been thrown away. They last `window` ms."""

        def seen(batch: Batch) -> int:
            return batch.key(f"{batch.names.seen(queue)}:capped")

        await self._slots.call("forget_keys", queue=queue, seen=seen, window=window)

    async def _unread(self, group: Destination) -> int:
        """Returns the group's lag, or if that is unknown its stream's length."""
        stream, name = stream_and_group(group)
        length, lags = await self._catalogue.stream(stream)
        return length if (unread := lags.get(name)) is None else unread

    async def trim(self, stream: Destination, *, keep: int = 0, before: str = "") -> AsyncIterator[int]:
        """Drops a stream's entries before an id, or else all but the newest `keep`."""
        strategy, threshold = ("MINID", before) if before else ("MAXLEN", str(keep))
        has_more = True
        while has_more:
            trimmed = await self._slots.call("trim", queue=stream, strategy=strategy, threshold=threshold)
            count, has_more = Trimmed._make(trimmed)
            if count:
                yield count

    async def rewind(self, group: Destination, to: str) -> None:
        """Makes a group read on from an entry id, "next" or "last", and drops the entries that wait in it."""
        after = to if to in ("next", "last") else entry_id(entry_number(to) - 1)
        after = await self._slots.run(calls.locate(stream_and_group(group)[0], after))

        def if_from_stream(stored: Envelope) -> Move | None:
            return Move(None) if "offset" in stored.headers() else None

        async for _ in self._relocate_ready(group, Choice(if_from_stream), None):
            pass
        async for _ in self.relocate(group, [State.DELAYED], Choice(if_from_stream)):
            pass
        await self._slots.call("rewind", queue=group, after=after)

    async def relocate(
        self, queue: Destination, states: Sequence[State], choice: Choice, extent: Extent | None = None
    ) -> AsyncIterator[int]:
        """Does as `choice` says with each message in those states. With an extent, it leaves newer ones."""
        counted = await self._counted(queue, extent) if extent else None
        for state in states:
            if state is not State.READY:
                async for count in self._relocate_delayed(queue, choice, counted):
                    yield count
                continue
            async for count in self._relocate_ready(queue, choice, counted):
                yield count
            if queue.kind is Kind.GROUP:
                async for count in self._relocate_unread(queue, choice, counted):
                    yield count

    async def drop_delayed(self, queue: Destination, messages: list[Found]) -> int:
        """Drops delayed messages that have just been read. Returns how many were still there."""
        moves = [(found, Move(None)) for found in messages]
        return sum([count async for count, _ in self._carry_out(queue, moves)])

    async def relocate_one(self, queue: Destination, found: Found, move: Move) -> bool:
        """Moves or drops a message that has just been read. Returns False if it is no longer there."""
        return any([count async for count, _ in self._carry_out(queue, [(found, move)])])

    async def _relocate_delayed(
        self, queue: Destination, choice: Choice, counted: Counted | None
    ) -> AsyncIterator[int]:
        async for messages in self._catalogue.find(queue, State.DELAYED):
            chosen = [found for found in messages if not counted or counted.includes(found)]
            async for count, _ in self._carry_out(queue, await _decide_on(chosen, choice)):
                yield count

    async def _relocate_unread(
        self, group: Destination, choice: Choice, counted: Counted | None
    ) -> AsyncIterator[int]:
        """Pulls a group's unread entries into its queue, and does with each as `choice` says.

        A group has only one place in its stream, so the entries that are passed over stay in that queue.
        """
        left = await self._unread(group)
        while left > 0:
            _, [span, *_] = await self._catalogue.outline(group)
            if not (pulled := await self._slots.call("pull", queue=group, grows=_needing_room)):
                return
            left -= pulled
            async for count in self._relocate_ready(
                group, choice, counted, (HIGHEST_PRIORITY - DEFAULT_PRIORITY, span.end_at, 0)
            ):
                yield count

    async def _relocate_ready(
        self, queue: Destination, choice: Choice, counted: Counted | None, first: Mark = FRONT
    ) -> AsyncIterator[int]:
        """Does as `choice` says with each ready message, from the mark `first` on.

        A step ends early at a message that has gone, moved far or been paged out. The list is then read again
        from there, which tells which it was.
        """
        lists = counted.lists() if counted else None
        if lists is None:
            _, lists = await self._catalogue.outline(queue)
        slices = self._catalogue.find_ready(queue, lists, first)
        while (messages := await anext(slices, None)) is not None:
            chosen = await self._counted_among(queue, messages, counted) if counted else messages
            async for count, missed in self._carry_out(queue, await _decide_on(chosen, choice)):
                yield count
                if missed:
                    slices = self._catalogue.find_ready(queue, lists, missed.mark)
                    break

    async def _carry_out(
        self, queue: Destination, moves: list[tuple[Found, Move]]
    ) -> AsyncIterator[tuple[int, Found | None]]:
        """Makes the moves, in smaller steps if they are refused together. Raises Conflict if one has no room.

        For each step it yields how many were made, and the message at which it ended early, if it did.
        """
        at_once = len(moves)
        while moves:
            some = await self._with_needed_bodies(moves[:at_once])
            step = _Relocate(queue, some)
            try:
                await self._slots.perform(step)
            except Refused as error:  # A queue in another slot takes all of a slice or none.
                if len(some) == 1:
                    raise Conflict(str(error)) from None
                at_once = len(some) // 2
                continue
            has_missed = step.count < len(some) and not step.refusal
            yield step.count, some[step.count][0] if has_missed else None
            if step.refusal:
                raise Conflict(str(read_refusal(step.refusal.decode(errors="replace"))))
            moves = moves[len(some) :]

    async def _with_needed_bodies(self, moves: list[tuple[Found, Move]]) -> list[tuple[Found, Move]]:
        """Returns the first few moves, with whole messages for the queues that take no stubs.

        It stops before one whose body is lost, or raises Conflict if that is the first.
        """
        state, some, size = self._slots.state, list[tuple[Found, Move]](), 0
        for found, move in moves:
            if not (found.envelope.is_stub and move.to and not takes_stubs(move.to, state.policies)):
                some.append((found, move))
                continue
            whole = await state.bodies.read_if_stored(unpack(move.item or found.envelope.item))
            if whole and (loss := whole.loss()):
                if some:
                    break
                raise Conflict(f"the body of {whole.id.decode(errors='replace')} is lost: {loss}")
            some.append((found, move._replace(item=whole.item) if whole else move))
            if (size := size + found.envelope.size) >= _MOST_BODY_BYTES:
                break
        return some

    async def shorten_waits(self, queue: Destination, longest_wait: Callable[[Envelope], int]) -> None:
        """Has each delayed message come due within its longest wait, in ms from now."""
        now = await self._slots.run(calls.clock()) // 1000
        async for messages in self._catalogue.find(queue, State.DELAYED):
            waits = ((found.place, longest_wait(found.envelope)) for found in messages)
            if late := [
                {**place, "delay": wait}
                for place, wait in waits
                if now + wait + 1000 < place["due"] < LATEST_TIME  # lua/jobs.lua parks a job at that time.
            ]:
                await self._slots.call("relocate", queue=queue, delayed=late)
