"""A message as it is stored: fixed-width fields, header lines, a line end, then the body.

Lua reads the fields without parsing anything (lua/envelope.lua). The rest, with headers in STOMP 1.2
escaping, is already the tail of a MESSAGE frame.
"""

import hashlib
import itertools
import operator
import re
import secrets
import struct
from collections.abc import Iterator
from typing import NamedTuple

from broker.model.message import Message, now_ms
from frames import FrameError, encode_headers, parse_headers

_SIGNATURE = b"\x89HOOF\x01"  # ends with the format's version
_FIXED = struct.Struct(">6s26sBBQQIIII")
FIXED_SIZE = _FIXED.size
_FIELDS = struct.Struct(_FIXED.format.replace(">6s", ">6x"))  # without the signature
_ID_END = 32
_ID_CHARACTERS = b"0123456789abcdef-"
_HEADER_LINES = re.compile(rb"(?:[^:\n\0]*+:[^\n\0]*+\n)*+")


def new_incarnation() -> str:
    """A name that no other process or lease has had. A sequence in Redis could roll back."""
    return secrets.token_hex(7)


def message_ids() -> Iterator[bytes]:
    """An incarnation and a count in 11 hex digits, of which the last two are not formatted each time."""
    starts = map((new_incarnation().encode() + b"-%09x").__mod__, itertools.count())
    ends = [b"%02x" % number for number in range(256)]
    return itertools.chain.from_iterable(map(start.__add__, ends) for start in starts)


def pack(message: Message, message_id: bytes) -> bytes:
    now, body, headers = now_ms(), message.body, encode_headers(message.headers)
    stamp = b"" if "timestamp" in message.headers else b"timestamp:%d\n" % now
    size = len(stamp) + len(headers)
    fixed = _FIXED.pack(
        _SIGNATURE, message_id, message.flags, message.priority, now, message.expires, 0, 0, size, len(body)
    )
    return b"".join((fixed, stamp, headers, b"\n", body))


def pack_like(item: bytes, bodies: list[bytes], ids: Iterator[bytes]) -> list[bytes]:
    """Envelopes that differ from this one only in their ids and bodies."""
    model = unpack(item)
    lines = b"\n" + item[FIXED_SIZE : FIXED_SIZE + model.header_size]
    before, label, rest = lines.partition(b"\ncontent-length:")
    after = rest.partition(b"\n")[2]

    def middle(size: int) -> bytes:
        headers = (b"%b%b%d\n%b" % (before, label, size, after) if label else before)[1:]
        fixed = _FIELDS.pack(*model[:-3], len(headers), size)
        return b"%b%b\n" % (fixed[_ID_END:], headers)

    middles = {size: middle(size) for size in set(map(len, bodies))}
    middle_of_each = map(middles.__getitem__, map(len, bodies))
    return list(map(b"".join, zip(itertools.repeat(_SIGNATURE), ids, middle_of_each, bodies)))


class Envelope(NamedTuple):
    id: bytes
    flags: int
    priority: int
    enqueued: int  # ms since 1970
    expires: int  # ms since 1970, or 0 for never
    deliveries: int  # that ended without an ACK
    nacks: int
    header_size: int
    body_size: int
    item: bytes  # all of it, as stored

    def headers(self) -> dict[str, str]:
        """Those that are stored as lines, or none if the lines have been tampered with."""
        try:
            return parse_headers(self.item[FIXED_SIZE : FIXED_SIZE + self.header_size - 1].decode())
        except (FrameError, UnicodeDecodeError):
            return {}

    def all_headers(self) -> dict[str, str]:
        """As a consumer would see them, bar those that depend on its subscription."""
        headers = self.headers()
        headers["message-id"] = self.id.decode(errors="replace")
        headers["expires"] = str(self.expires)
        headers["priority"] = str(self.priority)
        if self.deliveries:
            headers["redelivered"] = "true"
            headers["delivery-count"] = str(self.deliveries + 1)
        return headers

    def message(self) -> Message:
        return Message(self.headers(), self.body(), self.priority, self.expires, self.flags)

    def is_sound(self) -> bool:
        """Lua checks only sizes. This is whether the id and header lines can go into a frame."""
        lines = _HEADER_LINES.fullmatch(self.item, FIXED_SIZE, FIXED_SIZE + self.header_size)
        return lines is not None and not self.id.translate(None, _ID_CHARACTERS)

    def has_expired(self) -> bool:
        return 0 < self.expires <= now_ms()

    def body(self) -> bytes:
        return self.item[FIXED_SIZE + self.header_size + 1 :]


def unpack(item: bytes) -> Envelope:
    """Read an envelope that the commit script has found whole."""
    return tuple.__new__(Envelope, _FIELDS.unpack_from(item) + (item,))  # noqa: RUF005


def unpack_all(items: list[bytes]) -> list[Envelope]:
    """As `unpack` for each, at half the cost."""
    fields = map(operator.add, map(_FIELDS.unpack_from, items), zip(items))
    return list(map(tuple.__new__, itertools.repeat(Envelope), fields))


def are_ordinary(envelopes: list[Envelope]) -> bool:
    """Whether all are sound, on their first delivery, and without flags or an expiry."""
    checked = None  # the fields and header lines of the last that was looked into; neighbours are alike
    for each in envelopes:
        if not (checked and each.item.startswith(checked, _ID_END)):
            if each.flags or each.expires or each.deliveries or not each.is_sound():
                return False
            checked = each.item[_ID_END : FIXED_SIZE + each.header_size]
    return not b"".join([each.id for each in envelopes]).translate(None, _ID_CHARACTERS)


def split(items: bytes) -> list[Envelope]:
    """Read envelopes that were joined end to end. Raises ValueError unless they are whole and sound."""
    envelopes, start = [], 0
    while start < len(items):
        if not items.startswith(_SIGNATURE, start) or start + FIXED_SIZE > len(items):
            raise ValueError("not an envelope")
        *_, header_size, body_size = _FIXED.unpack_from(items, start)
        end = start + FIXED_SIZE + header_size + 1 + body_size
        if end > len(items):
            raise ValueError("a truncated envelope")
        envelope = unpack(items[start:end])
        if not (envelope.is_sound() and items.startswith(b"\n", start + FIXED_SIZE + header_size)):
            raise ValueError("an envelope with malformed headers")
        envelopes.append(envelope)
        start = end
    return envelopes


def pick(seen: bytes) -> dict[str, object]:
    """What Lua finds a message again by, given its envelope or the head of that."""
    digest = hashlib.sha1(seen, usedforsecurity=False).hexdigest()
    return {
        "id": seen[len(_SIGNATURE) : _ID_END].decode(errors="replace"),
        "size": len(seen),
        "digest": digest,
    }
