"""Sends messages, and returns once the broker has stored them.

Each call borrows a connection for itself alone. An ERROR ends a connection, so on a shared one a refusal or a
full queue would hold up the messages of every other thread.
"""

import contextlib
import itertools
import math
import secrets
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple, Self, TypeVar, Unpack

from hoofbeat.connection import Connection, Frame
from hoofbeat.dialer import LOCALHOST, Dialer, Hosts, Options, pauses
from hoofbeat.errors import Error, Lost, NoReply, Refused, Unconfirmed
from hoofbeat.message import Body, Headers, Message, encode, encode_head, milliseconds, with_body

T = TypeVar("T")

_BATCH_LENGTH, _BATCH_SIZE = 1000, 2**20  # A bulk send holds this many messages or bytes at a time.
_DEDUPE_WINDOW_MS = 600_000  # This is Hoofbeat's default, for a broker whose CONNECTED does not say.
_OUR_PREFIX = "auto-"  # The dedupe-ids that a Producer makes up begin with this.
_REPLIES = "/temp-queue/replies"
_CLOSE_PATIENCE = 2  # seconds


@dataclass(frozen=True, slots=True)
class Cancellation:
    """What a `cancel` found. It is true if a message was removed."""

    cancelled: bool | None  # It is None if the cancel was done, but the answer was lost with its connection.
    held: bool  # A consumer has a message with the key just now.

    def __bool__(self) -> bool:
        return bool(self.cancelled)


class _Send(NamedTuple):
    """A SEND, encoded once, so that each resend has the same dedupe-id."""

    frame: bytes
    dedupe_id: str | None


def _head(destination: str, headers: Headers, dedupe_id: str | None) -> bytes:
    ours = {"destination": destination, "dedupe-id": dedupe_id, "receipt": "sent"}
    return encode_head("SEND", {"persistent": "true", **headers, **ours})


def _prepare(destination: str, body: Body, headers: Headers, dedupe_id: str | None) -> _Send:
    return _Send(with_body(_head(destination, headers, dedupe_id), body), dedupe_id)


# A broker that cannot cancel would store the frame as a job, so it is first tried where that does no harm.
_PROBE = _prepare("/temp-queue/probe", "", {"cancel-id": "probe", "persistent": None}, None)


def _dedupe_id_in(headers: Headers) -> str | None:
    """Returns the caller's own dedupe-id.

    One that a Producer made up has come with the headers of a delivered message. Keeping it would have the
    broker drop the new message as a repeat.
    """
    given = headers.get("dedupe-id", headers.get("_AMQ_DUPL_ID"))
    text = "" if given is None else str(given).strip()
    return text if text and not text.startswith(_OUR_PREFIX) else None


def _new_id() -> str:
    return _OUR_PREFIX + secrets.token_hex(12)


class _Batch:
    """SENDs that are written together, and written again until each has had its RECEIPT."""

    def __init__(self, sends: Iterable[_Send], timeout: float) -> None:
        self.unconfirmed = deque(sends)
        self.deadline = time.monotonic() + timeout
        self.overtaking: list[Frame] = []  # These are replies that came before the RECEIPT.
        self._timeout = timeout
        # This is by the wall clock, which unlike the monotonic one runs while the machine sleeps.
        self._first_written: float | None = None

    def send_on(self, connection: Connection) -> Frame:
        """Returns the last RECEIPT. They come in order, so an ERROR is about the first SEND that has none."""
        # The other half of the window is left for the frames to reach Redis.
        safe_for = int(connection.greeting.get("dedupe-window", _DEDUPE_WINDOW_MS)) / 2000
        if self._first_written is None:
            self._first_written = time.time()
        elif self.unconfirmed[0].dedupe_id and time.time() - self._first_written > safe_for:
            raise self.failure("the broker may forget the dedupe-id, so a resend could be stored twice")
        connection.write(b"".join([each.frame for each in self.unconfirmed]), self.deadline)
        while frame := connection.read(self.deadline):
            if frame.cmd != "RECEIPT":
                self.overtaking.append(frame)
                continue
            self.unconfirmed.popleft()
            if not self.unconfirmed:
                return frame
            self.deadline = time.monotonic() + self._timeout
        raise Lost("no RECEIPT came")

    def failure(self, reason: str) -> Unconfirmed:
        error = Unconfirmed(f"the message was not confirmed: {reason}")
        error.dedupe_id = self.unconfirmed[0].dedupe_id
        return error


def _in_batches(sends: Iterable[_Send]) -> Iterator[list[_Send]]:
    """If `sends` raises, it first yields all that came before, so that the caller knows what was sent."""
    batch: list[_Send] = []
    size = 0
    try:
        for send in sends:
            batch.append(send)
            size += len(send.frame)
            if len(batch) >= _BATCH_LENGTH or size >= _BATCH_SIZE:
                yield batch
                batch, size = [], 0
    except Exception:
        if batch:
            yield batch
        raise
    if batch:
        yield batch


def _take_each(connections: list[Connection]) -> Iterator[Connection]:
    """Takes from a list that threads share. It needs no lock, which a fork could leave locked."""
    with contextlib.suppress(IndexError):
        while True:
            yield connections.pop()


def _abort_all(connections: list[Connection]) -> None:
    for connection in _take_each(connections):
        connection.abort()


class Producer:
    """Sends to any of `hosts`. Threads may share one, and it may be used on both sides of a fork.

    It connects when it has to, and keeps trying for `timeout` seconds before it raises Unconfirmed.
    """

    def __init__(self, hosts: Hosts = LOCALHOST, *, timeout: float = 60, **options: Unpack[Options]) -> None:
        if not 0 < timeout < math.inf:
            raise ValueError("timeout must be a number of seconds above 0")
        self._dialer = Dialer(hosts, **options)
        self._timeout = timeout
        self._idle: list[Connection] = []
        self._with_replies: weakref.WeakSet[Connection] = weakref.WeakSet()  # These subscribe to _REPLIES.
        self._able_to_cancel: weakref.WeakSet[Connection] = weakref.WeakSet()
        weakref.finalize(self, _abort_all, self._idle)

    def send(
        self,
        destination: str,
        body: Body,
        headers: Headers | None = None,
        *,
        delay: float | timedelta | None = None,
        cron: str | None = None,
        group: str | None = None,
        replace_id: str | None = None,
        dedupe_id: str | None = None,
    ) -> str | None:
        """Returns once the message is stored, with its `message-id` if the broker gives that."""
        # The broker ignores a blank header, so the job would run at once, or have no key to cancel it by.
        for name, value in ("cron", cron), ("replace_id", replace_id):
            if value is not None and not str(value).strip():
                raise ValueError(f"{name} is blank; give None for a message that has none")
        named = {
            "AMQ_SCHEDULED_DELAY": None if delay is None else milliseconds(delay),
            "AMQ_SCHEDULED_CRON": cron,
            "JMSXGroupID": group,
            "replace-id": replace_id,
            "receipt-message-id": "true",
        }
        headers = {**(headers or {}), **{name: value for name, value in named.items() if value is not None}}
        own_id = "" if dedupe_id is None else str(dedupe_id)
        send = _prepare(destination, body, headers, own_id or _dedupe_id_in(headers) or _new_id())
        batch = _Batch([send], self._timeout)
        return self._persist(batch, batch.send_on).headers.get("message-id")

    def send_all(
        self,
        destination: str,
        messages: Iterable[Body | tuple[Body, Headers]],
        headers: Headers | None = None,
        *,
        dedupe: bool = True,
    ) -> int:
        """Sends bodies, or pairs of a body and more headers, in order. Returns how many, once all are stored.

        An error's `confirmed` says how many were stored before the one that it is about.
        """
        if isinstance(messages, str | bytes):
            raise TypeError("send_all takes many bodies; use send for one")
        shared = headers or {}
        if _dedupe_id_in(shared):
            raise ValueError("one dedupe-id for all the messages would store only the first")
        ids = map(f"{_new_id()}-{{}}".format, itertools.count()) if dedupe else itertools.repeat(None)
        shared_head = _head(destination, shared, None)  # Most messages have no headers of their own.

        def prepare(message: Body | tuple[Body, Headers]) -> _Send:
            dedupe_id = next(ids)
            if isinstance(message, tuple):
                body, own = message
                return _prepare(destination, body, {**shared, **own}, _dedupe_id_in(own) or dedupe_id)
            head = b"%bdedupe-id:%b\n" % (shared_head, dedupe_id.encode()) if dedupe_id else shared_head
            return _Send(with_body(head, message), dedupe_id)

        count = 0
        for sends in _in_batches(map(prepare, messages)):
            batch = _Batch(sends, self._timeout)
            count += len(sends)
            try:
                self._persist(batch, batch.send_on)
            except Error as error:
                error.confirmed = count - len(batch.unconfirmed)
                raise
        return count

    def cancel(self, destination: str, replace_id: str) -> Cancellation:
        """Removes the ready, delayed or repeating message that was sent with this `replace_id`."""
        if replace_id is None or not str(replace_id).strip():
            raise ValueError("cancel needs the replace_id of a message")
        # The dedupe-id keeps a resend from removing a message that was sent after the first try.
        batch = _Batch([_prepare(destination, "", {"cancel-id": replace_id}, _new_id())], self._timeout)

        def attempt(connection: Connection) -> Frame:
            if connection not in self._able_to_cancel:
                probe = _Batch([_PROBE], batch.deadline - time.monotonic())
                if "cancelled" not in probe.send_on(connection).headers:
                    raise Refused("this broker cannot cancel a message by its key")
                self._able_to_cancel.add(connection)
            return batch.send_on(connection)

        headers = self._persist(batch, attempt).headers
        cancelled = None if headers.get("duplicate") == "true" else headers["cancelled"] != "0"
        return Cancellation(cancelled, headers.get("held") == "true")

    def ask(
        self, destination: str, body: Body, headers: Headers | None = None, *, timeout: float = 30
    ) -> Message:
        """Sends a request, and returns its reply. A request that still waits after `timeout` expires."""
        key, headers = _new_id(), headers or {}
        ours = {"reply-to": _REPLIES, "correlation-id": key}
        lifetime = {"expiration": max(1, milliseconds(timeout)), "persistent": None}
        batch = _Batch([_prepare(destination, body, {**lifetime, **headers, **ours}, key)], timeout)

        def attempt(connection: Connection) -> Message:
            if connection not in self._with_replies:
                self._with_replies.add(connection)
                subscription = {"id": "replies", "destination": _REPLIES, "ack": "auto"}
                connection.write(encode("SUBSCRIBE", subscription), batch.deadline)
            if batch.send_on(connection).headers.get("duplicate") == "true":
                raise NoReply("the connection that the reply was meant for has been lost")
            frames = itertools.chain(batch.overtaking, iter(lambda: connection.read(batch.deadline), None))
            try:
                for frame in frames:
                    if frame.headers.get("correlation-id") == key:
                        return Message(frame.headers, frame.body)
            except Lost as error:
                raise NoReply(f"the connection that the reply was meant for has been lost: {error}") from None
            raise NoReply(f"no reply came within {timeout:g} s")

        return self._persist(batch, attempt)

    def _persist(self, batch: _Batch, attempt: Callable[[Connection], T]) -> T:
        """Calls `attempt` with one connection after another, until it returns or the batch's time is up."""
        waits, waiting = pauses(), len(batch.unconfirmed)
        earlier = ""  # The deadline may cut the last try short, and then the one before it has the cause.
        while True:
            try:
                with self._borrow(batch.deadline) as connection:
                    result = attempt(connection)
            except Lost as error:
                if len(batch.unconfirmed) < waiting:  # Some went through, as when a full queue is draining.
                    waits, waiting = pauses(), len(batch.unconfirmed)
                if time.monotonic() + (pause := next(waits)) >= batch.deadline:
                    before = f"; before that, {earlier}" if earlier not in str(error) else ""
                    raise batch.failure(f"{error}{before}") from None
                earlier = str(error)
                self._dialer.note_failure(error)
                time.sleep(pause)
            else:
                self._dialer.note_success()
                return result

    @contextlib.contextmanager
    def _borrow(self, deadline: float) -> Iterator[Connection]:
        """A connection is kept only after a success, since otherwise a RECEIPT may still be on its way."""
        idle = (each for each in _take_each(self._idle) if each.is_open)
        connection = next(idle, None) or self._dialer.connect(deadline)
        try:
            yield connection
        except BaseException:
            connection.abort()
            raise
        self._idle.append(connection)

    def close(self) -> None:
        """Closes the connections that are not in use. Nothing is buffered, so nothing depends on this."""
        deadline = time.monotonic() + _CLOSE_PATIENCE
        for connection in _take_each(self._idle):
            connection.close(deadline)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
