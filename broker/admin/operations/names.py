"""Reads and writes the names by which operators refer to destinations and messages.

An *address* names a queue of any kind or a stream, as in `/durable/ID`. A *handle* names one stored message,
which an id does not, since all the copies of a message have its id.
"""

import difflib
import hashlib
import re
from datetime import tzinfo
from urllib.parse import quote, unquote

from broker.config import Settings
from broker.delivery.consumer.options import Durable
from broker.model.destination import Destination, Kind, group_of, stream_and_group
from broker.model.envelope import Envelope
from broker.model.errors import ClientError, quoted
from broker.model.message import Flag, now_ms
from broker.model.units import past_time
from broker.stomp.dialects.addresses import Addresses

ENTRY_ID = re.compile(r"[0-9]{1,19}-[0-9]{1,19}")

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_KINDS = (Kind.QUEUE, Kind.DURABLE, Kind.GROUP, Kind.STREAM)

_SEPARATOR = "."  # No message id has this character.


def destinations(text: str, settings: Settings) -> tuple[Destination, ...]:
    """Reads a destination's name as a STOMP client would mean it."""
    return Addresses(settings, token=lambda: "").read(text)


def stored_at(address: str) -> Destination:
    """Reads `/queue/NAME`, `/durable/ID`, `/group/STREAM/GROUP` or `/stream/NAME`.

    Anything else is a queue's name as it stands, so that a wildcard or a comma means nothing special.
    """
    kind = next((each for each in _KINDS if address.startswith(f"/{each}/")), Kind.QUEUE)
    name = address.removeprefix(f"/{kind}/")
    if not name or _CONTROL_CHARACTER.search(name):
        raise ClientError(f"{quoted(name)} cannot be a {kind}'s name")
    if kind is not Kind.GROUP:
        return Destination(kind, name)
    stream, _, group = name.rpartition("/")
    if not (stream and group):
        raise ClientError(f"{quoted(address)} does not name a stream's group; write /group/STREAM/GROUP")
    return group_of(Destination(Kind.STREAM, stream), unquote(group))


def address_of(destination: Destination) -> str:
    """Returns a destination's address, which is the spelling that `stored_at` reads."""
    if destination.kind is not Kind.GROUP:
        return str(destination)
    stream, group = stream_and_group(destination)
    escaped = re.sub(r"[%/]", lambda match: quote(match[0], safe=""), group)
    return f"/group/{stream.name}/{escaped}"


def respelling_of(address: str) -> str:
    """Returns words that give the addresses for RabbitMQ's /amq/queue/NAME, or "" for any other text."""
    if (name := address.removeprefix("/amq/queue/")) == address:
        return ""
    queue, durable = Destination(Kind.QUEUE, name), Durable.named(name).queue
    return f"; write {quoted(str(queue))}, or {quoted(str(durable))} if x-queue-name made it"


def check_prefix(text: str) -> None:
    """Refuses a name such as `/queues/redo`, which would make a queue of that whole name."""
    if match := re.fullmatch(r"/([^/]+)/(.+)", text):
        kinds = [*_KINDS, Kind.TOPIC]
        near = difflib.get_close_matches(match[1].lower(), kinds, 1, 0.75)
        if near and match[1] not in kinds:
            raise ClientError(
                f"{quoted(text)} looks mistyped; did you mean {quoted(f'/{near[0]}/{match[2]}')}?"
                " For a queue of just that name, put /queue/ before it"
            )


def new_queue(name: str, settings: Settings) -> Destination:
    """Reads the name of a queue that may not exist yet, and refuses one that STOMP would read otherwise.

    A queue with a name such as `/topic/a` would hide its messages from clients.
    """
    queue = stored_at(name)
    if queue.kind is not Kind.QUEUE or destinations(name, settings) != (queue,):
        raise ClientError(f"{quoted(name)} is not the plain name of one queue, such as /queue/orders")
    return queue


def entry_at(text: str, zone: tzinfo, *, last: bool = False) -> str:
    """Reads a stream entry's id, or a time, which gives the first or `last` id of that moment."""
    if ENTRY_ID.fullmatch(text := text.strip()):
        return text
    return f"{past_time(text, 1000 * now_ms(), zone) // 1000}-{2**64 - 1 if last else 0}"


def handle_of(stored: Envelope) -> str:
    """Returns a message's handle, which is its id and a digest.

    The digest covers what stays the same while the message moves up its queue or is delivered and returned.
    Messages that share a handle are alike in every way, so any of them can stand for another.
    """
    stored = stored.cleared()
    headers, enqueued = stored.headers(), stored.enqueued
    if b"-" not in stored.id:  # A bare body from another program is dated afresh each time it is read.
        headers["timestamp"], enqueued = "", 0
    traits = (
        stored.flags & ~Flag.STUB,
        stored.priority,
        enqueued,
        stored.expires,
        headers,
        stored.body_checksum(),
    )
    digest = hashlib.blake2b(ascii(traits).encode(), digest_size=5).hexdigest()
    return stored.id.decode(errors="replace") + _SEPARATOR + digest


def is_handle(text: str) -> bool:
    return _SEPARATOR in text


def is_named(stored: Envelope, id_or_handle: str) -> bool:
    """Returns whether a message has this id or this handle."""
    message_id, separator, _ = id_or_handle.partition(_SEPARATOR)
    if stored.id.decode(errors="replace") != message_id:
        return False
    return not separator or handle_of(stored) == id_or_handle
