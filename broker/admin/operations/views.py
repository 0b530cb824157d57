"""Defines what operations answer with, which are plain values that every face can show.

The API writes them as JSON field for field, and their names and docstrings appear in its OpenAPI document.
"""

import base64
import re
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from broker.admin.operations import backlogs
from broker.admin.operations.names import address_of, handle_of
from broker.model.destination import Destination, Kind
from broker.model.envelope import Envelope
from broker.model.flow import OWN_PREFIX
from broker.model.job import JOB_ID_HEADER, REFUSAL_HEADER, TERMS_HEADER, TURN_HEADER, Job
from broker.model.message import REPLACE_HEADER, Flag, now_ms
from broker.store import Figures, Found, State

T = TypeVar("T")

_LONG_HELD, _LONG_WAITED = 300, 600  # seconds
# These are the reasons for attention, the most urgent first.
REASONS = ("held_too_long", "growing", "prefetched", "behind", "dead_letters", "no_consumers", "paused")

BAD_CURSOR = "after must be the `next` of an earlier page"
TOTALS = (
    *("enqueued", "dispatched", "acked", "returned", "retried"),
    *("dead_lettered", "expired", "dropped", "moved", "replaced", "cancelled"),
    "expired_to_dead_letters",  # These are among the expired, and not among the dead-lettered.
)


def show_body(body: bytes, most_bytes: int | None = None) -> tuple[str, str]:
    """Returns a body as a string, cut to `most_bytes`, and whether that is "text" or "base64"."""
    try:
        body.decode()
    except UnicodeDecodeError:
        return base64.b64encode(body[:most_bytes]).decode(), "base64"
    return body[:most_bytes].decode(errors="ignore"), "text"  # The cut may split a character.


def _time_sent(enqueued: int, timestamp: str) -> int:
    """Returns when a message was first sent, which only its `timestamp` header remembers.

    That header is passed over if it is later, as a delayed message's is, or is not in ms.
    """
    return min(enqueued, int(timestamp)) if re.fullmatch(r"[1-9][0-9]{12}", timestamp) else enqueued


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    """Some of a listing's items."""

    items: list[T]
    next: str | None = None  # This is the `after` of the following page, if there is one.


@dataclass(frozen=True, slots=True)
class QueueView:
    """The figures of a queue, a durable subscription, a stream or a stream's group."""

    name: str
    ready: int
    pending: int
    delayed: int
    paged: int  # So many of its messages are in the page store, or have their bodies there.
    consumers: int
    paused: bool
    rate_limited: bool  # Messages are waiting for its max_rate.
    dead_letters: bool  # It is a dead-letter queue.
    oldest_age: float | None  # seconds since the next ready message was sent
    enqueue_rate: float  # Both rates are messages a second, over the last 5 to 10 seconds.
    ack_rate: float
    totals: dict[str, int]  # The totals count from when the queue was created.
    address: str = ""  # The address names it in any route, whatever its kind.
    oldest_pending: float | None = None  # seconds for which a consumer has held a message
    # This lists what is amiss, the most urgent first: held_too_long, growing, prefetched, behind,
    # dead_letters, no_consumers or paused.
    attention: list[str] = field(default_factory=list)
    # For each of those that the trend shows, this says since when it has held, in ms since 1970.
    since: dict[str, int] = field(default_factory=dict)
    may_manage: bool = False  # The user may change it.
    # The user may see and change only the dead letters from what it manages, and the figures count only
    # those.
    is_share: bool = False
    is_in_use: bool = False  # It has consumers, even draining ones, and so cannot be deleted.

    @staticmethod
    def of(
        figures: Figures,
        *,
        dead_letters: bool = False,
        oldest_pending: float | None = None,
        may_manage: bool = False,
        stored_backlogs: bytes = b"",
    ) -> "QueueView":
        view = QueueView(
            name=figures.queue.name,
            ready=figures.ready,
            pending=figures.pending,
            delayed=figures.delayed,
            paged=figures.total("paged") + figures.total("stubs") - figures.total("paged_stubs"),
            consumers=figures.consumers,
            paused=bool(figures.total("paused")),
            rate_limited=figures.is_rate_limited,
            dead_letters=dead_letters,
            oldest_age=max(0, now_ms() - figures.oldest) / 1000 if figures.oldest else None,
            enqueue_rate=figures.rate("enqueued"),
            ack_rate=figures.rate("acked"),
            totals={name: figures.total(name) for name in TOTALS},
            address=address_of(figures.queue),
            oldest_pending=oldest_pending,
            may_manage=may_manage,
            is_in_use=figures.is_in_use,
        )
        if (view.ready or view.pending) and figures.queue.kind is not Kind.STREAM:
            depths = view.ready, view.pending, view.consumers
            view.since.update(backlogs.troubles_of(stored_backlogs, view.address, *depths))
            view.attention.extend(sorted({*view._troubles(), *view.since}, key=REASONS.index))
        return view

    def _troubles(self) -> list[str]:
        # A bridge or a move keeps one message in a queue of its own, which nobody should purge.
        is_a_note = self.address.startswith(f"/queue/{OWN_PREFIX}")
        is_live = self.ready and not (self.dead_letters or is_a_note)
        troubles = {
            "dead_letters": self.ready and self.dead_letters,
            "paused": self.ready and self.paused,
            "no_consumers": is_live and not self.consumers,
            # The rates of the moment cannot tell growth from a burst, unless there is nobody to drain one.
            "growing": self.ready >= backlogs.LEAST and self.enqueue_rate and not self.consumers,
            "behind": is_live and self.consumers and (self.oldest_age or 0) > _LONG_WAITED,
            "held_too_long": (self.oldest_pending or 0) > _LONG_HELD,
        }
        return [name for name, is_so in troubles.items() if is_so]


@dataclass(frozen=True, slots=True)
class Created(QueueView):
    """The figures of a queue that has been asked for."""

    existed: bool = False  # It was there already.


@dataclass(frozen=True, slots=True)
class HolderView:
    """A connection that holds messages. A user who may not see that connection gets only the figures."""

    seconds: float  # It has held the message, or the oldest of them, for so long.
    count: int
    connection: str = ""
    client_id: str = ""
    user: str = ""
    peer: str = ""


@dataclass(frozen=True, slots=True)
class JobView:
    """The schedule and destinations of a scheduled job, or of a message that is delayed in its queue."""

    id: str  # It is cancelled by this.
    destinations: list[str]
    cron: str = ""
    period: int = 0  # ms
    repeat: int = 0  # So many turns follow the next one, or with -1 they go on for ever.
    refusal: str = ""  # This says why the job has to wait, if it was refused.
    key: str = ""  # This is the replace-id that it was sent with.
    zone: str = ""  # The cron entry is read in this time zone.
    lifetime: int = 0  # Each of a job's messages expires so many ms after it is sent, or with 0 never.
    is_in_queue: bool = False  # It is a delayed message or a retry, and is stored in its queue already.
    may_cancel: bool = True

    @staticmethod
    def of(stored: Envelope, zone: str) -> "JobView | None":
        if not (job := Job.of(stored)):
            return None
        destinations, schedule, headers = job.destinations, job.schedule, stored.headers()
        return JobView(
            headers.get(JOB_ID_HEADER, ""),
            [f"/{each.kind}/" if each.kind.is_temporary else address_of(each) for each in destinations],
            schedule.cron,
            schedule.period,
            job.repeats_left,
            headers.get(REFUSAL_HEADER, ""),
            key=job.replace_id,
            zone=zone if schedule.cron else "",
            lifetime=job.lifetime,
        )

    @staticmethod
    def of_delayed(stored: Envelope, job_id: str, queue: Destination, may_cancel: bool) -> "JobView":
        key = stored.headers().get(REPLACE_HEADER, "") if stored.flags & Flag.REPLACEABLE else ""
        return JobView(job_id, [address_of(queue)], key=key, is_in_queue=True, may_cancel=may_cancel)

    def as_delivered(self, headers: dict[str, str]) -> dict[str, str]:
        """Returns a job's stored headers without what the scheduler keeps in them for itself."""
        shown = {name: text for name, text in headers.items() if name not in (TERMS_HEADER, TURN_HEADER)}
        return shown | {REPLACE_HEADER: self.key} if self.key else shown


@dataclass(frozen=True, slots=True)
class MessageView:
    """A stored message, as a browse or an export shows it."""

    id: str
    handle: str  # The handle names this copy alone, and may be given wherever an id is taken.
    state: State
    sent: int  # ms since 1970; a retry or an import does not change it
    enqueued: int  # ms since 1970; a retry or an import stores the message afresh
    due: int | None  # ms since 1970, if it is delayed
    deliveries: int  # So many deliveries have ended without an ACK.
    size: int
    headers: dict[str, str]  # The headers are as a consumer would see them.
    body: str
    encoding: str  # The body is either "text" or "base64".
    truncated: bool
    dead: bool  # The broker dead-lettered it, so its origin can be believed.
    holder: HolderView | None = None  # A browse of pending messages gives this, if its node answers.
    job: JobView | None = None  # A listing of scheduled jobs gives this.

    @staticmethod
    def of(found: Found, stored: Envelope, state: State, most_bytes: int | None = None) -> "MessageView":
        """`stored` is the message that was found, with its body."""
        whole, headers = stored.body(), stored.all_headers()
        body, encoding = show_body(whole, most_bytes)
        return MessageView(
            id=stored.id.decode(errors="replace"),
            handle=handle_of(found.envelope),
            state=state,
            sent=_time_sent(stored.enqueued, headers.get("timestamp", "")),
            enqueued=stored.enqueued,
            due=found.place.get("due"),
            deliveries=stored.deliveries,
            size=len(whole),
            headers=headers,
            body=body,
            encoding=encoding,
            truncated=most_bytes is not None and most_bytes < len(whole),
            dead=bool(stored.flags & Flag.DEAD),
        )


@dataclass(frozen=True, slots=True)
class GroupView:
    """The figures of one of a stream's groups."""

    name: str
    address: str  # The address names it in any queue route.
    # The lag counts the entries that it has yet to be given. store/queries/lag.py says when it is None.
    lag: int | None
    pending: int
    delayed: int
    consumers: int
    queue: QueueView  # Its `ready` is the lag, or if that is unknown the stream's length.


@dataclass(frozen=True, slots=True)
class StreamView:
    """The figures of a stream and its groups."""

    name: str
    length: int
    enqueued: int
    trimmed: int
    groups: list[GroupView]


@dataclass(frozen=True, slots=True)
class DurableView:
    """A durable subscription, with the figures of its queue."""

    id: str
    client_id: str  # This is empty if the subscription was made in RabbitMQ's spelling.
    name: str
    topics: list[str]
    selector: str
    queue: QueueView


@dataclass(slots=True)
class TopicView:
    """A topic that has subscribers or has lately had messages. Its totals restart with each node.

    Durable subscriptions, virtual-topic queues and wildcards count, among both consumers and dispatches. In
    the API, a wildcard has the sums of the topics that it matches.
    """

    name: str
    consumers: int = 0
    enqueued: int = 0
    dispatched: int = 0  # So many copies were made for subscribers, whether or not they have had them yet.
    waiting: int = 0  # So many messages are ready or delayed in the queues that take its copies.


@dataclass(frozen=True, slots=True)
class SubscriberView:
    """Something that takes a topic's messages."""

    kind: str  # The kind is "live", "durable" or "virtual".
    name: str  # The name is a live subscriber's connection id, or else its queue's address.
    topics: list[str]
    selector: str
    client_id: str = ""
    queue: QueueView | None = None


@dataclass(frozen=True, slots=True)
class SubscriptionView:
    """One of a connection's subscriptions."""

    destinations: list[str]
    ack: str
    prefetch: int
    selector: str
    unacked: int
    draining: bool
    durable: str  # This is its address if it is durable, and otherwise empty.
    stalled: bool = False  # Its messages were released or timed out, and it gets none until it answers.


@dataclass(frozen=True, slots=True)
class ConnectionView:
    """A client's connection to one of the nodes. A user who may not see it gets only its figures."""

    id: str
    node: str
    peer: str
    user: str
    client_id: str
    opened: int  # ms since 1970
    memory: int
    subscription_count: int
    subscriptions: list[SubscriptionView] = field(default_factory=list)  # At most 100 are listed.


@dataclass(frozen=True, slots=True)
class NodeView:
    """One of the broker's processes."""

    id: str
    answering: bool  # A node that does not answer is dead or stuck, and the other fields are unknown.
    host: str = ""
    pid: int = 0
    version: str = ""
    started: int = 0  # ms since 1970
    connections: int = 0
    lost_to_lag: int = 0  # Its lagging subscribers have lost so many topic messages.
    warnings: list[str] = field(default_factory=list)  # They are those of its health check.
    differs_in: list[str] = field(default_factory=list)  # These settings differ from the answering node's.


@dataclass(frozen=True, slots=True)
class Overview:
    """The sums of the queues' figures, and the memory of Redis."""

    queues: int
    ready: int
    pending: int
    delayed: int
    consumers: int
    enqueue_rate: float
    ack_rate: float
    totals: dict[str, int]  # For a monitor, the totals include queues that no longer exist.
    redis_memory: int
    redis_max_memory: int  # It is 0 if there is no limit.
