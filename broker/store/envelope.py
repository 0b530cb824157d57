"""A message as it is stored: fixed-width fields, header lines, a line end, then the body.

Lua reads the fields without parsing anything (lua/envelope.lua). The rest, with headers in STOMP 1.2
escaping, is already the tail of a MESSAGE frame.
"""

import itertools
import secrets
import struct
from collections.abc import Iterator
from enum import IntFlag
from typing import NamedTuple

from broker.model.message import Message, now_ms
from frames import encode_headers, parse_headers

_SIGNATURE = b"\x89HOOF\x01"  # ends with the format's version
_FIXED = struct.Struct(">6s26sBBQQIIII")
FIXED_SIZE = _FIXED.size


class Flag(IntFlag):
    DAMAGED = 1  # the body is an item that began like an envelope and was not one


def new_incarnation() -> str:
    """A name that no other process or lease has had. A sequence in Redis could roll back."""
    return secrets.token_hex(7)


def message_ids() -> Iterator[bytes]:
    return map((new_incarnation().encode() + b"-%011x").__mod__, itertools.count(1))


def pack(message: Message, message_id: bytes) -> bytes:
    now = now_ms()
    headers = encode_headers(message.headers)
    if "timestamp" not in message.headers:
        headers = b"timestamp:%d\n%b" % (now, headers)
    body = message.body
    fixed = _FIXED.pack(
        _SIGNATURE, message_id, 0, message.priority, now, message.expires, 0, 0, len(headers), len(body)
    )
    return b"".join((fixed, headers, b"\n", body))


class Envelope(NamedTuple):
    signature: bytes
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
        """Raises FrameError if the lines have been tampered with."""
        lines = self.item[FIXED_SIZE : FIXED_SIZE + self.header_size - 1]
        return parse_headers(lines.decode(errors="replace"))

    def body(self) -> bytes:
        return self.item[FIXED_SIZE + self.header_size + 1 :]


def unpack(item: bytes) -> Envelope:
    """Read an envelope that the commit script has found whole."""
    return tuple.__new__(Envelope, (*_FIXED.unpack_from(item), item))
