"""Reads the headers of a SEND into a `Message`.

Most headers are passed on to consumers as they are. Those that ask something of the broker have a reader in
`_READERS`, which is given them after they are taken out of the message. The commonest of those can also be
read from a run of repeated frames, as the `COLUMNS` of a `Series`.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from broker.delivery.publishing.broadcast import has_glob
from broker.delivery.publishing.publisher import Target
from broker.model.declaration import Declaration, Terms
from broker.model.destination import Destination
from broker.model.errors import ClientError, quoted
from broker.model.message import (
    DEFAULT_PRIORITY,
    GROUP_HEADER,
    HIGHEST_PRIORITY,
    KEY_TOPIC_HEADER,
    LATEST_TIME,
    REPLACE_HEADER,
    USER_HEADER,
    Flag,
    Message,
    Series,
    flags_for,
    now_ms,
)
from broker.model.schedule import FOREVER, Schedule, next_cron_time
from broker.stomp.dialects.addresses import Resolved
from broker.stomp.dialects.declaring import read_declaration
from broker.stomp.dialects.dialect import Dialect
from broker.stomp.dialects.table import TABLE, check_supported
from broker.stomp.headers import REPLACE_HEADERS, Headers, first_of, flag, number, optional
from frames import Frame, encode_headers
from frames.repeats import WORD, Column, Run


def _read_priority(headers: Headers, message: Message) -> None:
    if (priority := number(headers, "priority", least=-LATEST_TIME)) is not None:
        message.priority = max(0, min(priority, HIGHEST_PRIORITY))


def _read_timestamp(headers: Headers, message: Message) -> None:
    if (timestamp := number(headers, "timestamp")) is not None:
        message.headers["timestamp"] = str(timestamp)


def _is_lifetime(expiration: str) -> bool:
    """Whether an `expiration` header is a number of ms, or empty.

    Anything else is an application's own, such as the date on a card.
    """
    return expiration.strip().removesuffix(".0").isdigit() or not expiration.strip()


def _read_expiry(headers: Headers, message: Message) -> None:
    """Sets when the message expires.

    `expires` is a time, and `expiration` and `x-message-ttl` are lifetimes. The earliest counts.
    """
    times = [max(0, number(headers, "expires", least=-LATEST_TIME) or 0)]
    for name in ("expiration", "x-message-ttl"):
        if name == "expiration" and not _is_lifetime(text := headers.get(name, "0")):
            message.headers[name] = text
        elif (lifetime := number(headers, name)) is not None:
            times.append(min(now_ms() + lifetime, LATEST_TIME))
            message.headers[name] = str(lifetime)
    message.expires = min(filter(None, times), default=0)


def read_delay(headers: Headers) -> int | None:
    """Returns the delay in ms that a SEND or NACK asks for, or None if it asks for none.

    A negative `x-delay` is ignored, since RabbitMQ marks a delay that has been served with a minus sign.
    """
    delays = number(headers, "AMQ_SCHEDULED_DELAY"), number(headers, "x-delay", least=-LATEST_TIME)
    given = [delay for delay in delays if delay is not None and delay >= 0]
    if not given:
        return None
    return given[0] or given[-1]


def _read_schedule(headers: Headers, message: Message) -> None:
    schedule = Schedule(
        at=number(headers, "AMQ_SCHEDULED_TIME") or 0,
        delay=read_delay(headers) or 0,
        period=number(headers, "AMQ_SCHEDULED_PERIOD") or 0,
        repeat=number(headers, "AMQ_SCHEDULED_REPEAT", least=FOREVER) or 0,
        cron=optional(headers, "AMQ_SCHEDULED_CRON") or "",
    )
    if schedule.repeat == FOREVER and (schedule.cron or not schedule.period):
        raise ClientError("AMQ_SCHEDULED_REPEAT:-1 needs an AMQ_SCHEDULED_PERIOD, and no AMQ_SCHEDULED_CRON")
    if schedule.cron:
        next_cron_time(schedule.cron, min(schedule.at, now_ms()) or now_ms())
    if schedule.at or schedule.delay or not schedule.is_once:
        message.schedule = schedule


def _read_group(headers: Headers, message: Message) -> None:
    if (sequence := number(headers, "JMSXGroupSeq", least=-LATEST_TIME)) is not None:
        message.headers["JMSXGroupSeq"] = str(sequence)
    if group := optional(headers, GROUP_HEADER):
        message.headers[GROUP_HEADER] = group
        message.flags |= flags_for(message.headers)


def _read_replace_id(headers: Headers, message: Message) -> None:
    message.headers.update({name: headers[name] for name in REPLACE_HEADERS if name in headers})
    if replace_id := first_of(headers, *REPLACE_HEADERS):
        message.headers[REPLACE_HEADER] = replace_id
        message.flags |= Flag.REPLACEABLE


def _read_replaces(headers: Headers, message: Message) -> None:
    message.replaces = flag(headers, "replace-existing", default=True)


def _read_cancel_id(headers: Headers, message: Message) -> None:
    message.cancel_id = headers["cancel-id"].strip()
    if not message.cancel_id:
        raise ClientError("cancel-id is empty; give the replace-id of the message to cancel")


def _check_cancel(message: Message) -> None:
    if message.schedule or message.broadcast or message.flags & Flag.REPLACEABLE:
        raise ClientError("cancel-id stores nothing, so it takes no replace-id, delay or broadcast")
    if message.body.strip():
        raise ClientError("cancel-id stores nothing, so it takes no body")


def _read_wants_id(headers: Headers, message: Message) -> None:
    message.wants_id = flag(headers, WANTS_ID)


def _read_retain(headers: Headers, message: Message) -> None:
    message.retain = flag(headers, "ActiveMQ.Retain")


def _read_body_type(headers: Headers, message: Message) -> None:
    """Applies `amq-msg-type`. Consumers tell bytes from text by whether there is a content-length."""
    kind = headers["amq-msg-type"].strip().lower()
    if kind == "bytes":
        message.headers["content-length"] = str(len(message.body))
    elif kind == "text" and b"\0" not in message.body:
        message.headers.pop("content-length", None)


def _drop(headers: Headers, message: Message) -> None:
    """Reads nothing, so that the header is not passed on.

    The broker writes these headers itself, and a client that forwards a message may send them back.
    """


def _read_dedupe_id(headers: Headers, message: Message) -> None:
    message.dedupe_id = first_of(headers, *_DEDUPE_IDS) or ""
    message.headers.update({name: headers[name] for name in _DEDUPE_IDS if name in headers})


def _read_broadcast(headers: Headers, message: Message) -> None:
    try:
        message.broadcast = flag(headers, "broadcast")
    except ClientError:  # A value that is neither true nor false is an application's own.
        message.headers["broadcast"] = headers["broadcast"]


def _delivery_mode(text: str) -> str:
    """Converts a JMSDeliveryMode into a value for `persistent`."""
    if (mode := text.strip().upper()) not in ("PERSISTENT", "NON_PERSISTENT", "2", "1", "TRUE", "FALSE"):
        raise ClientError(f"JMSDeliveryMode must be PERSISTENT or NON_PERSISTENT, not {quoted(text)}")
    return str(mode in ("PERSISTENT", "2", "TRUE")).lower()


def _reply_to(text: str) -> str:
    """Converts a JMSReplyTo into a value for `reply-to`. As JMS spells it, a bare name is a queue's."""
    scheme, found, name = text.strip().partition("://")
    if found:
        return f"/{scheme}/{name}"
    return text if text.startswith("/") else f"/queue/{text}"


# These are other names for headers. Each has the usual name and a function that converts its value, and wins
# if a frame has both.
_ALIASES: dict[str, tuple[str, Callable[[str], str]]] = {
    "JMSType": ("type", str),
    "JMSCorrelationID": ("correlation-id", str),
    "JMSReplyTo": ("reply-to", _reply_to),
    "JMSPriority": ("priority", str),
    "JMSExpiration": ("expires", str),
    "JMSTimestamp": ("timestamp", str),
    "JMSDeliveryMode": ("persistent", _delivery_mode),
    "_AMQ_SCHED_DELIVERY": ("AMQ_SCHEDULED_TIME", str),
    "_AMQ_GROUP_ID": (GROUP_HEADER, str),
    "_AMQ_GROUP_SEQUENCE": ("JMSXGroupSeq", str),
}
WANTS_ID = "receipt-message-id"
_DEDUPE_IDS = ("dedupe-id", "_AMQ_DUPL_ID")
# These headers are taken out of a message and given to their reader, which may put them back.
_READERS: dict[str, Callable[[Headers, Message], None]] = {
    "priority": _read_priority,
    "timestamp": _read_timestamp,
    **dict.fromkeys(("expires", "expiration", "x-message-ttl"), _read_expiry),
    **dict.fromkeys(
        (f"AMQ_SCHEDULED_{x}" for x in ("DELAY", "PERIOD", "REPEAT", "CRON", "TIME")), _read_schedule
    ),
    "x-delay": _read_schedule,
    **dict.fromkeys((GROUP_HEADER, "JMSXGroupSeq"), _read_group),
    "ActiveMQ.Retain": _read_retain,
    "amq-msg-type": _read_body_type,
    **dict.fromkeys(("message-id", "subscription", "ack", "redelivered", "delivery-count"), _drop),
    **dict.fromkeys(
        ("browser", "ActiveMQ.Retained", "JMSXUserID", "JMSRedelivered", "JMSXDeliveryCount"), _drop
    ),
    **dict.fromkeys(_DEDUPE_IDS, _read_dedupe_id),
    **dict.fromkeys(REPLACE_HEADERS, _read_replace_id),
    "replace-existing": _read_replaces,
    KEY_TOPIC_HEADER: _drop,
    "cancel-id": _read_cancel_id,
    WANTS_ID: _read_wants_id,
    "broadcast": _read_broadcast,
}
_HAS_A_READER = frozenset(_READERS)
# A plain SEND may have these headers. `fits_a_series` and `is_plain` look at those that can ask for
# something.
_READ_ONLY_AT_TIMES = {"destination", "content-length", "persistent", "reply-to", "user-id"}
# A SEND with any of these headers is not plain.
_SPECIAL = _HAS_A_READER | {*TABLE["SEND"].honoured.split(), *TABLE["SEND"].refused} - _READ_ONLY_AT_TIMES
# A frame whose special headers are all among these declares nothing, and uses none of `_ALIASES`.
_USUAL_OPTIONS = frozenset(name for name, reader in _READERS.items() if reader is not _drop)
_MOST_PRIORITIES = HIGHEST_PRIORITY + 1  # The usual x-max-priority is 10, so 10 is taken as 9.


# A repeat may have these headers, with values that are in range and have one spelling. The readers above deal
# with every other value, since its frame is parsed in full.
_NUMBER = rb"0|[1-9][0-9]{0,14}+"
COLUMNS = (
    Column(b"priority", rb"[0-9]", is_kept=False),
    Column(b"expires", _NUMBER, is_kept=False),
    Column(b"expiration", _NUMBER),
    Column(b"timestamp", _NUMBER),
    Column(b"JMSXGroupID", WORD),
    Column(b"JMSXGroupSeq", rb"0|-?[1-9][0-9]{0,14}+"),
    Column(b"replace-id", WORD),
    Column(b"dedupe-id", WORD),
)
# The messages of a series all have the same of these headers, so what one frame has meant by them holds for
# all.
SHARED_HEADERS = (
    WANTS_ID,
    *(
        "persistent",
        "reply-to",
        "auto-delete",
        "x-queue-type",
        "x-message-ttl",
        "x-expires",
        "x-max-priority",
    ),
    *(
        "x-max-length",
        "x-max-length-bytes",
        "x-overflow",
        "x-dead-letter-exchange",
        "x-dead-letter-routing-key",
    ),
)
_NOT_IN_A_SERIES = _SPECIAL - {"transaction", *SHARED_HEADERS, *(column.name.decode() for column in COLUMNS)}


@dataclass(frozen=True, slots=True)
class Meaning:
    """What a SEND that was parsed in full has settled for its repeats, by its `SHARED_HEADERS`."""

    destination: Destination
    lines: bytes  # Each message has these header lines before its own.
    is_persistent: bool
    declaration: Declaration | None
    wants_ids: bool
    lifetime: int | None  # ms
    highest_priority: int  # It is 0 unless the queue is declared to have priorities.


def meaning_of(headers: Headers, target: Target, message: Message | None) -> Meaning:
    """Takes the headers of a SEND that has been read, which are therefore as consumers get them.

    `message` is what they were read into, unless the SEND was plain.
    """
    declaration = message.declaration if message else None
    shared = {name: headers[name] for name in SHARED_HEADERS if name in headers}
    return Meaning(
        target.destination,
        target.lines + encode_headers(shared),
        "persistent" in shared,
        declaration,
        wants_ids=bool(message and message.wants_id),
        lifetime=number(shared, "x-message-ttl") if "x-message-ttl" in shared else None,
        highest_priority=(declaration and number(shared, "x-max-priority")) or 0,
    )


def fits_a_series(headers: Headers, dialect: Dialect) -> bool:
    """Whether a `Series` can stand for SENDs with these headers."""
    return (
        _NOT_IN_A_SERIES.isdisjoint(headers)
        and USER_HEADER not in "".join(headers)
        and not (dialect.is_rabbitmq and "user-id" in headers)
    )


def reply_addresses(headers: Headers) -> list[str]:
    """Returns what a SEND gives as its `reply-to`, under either name."""
    given = [
        headers.get("reply-to", ""),
        headers.get("JMSReplyTo", "").strip() and _reply_to(headers["JMSReplyTo"]),
    ]
    return [text for text in given if text.strip()]


def is_plain(headers: Headers) -> bool:
    """Whether the headers of a SEND that fits a series are all passed on as they are."""
    return (
        _SPECIAL.isdisjoint(headers)
        and headers.get("persistent", "true") == "true"
        and "temp-" not in headers.get("reply-to", "")
    )


def read_series(run: Run) -> Series:
    """Returns the messages of a run of repeated SENDs."""
    meaning: Meaning = run.meaning
    series = Series(meaning.lines, run.lines, run.bodies)
    series.declaration, series.wants_ids = meaning.declaration, meaning.wants_ids
    if run.columns:
        _read_columns(run.columns, series)
    if meaning.lifetime is not None:
        _limit_lifetimes(series, [meaning.lifetime] * len(run.bodies))
    if meaning.highest_priority:  # This is as `_fit_priority` has it.
        given = run.columns.get(b"priority") or [None] * len(run.bodies)
        series.priorities = [min(int(each or 0), meaning.highest_priority) for each in given]
    return series


def _limit_lifetimes(series: Series, lifetimes: Sequence[bytes | int | None]) -> None:
    now, series.is_ordinary = now_ms(), False
    series.expiries = [
        expires if lifetime is None else min(now + int(lifetime), expires or LATEST_TIME)
        for lifetime, expires in zip(lifetimes, series.expiries, strict=False)
    ]


def _read_columns(columns: dict[bytes, list[Any]], series: Series) -> None:
    absent = itertools.repeat(None)
    if priorities := columns.get(b"priority"):
        series.priorities = [int(each) if each else DEFAULT_PRIORITY for each in priorities]
    if expiries := columns.get(b"expires"):
        series.expiries, series.is_ordinary = [int(each) if each else 0 for each in expiries], False
    if lifetimes := columns.get(b"expiration"):
        _limit_lifetimes(series, lifetimes)
    if timestamps := columns.get(b"timestamp"):
        series.has_timestamps, stamp = True, b"timestamp:%d\n" % now_ms()
        if not all(timestamps):
            series.lines = [lines if own else stamp + lines for own, lines in zip(timestamps, series.lines)]
    if groups := columns.get(b"JMSXGroupID"):
        series.is_ordinary = False
        series.flags = [
            (Flag.GROUPED | (Flag.CLOSES_GROUP if sequence and sequence.startswith(b"-") else 0))
            if group
            else 0
            for group, sequence in zip(groups, columns.get(b"JMSXGroupSeq", absent), strict=False)
        ]
    if replace_ids := columns.get(b"replace-id"):
        series.is_ordinary = False
        series.flags = [
            flags | Flag.REPLACEABLE if replace_id else flags
            for replace_id, flags in zip(replace_ids, series.flags, strict=False)
        ]
    if dedupe_ids := columns.get(b"dedupe-id"):
        series.dedupe_ids = [each.decode().replace("\\c", ":") if each else "" for each in dedupe_ids]


def wants_broadcast(headers: Headers) -> bool:
    return headers.get("broadcast", "").strip().lower() in ("true", "1")


def _check_for_rabbitmq(headers: Headers, user: str) -> None:
    """Refuses the values of `expiration` and `user-id` that RabbitMQ refuses."""
    if not _is_lifetime(headers.get("expiration", "")):
        raise ClientError(f"expiration must be a number of ms, not {quoted(headers['expiration'])}")
    if headers.get("user-id", user) != user:
        raise ClientError(f"user-id must be the connection's own user, {quoted(user)}")


def _fit_priority(headers: Headers) -> None:
    """Holds `priority` to the frame's `x-max-priority`, if it has one.

    On a queue that is declared to have priorities, a message that names none has the lowest.
    """
    if highest := number(headers, "x-max-priority"):
        priority = min(number(headers, "priority", least=-LATEST_TIME) or 0, highest)
        if priority > _MOST_PRIORITIES:
            raise ClientError(
                f"priorities above {_MOST_PRIORITIES} are not told apart; use 0 to {HIGHEST_PRIORITY}"
            )
        headers["priority"] = str(priority)


def read_message(frame: Frame, target: Resolved, dialect: Dialect, user: str, longest: int) -> Message:
    """Returns the message that a SEND carries. Raises ClientError.

    The frame's headers become the message's, and are changed in place. The caller has removed `destination`
    and `transaction`.
    """
    headers = frame.headers
    message = Message(headers, frame.body)
    if dialect.is_rabbitmq:
        _check_for_rabbitmq(headers, user)
    if "content-length" in headers:
        headers["content-length"] = str(len(frame.body))
    if target.unless_alias or not _USUAL_OPTIONS.issuperset(_SPECIAL.intersection(headers)):
        _read_rare_headers(message, target, longest)
    if headers.get("persistent", "true") != "true" and headers.pop("persistent").strip().lower() == "true":
        # A false value is left out, since some clients only test whether the header is there.
        headers["persistent"] = "true"
    if not _HAS_A_READER.isdisjoint(headers):
        taken = {name: headers.pop(name) for name in list(headers) if name in _READERS}
        for reader in dict.fromkeys(map(_READERS.__getitem__, taken)):
            reader(taken, message)
    if "broadcast" in headers and has_glob(target.destinations):
        # With a glob, a value that is neither true nor false is a slip, and this raises the error that says
        # so.
        flag(headers, "broadcast")
    if message.cancel_id:
        _check_cancel(message)
    return message


def _read_rare_headers(message: Message, target: Resolved, longest: int) -> None:
    """Deals with the headers that few SENDs have: unsupported ones, other names, and declarations."""
    headers, auto_delete = message.headers, False
    check_supported("SEND", headers)
    for alias in _ALIASES.keys() & headers.keys():
        name, convert = _ALIASES[alias]
        # Artemis's consumers read a group under Artemis's names, so those are passed on too.
        headers[name] = convert(headers[alias] if alias.startswith("_AMQ_GROUP_") else headers.pop(alias))
    if headers.get("destination-type", "").strip().upper() in ("ANYCAST", "MULTICAST"):
        del headers["destination-type"]
    with contextlib.suppress(ClientError):  # Any other value is an application's own.
        auto_delete = flag(headers, "auto-delete")
    _fit_priority(headers)
    message.declaration = read_declaration(headers, target, longest, Terms(auto_delete=auto_delete))
