"""Makes the message that takes the place of a dead letter which an operator has corrected."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from broker.admin.operations.dead_letters import DEAD_LETTER_HEADERS, revived
from broker.admin.operations.listings import Listings
from broker.admin.operations.names import destinations
from broker.delivery.connection.guard import sign
from broker.delivery.publishing.broadcast import objection
from broker.model import envelope
from broker.model.destination import Destination, Kind, stream_and_group
from broker.model.envelope import Envelope
from broker.model.errors import ClientError, Conflict, quoted
from broker.model.message import HIGHEST_PRIORITY, LOSS_HEADER, USER_HEADER, Message, flags_for
from broker.stomp.dialects.table import TABLE
from frames import FrameError, encode_headers

# The broker writes these, so a correction can neither set nor remove them.
_FIXED_HEADERS = frozenset(
    {
        *("message-id", "destination", "timestamp", "expires", "content-length", "offset"),
        *("redelivered", "delivery-count", "subscription", "ack", "receipt", USER_HEADER, LOSS_HEADER),
        *DEAD_LETTER_HEADERS,
    }
)
# These tell the broker how to take a SEND, and would do nothing in a stored message.
_ONLY_FOR_SENDS = {*TABLE["SEND"].honoured.split(), *TABLE["SEND"].refused} - {
    *("persistent", "priority", "reply-to", "replace-id", "amq-msg-type", "JMSXGroupID", "JMSXGroupSeq")
}


@dataclass(frozen=True, slots=True)
class Correction:
    """Says what is to change in a message."""

    body: bytes | None  # None leaves the body as it is.
    headers: Mapping[str, str | None]  # None removes a header. Those that are not named stay.


async def corrected(listings: Listings, dead: Envelope, origin: Destination, correction: Correction) -> bytes:
    """Returns the envelope that is to go to the origin, under the dead letter's id. Raises ClientError.

    The user chooses what it says, and so needs leave to write there, and becomes its sender.
    """
    broker, permissions = listings.broker, listings.permissions
    live = envelope.unpack(revived(dead, origin))
    permissions.check_write(_sent_to(origin, live))
    body = await _old_body(listings, dead) if correction.body is None else correction.body
    message = Message(live.headers(), body, live.priority)
    for name, value in correction.headers.items():
        _change_header(listings, message, name, value)
    message.headers.pop(LOSS_HEADER, None)
    if "content-length" in message.headers or b"\0" in body:
        message.headers["content-length"] = str(len(body))
    if permissions.name:
        sign(message.headers, permissions.name)
    message.flags = flags_for(message.headers)

    if len(body) > broker.settings.max_body_size:
        raise ClientError("the body is over max_body_size")
    try:
        # The room is doubled, since the broker adds headers of its own to those that a SEND may have.
        if len(encode_headers(message.headers)) > 2 * broker.settings.max_header_size:
            raise ClientError("the headers are over max_header_size")
    except FrameError as error:
        raise ClientError(str(error)) from None
    if misfit := objection(broker.policies.of(origin), message):
        raise ClientError(f"{quoted(str(origin))} cannot take it: {misfit}")
    return envelope.pack(message, dead.id)


def _sent_to(origin: Destination, live: Envelope) -> Destination:
    """Returns the destination that a client would have to write to, for a message to reach this queue."""
    if origin.kind is Kind.DURABLE:
        return Destination(Kind.TOPIC, live.headers()["destination"].removeprefix("/topic/"))
    return stream_and_group(origin)[0] if origin.kind is Kind.GROUP else origin


async def _old_body(listings: Listings, dead: Envelope) -> bytes:
    whole = await listings.broker.store.bodies.read_if_stored(dead)
    if not whole:
        raise Conflict("the message has just left its queue")
    if loss := whole.loss():
        raise Conflict(f"its body is lost, so it needs a new one: {loss}")
    return whole.body()


def _change_header(listings: Listings, message: Message, name: str, value: str | None) -> None:
    """Sets or removes one header, or raises ClientError if the change would not do what it seems to."""
    if not name or name != name.strip():
        raise ClientError(f"{quoted(name)} cannot be a header's name")
    if name in _FIXED_HEADERS:
        raise ClientError(f"the broker sets the header {quoted(name)} itself")
    if name == "priority":
        if value is None or value not in map(str, range(HIGHEST_PRIORITY + 1)):
            raise ClientError(f"priority must be a number from 0 to {HIGHEST_PRIORITY}")
        message.priority = int(value)
        return
    if value is None:
        message.headers.pop(name, None)
        return
    if name in _ONLY_FOR_SENDS:
        raise ClientError(f"the header {quoted(name)} has an effect only on a SEND")
    if name == "JMSXGroupSeq" and not re.fullmatch(r"-?[0-9]{1,18}", value):
        raise ClientError("JMSXGroupSeq must be a whole number")
    if name == "reply-to":  # A worker may reply where the user could not write, so this is as for a SEND.
        for destination in destinations(value, listings.broker.settings):
            listings.permissions.check_write(destination)
    message.headers[name] = value
