"""Turns the source's messages into lines, which are in the form that Hoofbeat imports."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from broker.bridge.bodies import AS_JSON, UNCONVERTED
from broker.bridge.source import Product
from broker.model.message import GROUP_HEADER, now_ms
from frames import Frame

Line = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Rules:
    """What the user has said about the things that the source does not show over STOMP."""

    group_from: str | None = None  # This header names the group of a message that comes with none.
    take_empty: bool = False  # A message that comes with no body is believed to have none.


def line_of(frame: Frame, product: Product, rules: Rules) -> Line:
    """Turns a message from the source into a line to import, with its headers as Hoofbeat spells them."""
    headers = dict(frame.headers)
    line: Line = {"headers": headers}
    try:
        line["body"] = frame.body.decode()
    except UnicodeDecodeError:
        line |= {"body": base64.b64encode(frame.body).decode(), "encoding": "base64"}
    if headers.get("persistent") != "true":  # Some clients only test for the header.
        headers.pop("persistent", None)
    if product.has_lasting_ids:
        headers.setdefault("original-message-id", product.lasting_id(frame))
    match product:
        case Product.HOOFBEAT:
            line["id"] = headers["message-id"]
        case Product.ACTIVEMQ if headers.get("transformation") in (AS_JSON, UNCONVERTED):
            del headers["transformation"]
        case Product.RABBITMQ:
            _from_rabbitmq(headers)
        case Product.ARTEMIS:
            _from_artemis(headers)
    if rules.group_from and not headers.get(GROUP_HEADER) and (group := headers.get(rules.group_from)):
        headers[GROUP_HEADER] = group
    return line


def _from_rabbitmq(headers: dict[str, str]) -> None:
    for name in ("x-delivery-count", "x-acquired-count"):
        headers.pop(name, None)
    if "expires" in headers:  # There it is an application's own, and here it could drop the message.
        headers["original-expires"] = headers.pop("expires")
    if headers.get("expiration", "").isdecimal():  # It does not say how much of this is left.
        headers["expires"] = str(now_ms() + int(headers["expiration"]))
    if queue := headers.get("x-first-death-queue"):
        headers["original-destination"] = f"/queue/{queue}"
        headers["dlqDeliveryFailureCause"] = headers.get("x-first-death-reason", "")


def _from_artemis(headers: dict[str, str]) -> None:
    for name in ("receipt", "destination-type", "_AMQ_LARGE_SIZE"):  # These are about the SEND and the store.
        headers.pop(name, None)
    if group := headers.get("_AMQ_GROUP_ID"):
        headers[GROUP_HEADER] = group
        if sequence := headers.get("_AMQ_GROUP_SEQUENCE"):
            headers["JMSXGroupSeq"] = sequence
    if address := headers.get("_AMQ_ORIG_ADDRESS"):
        queue = headers.get("_AMQ_ORIG_QUEUE", address)
        is_shared = queue == address or headers.get("_AMQ_ORIG_ROUTING_TYPE") == "1"  # ANYCAST
        name = address.removeprefix("/queue/") if is_shared else f"{address}::{queue}"
        headers["original-destination"] = f"/queue/{name}"


def shortfalls(line: Line, rules: Rules) -> Iterator[str]:
    """Yields what will not be as it was in a message, worded to follow a count of messages."""
    headers = line["headers"]
    if "temp-" in (reply_to := headers.get("reply-to", "")) or reply_to.startswith("/reply-queue/"):
        yield "with a temporary reply-to, which does not exist here"
    is_from_topic = headers.get("original-destination", "").startswith("/topic/")
    if is_from_topic and "originalExpiration" in headers and "original-queue" not in headers:
        yield "dead-lettered from a topic, which `retry` cannot send back; `move` can"
    if rules.group_from and not headers.get(GROUP_HEADER):
        yield f"with no `{rules.group_from}`, and so in no group"
    if "original-expires" in headers:
        yield "with an application's own `expires`, which becomes `original-expires`"
    if headers.get("transformation", "").startswith(("jms-map-", "jms-object-")):
        yield "of JMS's map or object type, which become text"
