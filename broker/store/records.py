"""The lists of values that Python and the commit script exchange, with a name for each position.

Lists are much quicker than tables for Lua to build and to decode, so the hot path uses them. Lua still goes
by name, because script.py turns the names into positions when it links the script:

- `RECORD.Want.priority` is the position of that field, and `#RECORD.Want` is how many fields there are.
- `RECORD.Reply{status = ..., news = ...}` makes a record. It has to name every field, in order.
- `EVENT.Filled{tag = ...}` makes one that begins with its own name, for `read_event`.

Text comes from Lua as bytes, and a bool as 1 or 0. In any other field, false and nil come as None.
"""

from typing import Any, NamedTuple

# A batch. See lua/commit.lua.


class Reply(NamedTuple):
    """What the commit script returns."""

    status: bytes  # It is "ok", or else "fenced", "stale" or "refused", and then nothing has been done.
    news: list[list[Any]]
    serial: int  # This is the lease's serial number after the batch.
    outcomes: list[Any]  # There is one for each unit. See lua/units.lua.
    answers: list[Any]  # Each claim has a `ClaimAnswer`, or the reason that it failed.


class SectionAcks(NamedTuple):
    """The ACKs for one pending list. A section has these end to end in one list."""

    key: int  # This is the list's place in KEYS.
    holder: str
    length: int  # The node believes the list to be this long.
    removal: int | dict[str, Any]  # See lua/pending.lua.


class Charge(NamedTuple):
    """What some work would add to a meter, and the meter's limit. See lua/meters.lua."""

    meter: str
    most: int
    elsewhere: int  # The other slots of a Cluster have about so much of it. Any credit is taken off this.
    amount: int  # For a budget this is 0, and Lua works it out.


# A claim. See lua/claim.lua and matching.lua.


class Want(NamedTuple):
    """What a node tells the others about its consumers of a queue. See lua/fair_share.lua."""

    weight: int  # So many consumers have credit, and are likely to take the next message.
    priority: int = 0  # This is their priority.
    exclusive: int = 0  # This is a number for the oldest exclusive consumer, if there is one.
    insist_at: int = -1  # The node takes the others' share too, if `dispatched` is still this.


class ClaimTaker(NamedTuple):
    """One consumer that a claim may serve. A claim has these end to end in one list."""

    key: int  # This is its pending list's place in KEYS.
    most: int
    size: int  # It may be given this many bytes, and then one more message.


class Pick(NamedTuple):
    """One message that the node has chosen for a taker. A take has these end to end in one list."""

    priority: int
    start: int  # It is in the `Stretch` from here to `end_at`. See ops/claims.py.
    guess: int  # This is most likely its bookmark.
    end_at: int
    taker: int  # This counts the claim's takers from 1.
    takes_over: str  # If an owner is named, the taker is to have the message's group from it.
    is_early: bool  # Its taker may have got credit since the look, so nothing may have come back meanwhile.


class ClaimAnswer(NamedTuple):
    depth: int  # So many more could be claimed now.
    share: int  # This node may take so many of those.
    is_contested: bool  # Other nodes consume the queue too.
    dispatched: int  # The queue has handed out so many in its life.
    met_group: bool  # The next message has a group, so the node has to choose who gets it.
    is_clear: bool  # Nothing waits, and a new message would be handed out at once and as it is.
    # max_rate or a lack of room holds the next message for so long. It is -1 if no rule limits claims.
    wait_ms: int
    is_full: bool  # Messages are waiting until one of the queue's max_pending is answered.
    frees_memory: bool  # Redis will use less memory once these messages are acknowledged.
    has_stubs: bool  # Some of them are stubs.
    portions: list[Any]  # Each taker has what `waiting.claim` returns, or 0 if Redis does not know its list.
    order: list[int] | None  # After a take, each message has its taker's number here, counting from 1.
    seen: list[Any] | None  # After a look that saw anything, this is a `LookAnswer`.


class LookAnswer(NamedTuple):
    last_event: int  # This is the number of the latest event in the groups' log.
    events: list[list[Any]] | None  # It is None if some that the node has not heard of are forgotten.
    group_prefetch: int
    has_group_prefetch: bool  # Otherwise that is just a large number.
    windows: list[list[Any]]  # Each ready list has a `LookWindow`.
    selectors: list[bytes]  # The owners that have selectors are named here, each followed by its selector.


class LookWindow(NamedTuple):
    """See `Window` in ops/claims.py."""

    priority: int
    shift: int
    put_back: int
    start: int
    gap: int
    at_end: bool
    heads: list[bytes]
    groups: list[Any]  # Each head whose group has an owner or must wait has a `HeadGroup`, end to end.


class HeadGroup(NamedTuple):
    head: int  # This is an index into the window's heads.
    owner: bytes  # It is empty if the group has none.
    room: int  # So many more of the group may be handed out now.
    held: int  # The owner holds so many of the group.


# The events in a queue's log of groups. Each is a reason to look again at messages that were passed over.


class GroupFreed(NamedTuple):
    group: bytes
    bookmark: int | None  # None of the group's messages is left before this.
    owner: bytes | None  # This consumer may have more of the group. If none is named, anyone may.


class HolderGone(NamedTuple):
    """Some or all of the consumers that share this pending list have left, so their groups are free."""

    holder: bytes


class Overwritten(NamedTuple):
    """A message in this stretch of a ready list has been replaced. See `Stretch` in ops/claims.py."""

    priority: int
    start: int
    end_at: int


class DroppedUnread(NamedTuple):
    """Messages have gone without being read, so any group may have lost the one that held it up."""


GroupEvent = GroupFreed | HolderGone | Overwritten | DroppedUnread

# News: what a node should hear of besides the results of its work. A `tag` names a queue, as in keys.py.
# A `lane` is the number in the batch of the lane that caused the news, or -1 if none did.


class Created(NamedTuple):
    tag: bytes


class Deleted(NamedTuple):
    tag: bytes


class Defined(NamedTuple):
    """The queue's definition is not the one that the node assumed. See lua/definition.lua."""

    tag: bytes
    version: bytes
    terms: bytes


class Filled(NamedTuple):
    """The queue has something for its consumers that the node could not foresee."""

    tag: bytes


class GaveUp(NamedTuple):
    """A message has expired or failed. This is reported only while some node wants advisories."""

    tag: bytes
    message_id: bytes
    has_expired: bool
    is_dead_lettered: bool


class Alerted(NamedTuple):
    """The lane has changed how these queues are delivered, and other nodes consume them."""

    lane: int
    tags: list[bytes]


class Due(NamedTuple):
    """Some queue in the slot needs tending after this long."""

    wait_ms: int


class BindingsChanged(NamedTuple):
    version: int
    is_afresh: bool  # The changes are the whole table.
    changes: list[bytes]  # Each name is followed by its routes.


class MemoryUsed(NamedTuple):
    used: int
    limit: int


class Throttled(NamedTuple):
    """The lane sends to the queue faster than it is being paged out, and has to wait."""

    lane: int
    tag: bytes


class PageWanted(NamedTuple):
    tag: bytes
    page: bytes
    is_needed: bool  # Otherwise it is being read ahead.


class PageHasExpired(NamedTuple):
    """Some messages of a page that is out have expired by this time."""

    tag: bytes
    page: bytes
    time: int


class Metered(NamedTuple):
    """The slot's part of a meter has changed. Only a Cluster reports this."""

    meter: bytes
    total: int


class PagesGivenUp(NamedTuple):
    """The slot has pages to be deleted."""


class Posted(NamedTuple):
    """There are new entries in the outbox for the target slot."""

    lane: int
    target: int
    is_awaited: bool  # The client's RECEIPT has to wait until they have arrived.


class Traced(NamedTuple):
    """These things have happened to the messages of queues that are traced. See lua/trace.lua."""

    time: int  # µs
    runs: list[list[Any]]  # Each is a `TracedRun`.


class TracedRun(NamedTuple):
    tag: bytes
    what: bytes
    detail: bytes | int | None
    heads: list[bytes]


QueueNews = Created | Deleted | Defined | Filled | GaveUp | Throttled | PageWanted | PageHasExpired
News = QueueNews | Alerted | Due | BindingsChanged | MemoryUsed | Metered | PagesGivenUp | Posted | Traced

# The results of ops. Each op's contract is under lua/ops/.


class Deduped(NamedTuple):
    """The result of `once`."""

    repeats: list[int]  # These count the ids from 1.
    results: list[Any] | None  # The guarded ops gave these when they last ran, if they did.


class Withdrawn(NamedTuple):
    """The result of `withdraw`."""

    removed: int
    held: int  # Consumers hold so many messages with those replace ids.


class Description(NamedTuple):
    """The result of `describe`."""

    ready: int
    delayed: int
    consumers: int
    oldest: int  # The oldest ready message was sent at this time. It is 0 if that is unknown.
    meta: list[bytes]  # Each field of the meta hash is followed by its value.
    holders: int  # So many connections have a pending list, though it may be empty.


class Outline(NamedTuple):
    """The result of `outline`."""

    holders: list[bytes]
    lists: list[list[int]]  # Each ready list has a `Span`.


class Span(NamedTuple):
    """Describes one ready list. See lua/waiting.lua for bookmarks."""

    priority: int
    front: int  # This and `end_at` are bookmarks.
    end_at: int
    put_back: int  # So many messages have ever been returned to its front.
    raised: int  # Removals from behind the counted messages have raised their bookmarks by so much in all.


class Ends(NamedTuple):
    """The result of `extent`. `Extent` in queries/extent.py explains the figures."""

    time: int
    created: int
    enqueued: int
    pulled: int
    sequence: int
    replaced: int
    ready: int
    delayed: int
    pending: int
    read: bytes  # This and the next are entry ids.
    last: bytes
    lists: list[list[int]]  # Each ready list has a `Span`.


class ListSlice(NamedTuple):
    """The result of `browse`."""

    following: int  # The next slice begins here.
    shift: int
    position: int  # This is the first item's.
    items: list[bytes]  # An item is empty if it is a blank, or is not wanted.


class DelayedItem(NamedTuple):
    """`browse_delayed` returns a list of these."""

    due: int
    sequence: int
    item: bytes


class DelayedRest(NamedTuple):
    """The result of `delayed_after`."""

    length: int
    due: int  # The first of those messages is due at this time.


class Sought(NamedTuple):
    """The result of `seek_delayed`."""

    found: list[list[Any]]  # Each is a `DelayedItem`.
    due: int | None  # This and `sequence` are those of the last one searched, unless the set has ended.
    sequence: int | None


class Relocated(NamedTuple):
    """The result of `relocate`."""

    taken: int
    refusal: bytes | None  # This is why a queue had no room for the next.


class Era(NamedTuple):
    """The result of `era`, which tells when a queue's messages were last thrown away. See lua/eras.lua."""

    now: int = 0
    created: int = 0  # This is as in the meta hash, or 0 if there is no such queue.
    purged: int = 0
    emptied: int = 0
    thinned: int = 0


class Renewal(NamedTuple):
    """The result of `renew`."""

    beats: list[bytes]  # Each live lease is followed by its beat.
    lapsed: list[bytes]  # These leases have ended, and are still to be cleared.
    queue_count: int
    time: int  # This is Redis's clock, in ms.
    register_version: bytes
    stamps: list[bytes]  # Each live lease that has posted a stamp is followed by it. See upkeep/registrar.py.


class PagedOut(NamedTuple):
    """The result of `page_out`."""

    left: int  # About so many bytes of the queue are still in Redis. It is 0 if no more can go just now.
    page: bytes | None  # If a page is named, it has to be written with these items.
    items: list[bytes] | None


class Turns(NamedTuple):
    """The result of `take_turns` and `take_send_turns`."""

    granted: int
    wait_ms: int  # It is worth asking for more after this long.


class StreamSlice(NamedTuple):
    """The result of `read`."""

    items: list[bytes]
    last: bytes  # This is the entry id to go on after.
    has_more: bool


class Trimmed(NamedTuple):
    """The result of `trim`."""

    entries: int
    has_more: bool


class TraceSlice(NamedTuple):
    """The result of `read_trace`."""

    lines: bytes
    start: int  # This is the number of its first chunk.
    dropped: int  # So many chunks have been pushed out of the ring.


class Outgoing(NamedTuple):
    """The result of `outgoing`."""

    length: int
    entries: list[bytes]  # These are the oldest.
    under_way: (
        bytes | None
    )  # If earlier entries may not have arrived, this names their decision and its lease.


class Prepared(NamedTuple):
    """The result of `prepare`."""

    refused_at: int | None  # This is the number of the first step that did not pass, if any.
    reason: bytes | None
    doubts: list[Any]  # Each guard whose ops did not pass is followed by the reason.


BY_NAME: dict[str, Any] = {
    name: each for name, each in [*globals().items()] if isinstance(each, type) and issubclass(each, tuple)
}
_READERS = {name.encode(): record._make for name, record in BY_NAME.items()}


def read_event(event: list[Any]) -> Any:
    """Returns the record that Lua made with `EVENT`."""
    return _READERS[event[0]](event[1:])
