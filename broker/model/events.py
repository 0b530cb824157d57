"""The things that happen to a message, as its trace tells them. docs/design/trace.rst has the design."""

from enum import StrEnum
from typing import Any, NamedTuple

from broker.model.destination import Destination, Kind


class What(StrEnum):
    """A kind of event. Lua knows each as `WHAT.<name>`."""

    # By these a message comes to a destination.
    SENT = "sent"
    COPIED = "copied"  # It is a topic's message, and a bound queue has taken a copy.
    ARRIVED = "arrived"  # It has been dead-lettered or moved there.
    # After these it is still there.
    DUE = "due"
    DELIVERED = "delivered"
    WITHHELD = "withheld"  # The node has found it unfit, and so has not delivered it after all.
    NACKED = "nacked"
    TIMED_OUT = "timed-out"
    REQUEUED = "requeued"
    FIRED = "fired"  # It is a job, and has sent a copy. It has gone too, if that was its last.
    # By these it leaves.
    ACKNOWLEDGED = "acknowledged"
    DEAD_LETTERED = "dead-lettered"
    EXPIRED = "expired"
    DROPPED = "dropped"
    MOVED = "moved"
    REPLACED = "replaced"
    CANCELLED = "cancelled"
    # These are about a whole destination, and name no message.
    PURGED = "purged"  # Messages were dropped without being read.
    UNRECORDED = "unrecorded"  # It is too busy, and one node records nothing of it for a while.


ARRIVALS = frozenset({What.SENT, What.COPIED, What.ARRIVED})
ENDINGS = frozenset(
    {
        *(What.ACKNOWLEDGED, What.DEAD_LETTERED, What.EXPIRED, What.DROPPED),
        *(What.MOVED, What.REPLACED, What.CANCELLED),
    }
)

# An UNRECORDED event has this destination if it is about all those that are sampled.
EVERYWHERE = Destination(Kind.SYSTEM, "everywhere")

# This describes a connection: its id, user, client id and address. It is filled in once it has logged in.
Who = list[str]


class Event(NamedTuple):
    """One thing that has happened at one time to some messages of one destination."""

    time: int  # µs since 1970
    what: What
    destination: Destination
    # It may have `who`, `due` (ms since 1970), `reason`, `to` (a path), `job`, `subscribers` and `until`.
    # The ring adds `origins` and `topics`.
    details: dict[str, Any]
    # Each is a message's envelope without its body, or with the start of it if its destination is watched.
    heads: list[bytes]
