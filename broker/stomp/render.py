"""Stored messages to MESSAGE frames, mostly by concatenation."""

import contextlib
from collections.abc import Sequence

from broker.store.envelope import FIXED_SIZE, Envelope
from frames import FrameError, Version, encode_headers

_FRAME = b"%bmessage-id:%b\nexpires:%d\npriority:%d\n%b%b%b\0"
_REDELIVERED = b"redelivered:true\ndelivery-count:%d\n"


def opening(headers: dict[str, str], version: Version) -> bytes:
    """What every frame from one source to one subscription begins with."""
    return b"MESSAGE\n" + encode_headers(headers, version)


def render(
    start: bytes, envelopes: Sequence[Envelope], tokens: Sequence[str], version: Version
) -> list[bytes]:
    modern = version is Version.V1_2
    acks = [f"ack:{token}\n".encode() for token in tokens] if modern and tokens else [b""] * len(envelopes)
    return [
        _FRAME
        % (
            start,
            message.id,
            message.expires,
            message.priority,
            ack,
            _REDELIVERED % (message.deliveries + 1) if message.deliveries else b"",
            message.item[FIXED_SIZE:] if modern else _tail_in(version, message),
        )
        for message, ack in zip(envelopes, acks, strict=True)
    ]


def _tail_in(version: Version, message: Envelope) -> bytes:
    """The headers and body for an older version. They differ only where something is escaped."""
    if message.item.find(b"\\", FIXED_SIZE, FIXED_SIZE + message.header_size) >= 0:
        with contextlib.suppress(FrameError):
            return b"%b\n%b" % (encode_headers(message.headers(), version), message.body())
    return message.item[FIXED_SIZE:]
