"""Defines the answer to a search of the trace, and puts it into words.

The command line and the console both show these sentences. None has a time of day in it, since only they know
the reader's time zone.
"""

from dataclasses import dataclass
from typing import Literal

from broker.admin.operations.rules import spell_duration
from broker.model.events import ENDINGS, What

Standing = Literal["ready", "delayed", "pending", "scheduled", "kept", "gone", "unknown"]
EVERY_DESTINATION = ">"


@dataclass(frozen=True, slots=True)
class ClientView:
    """A connection. Only a monitor, and its own user, is told more than who the user is."""

    user: str
    connection: str = ""
    client_id: str = ""
    peer: str = ""


@dataclass(frozen=True, slots=True)
class EventView:
    time: float  # ms since 1970
    event: What
    destination: str
    client: ClientView | None = None  # It has sent the message, or has been given it.
    due: int | None = None  # The message or job then had to wait until this time, in ms since 1970.
    reason: str = ""
    to: str = ""  # It was moved there.
    subscribers: int = 0  # So many more subscribers of a topic were given it, besides those that are named.
    is_job: bool = False  # It was in the scheduler, which sends copies with ids of their own.
    text: str = ""  # This is the event as a sentence.
    note: str = ""  # This says that events just before this one are missing, if they are.


@dataclass(frozen=True, slots=True)
class Whereabouts:
    """Where one destination's copy of a message is now."""

    destination: str
    state: Standing  # A stream has `kept` it, and `scheduled` is for a job.
    last_event: What
    client: ClientView | None = None  # It holds the message.
    due: int | None = None
    is_presumed: bool = False  # The state follows from the last event, and could not be checked in time.
    text: str = ""  # This is the state as a sentence.


@dataclass(frozen=True, slots=True)
class Story:
    id: str
    names: dict[str, str]  # These are its correlation id, key and the like, by header.
    events: list[EventView]  # The oldest is first. Of a very long story, the middle is left out.
    now: list[Whereabouts]  # The places that it has left come first.


@dataclass(frozen=True, slots=True)
class Gap:
    """A time in which some of what happened at a destination was not recorded, in ms since 1970."""

    destination: str  # It may be EVERY_DESTINATION.
    since: int
    until: int
    cause: Literal["sampled", "purged"]


@dataclass(frozen=True, slots=True)
class Trace:
    """The stories of the messages that have some name, with the newest first."""

    stories: list[Story]
    has_more: bool  # Older messages have the name too.
    reaches_back_to: int | None  # The ring's oldest event is from this time, in ms since 1970.
    is_whole: bool  # No event has yet been pushed out of the ring.
    gaps: list[Gap]  # These bear on the stories, or if there are none they are the latest of all.


_HAPPENINGS = {
    What.SENT: "Sent",
    What.COPIED: "Copied here from its topic",
    What.ARRIVED: "Arrived here",
    What.DUE: "Came due, and was ready for a consumer",
    What.DELIVERED: "Delivered",
    What.NACKED: "Refused with a NACK",
    What.TIMED_OUT: "Taken back, since it was not acknowledged in time",
    What.REQUEUED: "Put back in the queue unacknowledged",
    What.FIRED: "The job sent a copy, which has an id of its own",
    What.ACKNOWLEDGED: "Acknowledged",
    What.DEAD_LETTERED: "Dead-lettered",
    What.EXPIRED: "Expired",
    What.DROPPED: "Dropped",
    What.MOVED: "Moved",
    What.REPLACED: "Replaced by a newer message with the same key",
    What.CANCELLED: "Cancelled",
}
_STATES: dict[Standing, str] = {
    "ready": "It is waiting in the queue",
    "delayed": "It is waiting for its time",
    "pending": "It is with {holder}, which has yet to acknowledge it",
    "scheduled": "It is a job that is waiting in the scheduler",
    "kept": "It is kept in the stream",
    "unknown": "It is no longer there, and the trace does not say how it left",
}
# These explain a message that has gone though its last event is no ending, which takes a topic or a job.
_PASSINGS = {
    What.SENT: "It has passed through, and no live subscriber is known to have had it",
    What.DELIVERED: "It has passed through to the live subscribers",
    What.FIRED: "The job has sent its last copy",
}


def _name_of(client: ClientView) -> str:
    """Returns the best name that a connection has, and then its others in brackets."""
    names = [each for each in (client.client_id, client.peer, client.user and f"user {client.user}") if each]
    best, *others = names or ["a client"]
    return f"{best} ({', '.join(others)})" if others else best


def _rounded_wait(ms: float) -> str:
    return spell_duration(round(ms / 1000) if ms >= 950 else ms / 1000)


def event_in_words(event: EventView) -> str:
    text = _HAPPENINGS.get(event.event, event.event.capitalize())
    if event.is_job and event.event is What.SENT:
        text = "Scheduled as a job"
    if event.client:
        text += f" {'to' if event.event is What.DELIVERED else 'by'} {_name_of(event.client)}"
    if event.subscribers:
        text += f" to {event.subscribers:,} more subscriber{'' if event.subscribers == 1 else 's'}"
    if event.to:
        text += f" to {event.to}"
    if event.due and event.due > event.time:
        is_repeat = event.event in (What.NACKED, What.TIMED_OUT, What.FIRED)
        text += f"; due {'again ' if is_repeat else ''}in {_rounded_wait(event.due - event.time)}"
    return f"{text}: {event.reason.rstrip('.')}." if event.reason else f"{text}."


def place_in_words(place: Whereabouts) -> str:
    if place.state != "gone":
        text = _STATES[place.state].format(holder=_name_of(place.client) if place.client else "a consumer")
    elif place.last_event in ENDINGS:
        text = f"It has left: it {'' if place.last_event is What.EXPIRED else 'was '}{place.last_event}"
    else:
        text = _PASSINGS.get(place.last_event, "It has left")
    return (
        f"{text}. That goes by its last event, and could not be checked." if place.is_presumed else f"{text}."
    )
