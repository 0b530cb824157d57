"""Gives each message a key that it gets again if the source redelivers it, so that it is stored once.

A run that is killed leaves a batch that may be at the target and is not acknowledged at the source. Hoofbeat
remembers the keys of many more lines than that, and skips a line whose key it has had.
"""

import hashlib
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import OrderedDict
from typing import Protocol

from broker.bridge.link import Link
from broker.bridge.source import Backlog, Product
from broker.model.message import REPLACE_HEADER
from frames import Frame

_OF_THE_DELIVERY = frozenset(
    {"message-id", "ack", "subscription", "redelivered"}
    | {"delivery-count", "x-delivery-count", "x-acquired-count"}
)
_IDS_KEPT = 20_000  # This is more than the number of keys that Hoofbeat keeps.
_NOTE_LIFETIME_MS = 7 * 86_400_000  # A note lasts as long as Hoofbeat keeps keys.
_LONGEST_HOLD = 30  # seconds


def job_key(job_id: str, body: bytes) -> str:
    """Returns the key of one of ActiveMQ's jobs.

    The job's message gets the same key, in case the job fires there before it has been removed.
    """
    return f"{job_id} {hashlib.sha256(body).hexdigest()}"


class Keys(Protocol):
    """Gives keys to the batches of one backlog, and acknowledges them at the source."""

    def give(self, batch: list[Frame]) -> list[str]: ...

    def acknowledge(self, stored: list[Frame]) -> None:
        """ACKs the messages that were stored, which are the first so many of the last batch.

        It returns once the source has taken the ACKs.
        """

    def keep_alive(self) -> None:
        """Looks after what is kept at the source while no message comes."""

    def finish(self) -> None: ...


def keys_for(link: Link, backlog: Backlog, product: Product) -> Keys:
    """Returns the way of giving keys that suits the source. The link must hold the backlog's lock."""
    if product.has_lasting_ids:
        return KeysFromIds(link, backlog, product)
    return (_KeysAtHoofbeat if product is Product.HOOFBEAT else _KeysAtRabbitMq)(link, backlog)


class KeysFromIds:
    """Makes keys from message ids, for a source that keeps a message's id when it redelivers it."""

    def __init__(self, link: Link, backlog: Backlog, product: Product) -> None:
        self._link = link
        self._product = product
        self._prefix = backlog.own_name
        self._times_seen: OrderedDict[str, int] = OrderedDict()
        self._unacked: list[Frame] = []  # These are stored, and have yet to be acknowledged.

    def give(self, batch: list[Frame]) -> list[str]:
        return list(map(self._key_of, batch))

    def _key_of(self, frame: Frame) -> str:
        headers = frame.headers
        message_id, job_id = self._product.lasting_id(frame), headers.get("scheduledJobId", "")
        # Only a job that fires once gives its message an id from the producer that the job's own id is from.
        is_only_turn = job_id and job_id.rpartition(":")[0] == message_id.rpartition(":")[0]
        if is_only_turn and "original-destination" not in headers:
            key = job_key(job_id, frame.body)
        else:
            # Ids are unique only within a broker, and the same queue may be moved from several.
            facts = [headers.get(name) for name in ("timestamp", "dlqDeliveryFailureCause")]
            key = f"{self._prefix} {message_id} {_digest_of(facts, frame.body)}"
        # A connection is never given a message twice, so an id that comes again is another copy's.
        times = self._times_seen[key] = self._times_seen.pop(key, 0) + 1
        if len(self._times_seen) > _IDS_KEPT:
            self._times_seen.popitem(last=False)
        return key if times == 1 else f"{key} {times}"

    def acknowledge(self, stored: list[Frame]) -> None:
        """ACKs the messages. At Artemis the last one waits for the next batch, or for a pause.

        When a connection breaks, Artemis may hide its oldest unacknowledged message until the next restart.
        That does least harm to one that the target has already.
        """
        waiting = self._unacked + stored
        count = len(waiting) - (self._product is Product.ARTEMIS)
        self._ack(waiting[:count])
        self._unacked = waiting[count:]

    def _ack(self, frames: list[Frame]) -> None:
        for frame in frames[:-1]:
            self._link.post("ACK", {"id": frame.headers["ack"]})
        for frame in frames[-1:]:
            self._link.call("ACK", {"id": frame.headers["ack"]})

    def keep_alive(self) -> None:
        self.finish()

    def finish(self) -> None:
        self._ack(self._unacked)
        self._unacked = []


class _KeysInANote(ABC):
    """Keeps keys in a note, for a source whose messages can be told apart only by their content.

    Two messages may have the same content, so the keys are random. Before a batch is stored, they are put in
    the note, each beside its message's digest. The note is a message in a queue at the source, so one
    transaction there can acknowledge the batch and remove it from the note. Whatever the note lists is
    therefore still at the source, and gets its key again.
    """

    def __init__(self, link: Link, backlog: Backlog) -> None:
        self._link = link
        self._queue = f"/amq/queue/{backlog.own_name}"
        # These are an earlier run's keys that we have yet to give, by digest.
        self._awaited: dict[str, list[str]] = {}
        self._given: list[tuple[str, str]] = []  # These are the digests and keys of the batch.
        for note in self._read():
            for digest, key in json.loads(note.body):
                self._awaited.setdefault(digest, []).append(key)

    @abstractmethod
    def _read(self) -> list[Frame]:
        """Returns any note that an earlier run has left."""

    @abstractmethod
    def _recognise(self, frame: Frame) -> tuple[str, bool]:
        """Returns a message's digest, and whether an earlier run may have been given the message."""

    @abstractmethod
    def _commit(self, entries: list[tuple[str, str]], transaction: dict[str, str]) -> None:
        """Replaces the note within the transaction, and commits that."""

    def give(self, batch: list[Frame]) -> list[str]:
        prefix = uuid.uuid4().hex[:16]
        for number, frame in enumerate(batch):
            digest, may_have_key = self._recognise(frame)
            earlier = may_have_key and self._awaited.get(digest)
            self._given.append((digest, earlier.pop(0) if earlier else f"{prefix}.{number}"))
        self._rewrite([])
        return [key for _, key in self._given]

    def acknowledge(self, stored: list[Frame]) -> None:
        del self._given[: len(stored)]
        self._rewrite(stored)

    def _rewrite(self, stored: list[Frame]) -> None:
        """Replaces the note and ACKs the stored messages, in one transaction at the source."""
        transaction = {"transaction": uuid.uuid4().hex}
        awaited = ((digest, key) for digest, keys in self._awaited.items() for key in keys)
        self._link.post("BEGIN", transaction)
        for frame in stored:
            self._link.post("ACK", {"id": frame.headers["ack"], **transaction})
        self._commit([*self._given, *awaited], transaction)


class _KeysAtHoofbeat(_KeysInANote):
    """Replaces the note by its key and never takes it, since Hoofbeat blames held messages for a crash."""

    def _read(self) -> list[Frame]:
        notes = [each for each in self._link.browse(self._queue) if each.body]
        self._is_spent = False  # There is a note, and it lists nothing.
        return notes

    def _recognise(self, frame: Frame) -> tuple[str, bool]:
        return _digest_of(frame.headers["message-id"], frame.body), True

    def _commit(self, entries: list[tuple[str, str]], transaction: dict[str, str]) -> None:
        note = {"destination": self._queue, REPLACE_HEADER: "note", "expiration": str(_NOTE_LIFETIME_MS)}
        self._link.post("SEND", note | transaction, json.dumps(entries).encode())
        self._link.call("COMMIT", transaction)
        self._is_spent = not entries

    def keep_alive(self) -> None:
        self.finish()

    def finish(self) -> None:
        """Removes the note if it lists nothing, so that its queue goes."""
        if self._is_spent:
            self._link.call("SEND", {"destination": self._queue, "cancel-id": "note"})
            self._is_spent = False


class _KeysAtRabbitMq(_KeysInANote):
    """Holds the note unacknowledged, and replaces it by ACKing it and sending another."""

    def _read(self) -> list[Frame]:
        """Sends a probe, since only a message of our own, coming back, can show that no note is ahead."""
        declaration = {"x-expires": str(_NOTE_LIFETIME_MS), "x-queue-type": "classic"}
        self._link.subscribe({"id": "note", "destination": self._queue.removeprefix("/amq"), **declaration})
        probe = uuid.uuid4().hex
        self._link.post("SEND", {"destination": self._queue, "probe": probe})
        self._held: list[Frame] = []  # We have taken these from the note's queue.
        while not self._held or self._held[-1].headers.get("probe") != probe:
            self._held.append(self._link.expect("note"))
        self._written = time.monotonic()
        return [frame for frame in self._held if "probe" not in frame.headers]

    def _recognise(self, frame: Frame) -> tuple[str, bool]:
        return _digest(frame), frame.headers.get("redelivered") == "true"

    def _commit(self, entries: list[tuple[str, str]], transaction: dict[str, str]) -> None:
        for frame in self._held:
            self._link.post("ACK", {"id": frame.headers["ack"], **transaction})
        note = {"destination": self._queue, "persistent": "true", **transaction}
        self._link.post("SEND", note, json.dumps(entries).encode())
        self._link.call("COMMIT", transaction)
        self._held, self._written = [self._link.expect("note")], time.monotonic()

    def keep_alive(self) -> None:
        """Replaces an old note, since RabbitMQ closes a consumer that holds a message for too long."""
        if time.monotonic() > self._written + _LONGEST_HOLD:
            self._rewrite([])

    def finish(self) -> None:
        """Removes the note, unless it has keys of an earlier run whose messages have yet to come."""
        if not any(self._awaited.values()):
            for frame in self._held:
                self._link.call("ACK", {"id": frame.headers["ack"]})


def _digest(frame: Frame) -> str:
    """Returns a digest of a message's content, without the headers that change with each delivery."""
    headers = sorted(item for item in frame.headers.items() if item[0] not in _OF_THE_DELIVERY)
    return _digest_of(headers, frame.body)


def _digest_of(facts: object, body: bytes) -> str:
    return hashlib.blake2b(json.dumps(facts).encode() + body, digest_size=12).hexdigest()
