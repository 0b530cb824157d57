"""A message as it is stored: fixed-width fields, header lines, a line end, then the body.

Lua reads the fields without parsing anything (lua/envelope.lua). The rest, with headers in STOMP 1.2
escaping, is already the tail of a MESSAGE frame. A *stub* has a `Reference` in place of its body, and its
`body_size` is still that of the body.
"""

import hashlib
import itertools
import re
import secrets
import struct
import time
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import NamedTuple

import xxhash

from broker.model.message import (
    GROUP_HEADER,
    KEY_TOPIC_HEADER,
    LOSS_HEADER,
    REPLACE_HEADER,
    USER_HEADER,
    Flag,
    Message,
    Series,
    now_ms,
)
from broker.model.suspicion import Suspicion
from frames import FrameError, Version, encode_headers, parse_headers, unescape
from frames.escaping import escape_value

SIGNATURE = b"\x89HOOF\x01"  # Its last byte is the format's version.
# The fixed fields in order, with their sizes in bytes. All but the first two are big-endian numbers.
FIELDS = {
    "signature": 6,
    "id": 26,
    "flags": 1,
    "priority": 1,
    "enqueued": 8,
    "expires": 8,
    "deliveries": 4,
    "nacks": 4,
    "header_size": 4,
    "body_size": 4,
}
OFFSETS = dict(zip(FIELDS, itertools.accumulate(FIELDS.values(), initial=0), strict=False))
FIXED_SIZE = sum(FIELDS.values())
FLAGS_AT = OFFSETS["flags"]
ID = slice(OFFSETS["id"], FLAGS_AT)

_FORMAT = "".join({1: "B", 4: "I", 8: "Q"}.get(size, f"{size}s") for size in FIELDS.values())
_pack_fixed = struct.Struct(f">{_FORMAT}").pack
_unpack_fixed = struct.Struct(f">{_FORMAT.replace('s', 'x', 1)}").unpack_from  # It skips the signature.
_sizes: Callable[[bytes], tuple[int, ...]] = struct.Struct(f">{OFFSETS['header_size']}xII").unpack_from
_find_group = re.compile(rb"\n%b:(.*)" % GROUP_HEADER.encode()).search
_NEVER = bytes(FIELDS["expires"])
_flags_of = itemgetter(FLAGS_AT)
_ID_CHARACTERS = b"0123456789abcdef-"
_HEADER_LINES = re.compile(rb"(?:[^:\n]*+:[^\n]*+\n)*+")  # NULs are sought apart, which is faster.
_UNUSUAL_FLAGS = ~(Flag.GROUPED | Flag.CLOSES_GROUP)
_REFERENCE = re.compile(rb"([!-~]{1,100}) ([0-9]{1,7}) ([0-9a-f]{16})( lost)?")
_find_sender = re.compile(f"\n{USER_HEADER}:(.*)".encode()).search
_FROM_FIELDS = {"message-id", "expires", "priority", "redelivered", "delivery-count"}


class Reference(NamedTuple):
    """Says where a stub's body is. See store/bundles.py."""

    bundle: str
    number: int  # This counts the bundle's bodies from 1.
    checksum: int
    is_counted: bool = True  # Otherwise the body was lost when the stub left the slot that counts its bundle.


def checksum_of(body: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(body)


def new_incarnation() -> str:
    """Returns a name that no other process or lease has had.

    It is random, because a sequence in Redis could roll back.
    """
    return secrets.token_hex(7)


def message_ids() -> Iterator[bytes]:
    """Yields message ids without end. Each is an incarnation, a dash and a count in 11 hex digits.

    The last two digits come from a table, so only one id in 256 needs formatting.
    """
    starts = map((new_incarnation().encode() + b"-%09x").__mod__, itertools.count())
    ends = [b"%02x" % number for number in range(256)]
    return itertools.chain.from_iterable(map(start.__add__, ends) for start in starts)


def pack(message: Message, message_id: bytes, sent: int = 0) -> bytes:
    """Returns a message's envelope, with a `timestamp` header added if it has none.

    `sent` is when the message was sent, if not just now.
    """
    now, body, headers = sent or now_ms(), message.body, encode_headers(message.headers)
    stamp = b"" if "timestamp" in message.headers else b"timestamp:%d\n" % now
    size = len(stamp) + len(headers)
    fixed = _pack_fixed(
        SIGNATURE, message_id, message.flags, message.priority, now, message.expires, 0, 0, size, len(body)
    )
    return b"".join((fixed, stamp, headers, b"\n", body))


def pack_series(series: Series, ids: Iterator[bytes]) -> list[bytes]:
    """Returns an envelope for each message of a series, as `pack` would."""
    now, join, items = time.time_ns() // 1_000_000, b"".join, []
    shared = series.shared if series.has_timestamps else b"timestamp:%d\n%b" % (now, series.shared)
    size = len(shared)
    for lines, body, flags, priority, expires, message_id in zip(
        series.lines, series.bodies, series.flags, series.priorities, series.expiries, ids
    ):
        fixed = _pack_fixed(
            SIGNATURE, message_id, flags, priority, now, expires, 0, 0, size + len(lines), len(body)
        )
        items.append(join((fixed, shared, lines, b"\n", body)))
    return items


def probe(replace_id: str, message_id: bytes, sent: int = 0, origin: Mapping[str, str] = {}) -> bytes:
    """Returns an envelope that is never stored, by which Redis finds the message with this replace-id.

    To find a topic's copy, it needs the `origin`, which is the header by which the copy names its topic.
    """
    return pack(Message({**origin, REPLACE_HEADER: replace_id}, flags=Flag.REPLACEABLE), message_id, sent)


def group_of(item: bytes) -> bytes | None:
    """Returns the group of an envelope or its head, as it is spelt there, if it has one."""
    if not item[FLAGS_AT] & Flag.GROUPED:
        return None
    found = _find_group(b"\n" + item[FIXED_SIZE : FIXED_SIZE + _sizes(item)[0]])
    return found[1] if found else None


def sender_of(item: bytes) -> bytes:
    """Returns the user who sent an envelope, still escaped, or nothing if it names none."""
    found = _find_sender(b"\n" + item[FIXED_SIZE : FIXED_SIZE + _sizes(item)[0]])
    return found[1] if found else b""


def has_expiry(item: bytes) -> bool:
    """Whether any stored item is a whole envelope with an expiry."""
    if (
        not item.startswith(SIGNATURE)
        or item.startswith(_NEVER, OFFSETS["expires"])
        or len(item) <= FIXED_SIZE
    ):
        return False
    header_size, body_size = _sizes(item)
    is_whole = len(item) == FIXED_SIZE + header_size + 1 + body_size or is_stub(item)
    return is_whole and item.startswith(b"\n", FIXED_SIZE + header_size)


def is_stub(item: bytes) -> bool:
    return len(item) > FIXED_SIZE and item[FLAGS_AT] >= Flag.STUB and item.startswith(SIGNATURE)


def body_size_of(item: bytes) -> int:
    return _sizes(item)[1]


def whole_size_of(item: bytes) -> int:
    """Returns the size that an envelope has with its body, even if it is a stub."""
    return FIXED_SIZE + sum(_sizes(item)) + 1


def as_stub(item: bytes, reference: Reference) -> bytes:
    flags, lines = bytes([item[FLAGS_AT] | Flag.STUB]), item[FLAGS_AT + 1 : FIXED_SIZE + _sizes(item)[0] + 1]
    place = b"%b %d %016x" % (reference.bundle.encode(), reference.number, reference.checksum)
    return b"".join((item[:FLAGS_AT], flags, lines, place))


def expiring_by(items: list[bytes], time: int) -> list[bytes]:
    """Returns the envelopes with no expiry later than this time, as lua/envelope.lua would."""
    start, end, field = OFFSETS["expires"], OFFSETS["deliveries"], time.to_bytes(len(_NEVER))
    return [
        item if _NEVER < item[start:end] <= field else b"".join((item[:start], field, item[end:]))
        for item in items
    ]


def head_of(item: bytes, preview: int = 0) -> bytes:
    """Returns an envelope without its body, or with only so many bytes of it."""
    return item[: FIXED_SIZE + _sizes(item)[0] + (preview and 1 + preview)]


def unescaped(value: bytes) -> str:
    """Reads a header's value as it is stored."""
    return unescape(value.decode(errors="replace"), Version.V1_2)


def size_from(head: bytes) -> int:
    """Returns the size of the envelope that begins with this head, which is all of it but the body."""
    return len(head) + 1 + _sizes(head)[1]


def any_replaces(items: list[bytes]) -> bool:
    """Whether any of the envelopes has a replace-id."""
    return any(flags & Flag.REPLACEABLE for flags in {*map(_flags_of, items)})


class Envelope(NamedTuple):
    """A stored message, with its fixed fields read. The headers and body are cut from `item` on demand."""

    id: bytes
    flags: int
    priority: int
    enqueued: int  # ms since 1970
    expires: int  # ms since 1970, or 0 for never
    deliveries: int  # This counts the earlier deliveries, which ended without an ACK.
    nacks: int
    header_size: int
    body_size: int
    item: bytes  # This is the whole envelope, as it is stored.

    def key_digest(self) -> str:
        """Returns the field by which lua/replace_ids.lua knows the message's replace-id."""
        headers = self.headers()
        topic = headers.get("destination", headers.get(KEY_TOPIC_HEADER))
        parts = [each for each in (topic, headers.get(REPLACE_HEADER)) if each is not None]
        text = "\n".join(escape_value(each, Version.V1_2) for each in parts)
        return hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()

    def headers(self) -> dict[str, str]:
        """Returns the headers that are stored as lines, or none if the lines have been tampered with."""
        if self.flags & Flag.SUSPECT:
            return self.cleared().headers()
        try:
            return parse_headers(self.item[FIXED_SIZE : FIXED_SIZE + self.header_size - 1].decode())
        except (FrameError, UnicodeDecodeError):
            return {}

    def all_headers(self) -> dict[str, str]:
        """Returns the headers as a consumer would see them, except those that depend on its subscription."""
        headers = self.headers()
        headers["message-id"] = self.id.decode(errors="replace")
        headers["expires"] = str(self.expires)
        headers["priority"] = str(self.priority)
        if self.deliveries:
            headers["redelivered"] = "true"
            headers["delivery-count"] = str(self.deliveries + 1)
        return headers

    def message(self) -> Message:
        return Message(self.headers(), self.body(), self.priority, self.expires, self.flags & ~Flag.SUSPECT)

    def repacked(self, headers: dict[str, str], flags: int | None = None) -> bytes:
        """Returns the envelope of a message that is sent anew with this one's id and body, or reference."""
        flags = (self.flags & ~Flag.SUSPECT if flags is None else flags) | self.flags & Flag.STUB
        head = pack(Message(headers, b"", self.priority, self.expires, flags), self.id)
        size, rest = self.body_size.to_bytes(FIELDS["body_size"]), memoryview(self.item)[self._body_at :]
        return b"".join((head[: OFFSETS["body_size"]], size, head[FIXED_SIZE:], rest))

    def suspicion(self) -> Suspicion | None:
        """Returns the message's record of crashes, if it has one."""
        return Suspicion.read(self.item, FIXED_SIZE) if self.flags & Flag.SUSPECT else None

    def cleared(self) -> "Envelope":
        """Returns the envelope without its record of crashes, which consumers must not see."""
        if not self.flags & Flag.SUSPECT:
            return self
        rest = self.item.find(b"\n", FIXED_SIZE, FIXED_SIZE + self.header_size) + 1 or FIXED_SIZE
        new = self._replace(
            flags=self.flags & ~Flag.SUSPECT, header_size=self.header_size + FIXED_SIZE - rest
        )
        return new._replace(item=_pack_fixed(SIGNATURE, *new[:-1]) + self.item[rest:])

    def is_sound(self) -> bool:
        """Whether the id and the header lines can safely go into a frame.

        Any Redis client can write an envelope, and Lua checks only its sizes.
        """
        lines = self.item[FIXED_SIZE : FIXED_SIZE + self.header_size]
        return bool(_HEADER_LINES.fullmatch(lines)) and 0 not in lines and not self.id.strip(_ID_CHARACTERS)

    def has_expired(self) -> bool:
        return 0 < self.expires <= now_ms()

    def body(self) -> bytes:
        assert not self.is_stub
        return self.item[self._body_at :]

    def body_contains(self, text: bytes) -> bool:
        assert not self.is_stub
        return self.item.find(text, self._body_at) >= 0

    def body_checksum(self) -> int:
        reference = self.reference()
        return reference.checksum if reference else checksum_of(memoryview(self.item)[self._body_at :])

    @property
    def _body_at(self) -> int:
        return FIXED_SIZE + self.header_size + 1

    # Stubs

    @property
    def is_stub(self) -> bool:
        return self.flags >= Flag.STUB

    @property
    def size(self) -> int:
        """The size that it has with its body, even if it is a stub."""
        return self._body_at + self.body_size

    def reference(self) -> Reference | None:
        """Returns where the body is, unless this is no stub or has been tampered with."""
        if not (self.is_stub and (found := _REFERENCE.fullmatch(self.item, self._body_at))):
            return None
        return Reference(found[1].decode(), int(found[2]), int(found[3], 16), not found[4])

    def _whole_head(self) -> bytes:
        flags = bytes([self.flags & ~Flag.STUB])
        return b"".join((self.item[:FLAGS_AT], flags, self.item[FLAGS_AT + 1 : self._body_at]))

    def with_body(self, body: bytes) -> "Envelope":
        """Returns the whole message that a stub stands for."""
        return unpack(self._whole_head() + body)

    def with_body_of(self, item: bytes) -> "Envelope | None":
        """Does as `with_body`, given a copy of the whole message. It is None if that has another size."""
        if item.startswith(head := self._whole_head()):
            return unpack(item)
        if body_size_of(item) != self.body_size:
            return None
        return unpack(b"".join((head, memoryview(item)[len(item) - self.body_size :])))

    def without_body(self, cause: str) -> "Envelope":
        """Returns a stub's message as one that is damaged, with no body and a header that says why."""
        plain = self.cleared()
        headers = {LOSS_HEADER: cause, **plain.headers()}
        headers.pop("content-length", None)
        lines = encode_headers(headers)
        new = plain._replace(
            flags=plain.flags & ~Flag.STUB | Flag.DAMAGED, header_size=len(lines), body_size=0
        )
        return unpack(_pack_fixed(SIGNATURE, *new[:-1]) + lines + b"\n")

    def uncounted(self) -> "Envelope":
        """Returns a stub as one whose body is lost. It still names its file, in case that is put back."""
        return unpack(self.item.removesuffix(b" lost") + b" lost")

    def loss(self) -> str | None:
        """Returns why the message has lost its body, if it has."""
        return self.headers().get(LOSS_HEADER) if self.flags & Flag.DAMAGED else None


def unpack(item: bytes) -> Envelope:
    """Reads an envelope that the commit script has found whole."""
    return tuple.__new__(Envelope, (*_unpack_fixed(item), item))


class Fresh(list[bytes]):
    """Envelopes that this node has just packed, which nobody can have tampered with."""


def unpack_all(items: list[bytes]) -> tuple[list[Envelope], bool]:
    """Reads envelopes, and says whether they are all ordinary, so that they need no further checks.

    An ordinary envelope is sound, is on its first delivery, has not expired, and has no flag but a group's.
    """
    envelopes, are_ordinary, new, are_fresh = [], True, tuple.__new__, type(items) is Fresh
    for item in items:
        fields = message_id, flags, _, _, expires, deliveries, _, header_size, _ = _unpack_fixed(item)
        envelopes.append(new(Envelope, fields + (item,)))  # noqa: RUF005
        if (
            (flags and flags & _UNUSUAL_FLAGS)
            or (expires and expires <= now_ms())
            or deliveries
            or (
                not are_fresh
                and (
                    message_id.strip(_ID_CHARACTERS)
                    or item.find(0, FIXED_SIZE, end := FIXED_SIZE + header_size) >= 0
                    or not _HEADER_LINES.fullmatch(item, FIXED_SIZE, end)
                )
            )
        ):
            are_ordinary = False
    return envelopes, are_ordinary


def header_reader(names: frozenset[str]) -> Callable[[bytes], dict[str, str]]:
    """Returns a function that reads at least these headers from an envelope's head.

    Where it can, the function looks only for these names, which costs a fraction of reading them all.
    """
    if names & _FROM_FIELDS or not all(name.replace("-", "_").isidentifier() for name in names):
        return lambda head: unpack(head).all_headers()
    find = re.compile(rf"\n({'|'.join(names)}):(.*)").findall

    def read(head: bytes) -> dict[str, str]:
        text = "\n" + head[FIXED_SIZE:].decode(errors="replace")
        found = dict(reversed(find(text)))  # The first of a repeated name wins.
        if "\\" in text:
            return {name: unescape(value, Version.V1_2) for name, value in found.items()}
        return found

    return read


def split(items: bytes) -> list[Envelope]:
    """Reads envelopes that were joined end to end. Raises ValueError unless they are whole and sound."""
    envelopes, start = [], 0
    while start < len(items):
        if not items.startswith(SIGNATURE, start) or start + FIXED_SIZE > len(items):
            raise ValueError("not an envelope")
        *_, header_size, body_size = _unpack_fixed(items, start)
        end = start + FIXED_SIZE + header_size + 1 + body_size
        if end > len(items):
            raise ValueError("a truncated envelope")
        envelope = unpack(items[start:end])
        if not (envelope.is_sound() and items.startswith(b"\n", start + FIXED_SIZE + header_size)):
            raise ValueError("an envelope with malformed headers")
        envelopes.append(envelope)
        start = end
    return envelopes
