"""Stores messages at the target: in a Hoofbeat by importing them, or in any broker by sending them."""

import base64
import contextlib
import hashlib
import json
import re
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Protocol

from broker.bridge.errors import BrokerError, ConnectionLost, MoveError, Refused
from broker.bridge.lines import Line
from broker.bridge.link import Link
from broker.bridge.source import Peer, Product
from broker.model.job import JOB_ID_HEADER
from broker.model.message import GROUP_HEADER, now_ms
from broker.stomp.dialects.table import TABLE
from broker.stomp.headers import REPLACE_HEADERS

KEY_HEADER = "dedupe-id"  # A message that is sent has a digest of its key here.

_REQUEST_SIZE = 2**19  # bytes of lines, well under the broker's cap
_KEY_PREFIX = "moved-"
_WARY_FOR = 60  # seconds
# These describe one delivery or one frame, and are no part of the message.
_OF_THE_FRAME = frozenset(
    {"destination", "message-id", "subscription", "ack", "redelivered", "delivery-count", "JMSXUserID"}
)
# Hoofbeat acts on these headers of a SEND too, but only so as to keep the message as it was.
_DESCRIPTIVE = {
    *("content-length", "persistent", "priority", "timestamp", "expires", "reply-to", "user-id"),
    *("expiration", GROUP_HEADER, "JMSXGroupSeq", "_AMQ_GROUP_ID", "_AMQ_GROUP_SEQUENCE"),
    *REPLACE_HEADERS,
}
_OF_HOOFBEAT = {*TABLE["SEND"].honoured.split(), "receipt"} - _DESCRIPTIVE
_ONLY_OF_HOOFBEAT = {"replace-existing", "cancel-id", "receipt-message-id", "broadcast"}
# Each kind of broker would take these headers of a SEND for orders, so they are given other names.
_ORDERS = {
    **dict.fromkeys(Product, _OF_HOOFBEAT - _ONLY_OF_HOOFBEAT),
    Product.HOOFBEAT: _OF_HOOFBEAT,
    Product.RABBITMQ: _OF_HOOFBEAT - _ONLY_OF_HOOFBEAT | {"durable", "exclusive", "x-queue-name"},
}


class Target(Protocol):
    """Where a drain puts its messages. It belongs to one thread, and its failures are MoveErrors."""

    def store(self, address: str, lines: list[Line]) -> Iterator[int]:
        """Stores lines in their order, and yields how many are safe so far, counting from the first."""

    def keep_alive(self) -> None:
        """Keeps up its connection while there is nothing to store."""

    def close(self) -> None: ...


class Importer:
    """Stores lines through a Hoofbeat's import, which keeps every header and skips a key that it has had.

    `request` imports lines of JSON into an address, and yields how many it has stored or skipped so far.
    """

    def __init__(self, request: Callable[[str, bytes], Iterator[int]]) -> None:
        self._request = request

    def store(self, address: str, lines: list[Line]) -> Iterator[int]:
        done, encoded, size = 0, [], 0
        for number, line in enumerate(lines, 1):
            encoded.append(json.dumps(line, ensure_ascii=False).encode() + b"\n")
            if (size := size + len(encoded[-1])) >= _REQUEST_SIZE or number == len(lines):
                for count in self._import(address, encoded):
                    yield done + count
                done, encoded, size = number, [], 0

    def _import(self, address: str, lines: list[bytes]) -> Iterator[int]:
        """Imports lines. If they are refused it tries each half in turn, since a cap may admit some."""
        done = 0
        try:
            for count in self._request(address, b"".join(lines)):
                yield (done := count)
        except Refused:
            if len(rest := lines[done:]) < 2:
                raise
            for half in rest[: len(rest) // 2], rest[len(rest) // 2 :]:
                yield from (done + count for count in self._import(address, half))
                done += len(half)

    def keep_alive(self) -> None:
        """Does nothing, since each request has a connection of its own."""

    def close(self) -> None:
        pass


class Sender:
    """Stores lines by sending them over STOMP. After a failure it connects again when it is next used.

    Hoofbeat and Artemis skip a key that they have had of late. ActiveMQ and RabbitMQ only pass it on.
    """

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._link: Link | None = None
        self._closing = contextlib.ExitStack()
        self._has_arguments: set[str] = set()  # RabbitMQ has just refused to declare these queues plainly.
        self._wary_until = (
            0.0  # Until this monotonic time, each message is confirmed before the next is sent.
        )

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Link]:
        try:
            self._link = self._link or self._closing.enter_context(Link(self._peer.address))
            yield self._link
        except MoveError:
            self.close()
            raise

    def keep_alive(self) -> None:
        with self._connected() as link:
            link.keep_alive()

    def close(self) -> None:
        self._link, self._has_arguments = None, set()
        self._closing.close()

    def store(self, address: str, lines: list[Line]) -> Iterator[int]:
        self.keep_alive()  # A login that is refused is no fault of the messages.
        is_declaring = address not in self._has_arguments
        try:
            with self._connected() as link:
                # ActiveMQ explains a refusal better outside a transaction, which one message does not need.
                if self._peer.product is Product.ACTIVEMQ and len(lines) > 1:
                    yield self._send_as_one(link, address, lines)
                elif time.monotonic() < self._wary_until:
                    for done, line in enumerate(lines):
                        yield done + max(self._send(link, address, [line], {}))
                else:
                    yield from self._send(link, address, lines, {})
        except ConnectionLost:
            # RabbitMQ hangs up at a full queue, and confirms none of the messages that fitted. Sending the
            # whole batch again would fill the queue with the same ones for ever.
            if self._peer.product is Product.RABBITMQ:
                self._wary_until = time.monotonic() + _WARY_FOR
            raise
        except BrokerError as error:
            if "inequivalent arg" not in str(error) or not is_declaring:
                raise Refused(str(error)) from None
            self._has_arguments.add(address)
            yield from self.store(address, lines)

    def _send_as_one(self, link: Link, address: str, lines: list[Line]) -> int:
        """Sends in a transaction, since ActiveMQ goes on with the frames behind one that it has refused."""
        transaction = {"transaction": uuid.uuid4().hex}
        link.post("BEGIN", transaction)
        count = max(self._send(link, address, lines, transaction))
        link.call("COMMIT", transaction)
        return count

    def _send(self, link: Link, address: str, lines: list[Line], terms: dict[str, str]) -> Iterator[int]:
        """Sends all the lines, and then counts their receipts, which RabbitMQ may give in any order."""
        terms = terms | self._routing(address)
        for number, line in enumerate(lines):
            body = (
                base64.b64decode(line["body"]) if line.get("encoding") == "base64" else line["body"].encode()
            )
            headers = headers_to_send(line, self._peer.product, is_strict="rabbitmq" in link.server.lower())
            # Several messages may have waited at the source under one replace-id, and all must arrive.
            # A topic's live messages are only copied, and replace as any SEND does.
            is_moved = "due" in line or not address.startswith("/topic/")
            if is_moved and self._peer.product is Product.HOOFBEAT and headers.keys() & REPLACE_HEADERS:
                headers["replace-existing"] = "false"
            link.post("SEND", headers | terms | {"receipt": str(number)}, body)
        confirmed, early = 0, set()
        while confirmed < len(lines):
            early.add(link.expect("").headers.get("receipt-id"))
            while str(confirmed) in early:
                confirmed += 1
            yield confirmed

    def _routing(self, address: str) -> dict[str, str]:
        """Returns the headers that name a destination at this kind of broker."""
        if self._peer.product is Product.ARTEMIS:
            kind = "MULTICAST" if address.startswith(("/topic/", "topic://")) else "ANYCAST"
            return {"destination": re.sub(r"^(queue|topic)://", "", address), "destination-type": kind}
        if self._peer.product is Product.RABBITMQ and address.startswith("/queue/"):
            # RabbitMQ receipts and drops what is sent to an /amq/queue/ that is missing, so that form is only
            # for a queue that it has been seen to have.
            prefix = "/amq/queue/" if address in self._has_arguments else "/queue/"
            return {"destination": prefix + address.removeprefix("/queue/").replace("/", "%2F")}
        return {"destination": address}


def key_to_send(key: str) -> str:
    return _KEY_PREFIX + hashlib.blake2b(key.encode(), digest_size=16).hexdigest()


def headers_to_send(line: Line, product: Product, *, is_strict: bool) -> dict[str, str]:
    """Returns the headers of a SEND that stores a line's message, and asks nothing else of the broker.

    A broker that `is_strict` checks `user-id` and `expiration`, as RabbitMQ does.
    """
    headers = {}
    for name, value in line["headers"].items():
        is_our_key = name in (KEY_HEADER, "_AMQ_DUPL_ID") and value.startswith(_KEY_PREFIX)
        is_spent = name == "expiration" and value.isdecimal()  # `expires` has what is left of it.
        if not (name in _OF_THE_FRAME or is_our_key or is_spent):
            is_order = name in _ORDERS[product] or (is_strict and name in ("user-id", "expiration"))
            headers[f"original-{name}" if is_order else name] = value
    expires = int(text) if (text := headers.pop("expires", "")).isdecimal() else 0
    headers[KEY_HEADER] = key_to_send(line["key"])
    if product is not Product.HOOFBEAT:  # The others would keep the message in memory only.
        headers["persistent"] = "true"
    if product is Product.ARTEMIS:
        headers["_AMQ_DUPL_ID"] = headers[KEY_HEADER]
    if due := line.get("due"):
        headers.pop(JOB_ID_HEADER, None)  # ActiveMQ takes a message that has this for one that is due.
        headers.pop("timestamp", None)
        headers |= _schedule(line, product)
        if expires and product is not Product.ARTEMIS:  # The others add the wait to a lifetime themselves.
            expires = now_ms() + max(1, expires - due)
    if product is Product.RABBITMQ:
        if expires:
            headers["expiration"] = str(max(0, expires - now_ms()))
    elif expires:
        headers["expires"] = str(expires)
    return headers


def _schedule(line: Line, product: Product) -> dict[str, str]:
    """Returns the headers that ask for a line's due time and repeats."""
    terms = dict(line.get("schedule", {}))
    if not terms.get("cron"):
        terms |= (
            {"delay": max(1, line["due"] - now_ms())}
            if product is Product.ACTIVEMQ
            else {"time": line["due"]}
        )
    return {f"AMQ_SCHEDULED_{name.upper()}": str(term) for name, term in terms.items() if term}
