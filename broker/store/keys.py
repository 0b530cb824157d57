"""The names of Redis keys and channels, and the slots that they are in.

One script call may use the keys of one *slot*. A single Redis counts as one slot. In a cluster, each slot
in use has common keys of its own, and those of the *home* slot also hold what concerns the whole broker.
"""

import itertools
import re
from functools import cache, lru_cache
from typing import NamedTuple

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from broker.model.destination import Destination, Kind, group_of, stream_and_group

_MOST_REMEMBERED = 8192  # A topic's message may name so many queues, and each would push another out.
FORMAT_VERSION = 3
EARLIER_FORMATS = 1, 2  # A node upgrades these as it starts. See upgrade/.
READABLE_FORMATS = tuple(b"%d" % version for version in (*EARLIER_FORMATS, FORMAT_VERSION))

# Where something is done: in a queue's slot, in the slot with this number, or for a topic or None at home.
Place = Destination | int | None

# Braces would end the hash tag, and a leading ~ marks the broker's own queues. A % is escaped only
# where it looks like one of these escapes, so that native producers can write most names as they are.
_NEEDS_ESCAPE = re.compile(r"[{}]|^~|%(?=7B|7D|7E|25)")
_ESCAPED = re.compile(r"%(7B|7D|7E|25)")


def _escape(name: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda match: f"%{ord(match[0]):02X}", name)


def _unescape(text: str) -> str:
    return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), text)


@lru_cache(maxsize=_MOST_REMEMBERED)
def tag_of(queue: Destination) -> str:
    """The text between the outer braces of a queue's keys."""
    if queue.kind is Kind.QUEUE:
        return _escape(queue.name)
    if queue.kind in (Kind.STREAM, Kind.GROUP):
        # Redis hashes only the first braces, so these keys share the stream's slot.
        stream, group = stream_and_group(queue)
        return f"{_escape(stream.name)}}}{{~{queue.kind}/{_escape(group)}"
    if queue.kind is Kind.TEMP_QUEUE:  # a connection's all share a slot with the lock on its token
        token, dot, name = queue.name.partition(".")
        return f"~{queue.kind}/{_escape(token)}}}{{{dot}{_escape(name)}"
    return f"~{queue.kind}/{_escape(queue.name)}"


def queue_of(tag: bytes) -> Destination | None:
    """The queue or stream with this tag, or None if there can be none: anyone may have made the key."""
    try:
        stream, _, name = tag.decode().rpartition("}{")
        if stream.startswith(f"~{Kind.TEMP_QUEUE}/"):
            name = stream + name
        kind = Kind.QUEUE
        if name.startswith("~"):
            prefix, _, name = name[1:].partition("/")
            kind = Kind(prefix)
    except ValueError:
        return None
    queue = Destination(kind, _unescape(name))
    if kind in (Kind.STREAM, Kind.GROUP):
        queue = Destination(Kind.STREAM, _unescape(stream))
        queue = group_of(queue, _unescape(name)) if kind is Kind.GROUP else queue
    has_keys = kind.is_stored or kind is Kind.STREAM
    return queue if queue.name and has_keys and tag_of(queue).encode() == tag else None


class QueueKeys(NamedTuple):
    """An op names a queue by the place of the first. Prepared parts are stored so, which fixes the order."""

    ready: bytes
    holders: bytes
    delayed: bytes
    meta: bytes
    demand: bytes
    groups: bytes


class CommonKeys(NamedTuple):
    """The keys that every batch begins with: a slot's that belong to no queue, and the node's lease there."""

    nodes: str
    lease: str
    lapsed: str
    queues: str
    due: str
    locks: str
    bindings: str
    bindings_log: str
    streams: str
    totals: str
    outboxes: str
    reserved: str
    absent: str  # It never exists, so Redis refuses a script while the slot is half moved.


@cache
def _slot_tags() -> dict[int, int]:
    """For each slot, the smallest number that Redis hashes to it."""
    tags: dict[int, int] = {}
    for number in itertools.count():
        tags.setdefault(key_slot(b"%d" % number), number)
        if len(tags) == REDIS_CLUSTER_HASH_SLOTS:
            break
    return tags


class Keys:
    def __init__(self, namespace: str, *, cluster: bool = False) -> None:
        self.namespace = namespace
        self.home = key_slot(namespace.encode()) if cluster else 0
        self.slots = range(REDIS_CLUSTER_HASH_SLOTS if cluster else 1)
        self._slot_tags = _slot_tags() if cluster else None
        # A node listens to the last two with its lease after them.
        self.channels = {
            "wake": f"{namespace}:wake",
            "topics": f"{namespace}:topics:",
            "peers": f"{namespace}:peers:",
        }
        self.public_prefixes = (f"{namespace}:queue:", f"{namespace}:stream:")
        self.of_any_queue = f"{namespace}:*:{{*"
        self._queue_key = re.compile(rb"%b:([a-z]+):\{(.*)\}(?::(.+))?" % re.escape(namespace).encode(), re.S)
        self.is_cluster = cluster
        self.declared = lru_cache(maxsize=1024)(self._declared)
        self.common = lru_cache(maxsize=1024)(self._common)
        self.queue = lru_cache(maxsize=_MOST_REMEMBERED)(self._queue)
        self.slot_of = lru_cache(maxsize=_MOST_REMEMBERED)(self._slot_of)
        self.parse = lru_cache(maxsize=_MOST_REMEMBERED)(self._parse)
        self.shared = self.common(self.home)
        self.format, self.retained, self.page_store, self.page_token, self.backup = (
            self.in_slot(self.home, role)
            for role in ("format", "retained", "page_store", "page_token", "backup")
        )
        # It is outside the namespace, so that a restored backup belongs to no group. See members/sight.py.
        self.members = f"{namespace}-members"
        self.register = self.in_slot(self.home, "register")
        self.upgrading = self.in_slot(self.home, "upgrading")
        self.segments_of_any_queue = f"{namespace}:segments:*"
        self.bundles_of_any_slot = f"{namespace}:bundles" + (":{*}" if cluster else "")

    def _slot_of(self, place: Place) -> int:
        if isinstance(place, int):
            return place
        if self._slot_tags and place and not place.kind.is_topic:
            return key_slot(f"{{{tag_of(place)}}}".encode())
        return self.home

    def in_slot(self, slot: int, role: str) -> str:
        return f"{self.namespace}:{role}" + (f":{{{self._slot_tags[slot]}}}" if self._slot_tags else "")

    def _common(self, slot: int) -> CommonKeys:
        return CommonKeys(*(self.in_slot(slot, role.replace("_", ":")) for role in CommonKeys._fields))

    def _declared(self, slot: int, lease: str) -> tuple[bytes, ...]:
        return tuple(map(str.encode, self.common(slot)._replace(lease=self.lease(slot, lease))))

    def explain_format(self, found: bytes) -> str:
        """Why data that is marked so cannot be used."""
        if not found.isdigit():
            advice = "clear the data, and restore again"
        elif int(found) in EARLIER_FORMATS:
            advice = "restart the node, which then upgrades the data"
        else:
            advice = "the data needs a newer Hoofbeat"
        return f"{self.format} is {found.decode(errors='replace')!r} and not {FORMAT_VERSION}; {advice}"

    def lease(self, slot: int, lease: str) -> str:
        return f"{self.in_slot(slot, 'lease')}:{lease}"

    def prepared_part(self, slot: int, commit: str) -> str:
        return f"{self.in_slot(slot, 'part')}:{commit}"

    def segments(self, slot: int, digest: str) -> str:
        """Of the queue whose tag has this digest. lua/segments.lua makes the same name."""
        return f"{self.in_slot(slot, 'segments')}:{digest}"

    def given_up(self, slot: int) -> str:
        """The pages that wait to be deleted. lua/segments.lua makes the same name."""
        return self.in_slot(slot, "given_up")

    def bundles(self, slot: int) -> str:
        """The counts of the stubs for each large body. lua/stubs.lua makes the same name."""
        return self.in_slot(slot, "bundles")

    def abandoned(self, slot: int) -> str:
        """The counts that deleted queues have left. lua/stubs.lua makes the same name."""
        return self.in_slot(slot, "abandoned")

    def meters(self, slot: int) -> str:
        """The slot's part of each meter. lua/meters.lua makes the same name."""
        return self.in_slot(slot, "meters")

    def pending(self, queue: Destination, holder: str) -> str:
        return f"{self.namespace}:pending:{{{tag_of(queue)}}}:{holder}"

    def stream(self, stream: Destination) -> str:
        return f"{self.namespace}:stream:{{{_escape(stream.name)}}}"

    def seen(self, destination: Destination) -> str:
        """The dedupe ids of any kind of destination."""
        start = self.in_slot(self.slot_of(destination), "seen")
        return f"{start}:{{{_escape(destination.name)}}}:{destination.kind}"

    def _queue(self, queue: Destination) -> QueueKeys:
        roles = ("queue", *QueueKeys._fields[1:])
        return QueueKeys(*(f"{self.namespace}:{role}:{{{tag_of(queue)}}}".encode() for role in roles))

    def _parse(self, key: bytes) -> tuple[str, Destination, str] | None:
        """A queue's key as (role, queue, suffix), such as ("pending", queue, holder)."""
        match = self._queue_key.fullmatch(key)
        if match and (queue := queue_of(match[2])):
            if match[1] == b"stream":
                queue = Destination(Kind.STREAM, queue.name)
            return match[1].decode(), queue, (match[3] or b"").decode(errors="replace")
        return None
