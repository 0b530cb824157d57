"""Turns the source's messages into lines for Hoofbeat's import route, and stores those."""

import base64
import json
from collections.abc import Iterator
from typing import Any

from broker.cli.api import Api, segment
from broker.cli.migrate.source import Product
from broker.model.message import GROUP_HEADER, now_ms
from frames import Frame

Line = dict[str, Any]

# A subscription with this transformation is given ActiveMQ's map and object messages as JSON.
AS_JSON = "jms-json"
_REQUEST_SIZE = 2**19  # bytes of lines, well under the broker's cap


def may_hide_its_body(frame: Frame, product: Product) -> bool:
    """Unless it is asked to convert them, ActiveMQ delivers map and object messages as empty text."""
    return product is Product.ACTIVEMQ and not frame.body and "content-length" not in frame.headers


def line_of(frame: Frame, product: Product) -> Line:
    headers = dict(frame.headers)
    line: Line = {"headers": headers}
    try:
        line["body"] = frame.body.decode()
    except UnicodeDecodeError:
        line |= {"body": base64.b64encode(frame.body).decode(), "encoding": "base64"}
    if headers.get("persistent") != "true":  # Some clients only test for the header.
        headers.pop("persistent", None)
    if product.has_lasting_ids:
        headers.setdefault("original-message-id", headers["message-id"])
    match product:
        case Product.HOOFBEAT:
            line["id"] = headers["message-id"]
        case Product.ACTIVEMQ if headers.get("transformation") == AS_JSON:
            del headers["transformation"]
        case Product.RABBITMQ:
            _from_rabbitmq(headers)
        case Product.ARTEMIS:
            _from_artemis(headers)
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
    if group := headers.pop("_AMQ_GROUP_ID", None):
        headers[GROUP_HEADER] = group
    if address := headers.get("_AMQ_ORIG_ADDRESS"):
        queue = headers.get("_AMQ_ORIG_QUEUE", address)
        is_shared = queue == address or headers.get("_AMQ_ORIG_ROUTING_TYPE") == "1"  # ANYCAST
        name = address.removeprefix("/queue/") if is_shared else f"{address}::{queue}"
        headers["original-destination"] = f"/queue/{name}"


def shortfalls(line: Line) -> Iterator[str]:
    """What will not be as it was, worded to follow a count of messages."""
    headers = line["headers"]
    if "temp-" in (reply_to := headers.get("reply-to", "")) or reply_to.startswith("/reply-queue/"):
        yield "with a temporary reply-to, which does not exist here"
    is_from_topic = headers.get("original-destination", "").startswith("/topic/")
    if is_from_topic and "originalExpiration" in headers and "original-queue" not in headers:
        yield "dead-lettered from a topic, which `retry` cannot send back; `move` can"
    if "original-expires" in headers:
        yield "with an application's own `expires`, which becomes `original-expires`"
    if headers.get("transformation", "").startswith(("jms-map-", "jms-object-")):
        yield "of JMS's map or object type, which become text"


def store(api: Api, target: str, lines: list[Line]) -> Iterator[int]:
    """Yields how many of the lines Hoofbeat has confirmed so far, counting from the first."""
    done, request, size = 0, [], 0
    for number, line in enumerate(lines, 1):
        request.append(json.dumps(line, ensure_ascii=False).encode() + b"\n")
        if (size := size + len(request[-1])) >= _REQUEST_SIZE or number == len(lines):
            for count in api.progress(f"queues/{segment(target)}/import", b"".join(request)):
                yield done + count + api.last_report.get("skipped", 0)
            done, request, size = number, [], 0
