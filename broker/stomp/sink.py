"""Writes one subscription's messages as MESSAGE frames, mostly by concatenation."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from broker.delivery.consumer.connection import Shared
from broker.model import envelope, jms_map
from broker.model.destination import Destination, Kind
from broker.model.envelope import FIXED_SIZE, Envelope
from broker.model.message import Flag, now_ms
from broker.stomp.dialects.addresses import is_bare, spell
from broker.stomp.write_buffer import WriteBuffer
from frames import Frame, Version, encode, encode_headers

# Messages from these kinds of destination are stored with a destination header of their own.
_SELF_ADDRESSED = (Kind.TOPIC, Kind.EXCHANGE, Kind.ADVISORY, Kind.DURABLE)
_TOPIC_HEADER = re.compile(rb"\A((?:.+\n)+?destination:)/topic/")
_NO_TOKENS = itertools.repeat(b"")
_LEAST_VIEWED = 8192  # bytes
_V1_2 = Version.V1_2  # A member of an enumeration is slow to look up.


class MessageSink:
    """Renders one subscription's messages, and adds them to its connection's write buffer.

    An envelope's headers and body are already the tail of a STOMP 1.2 frame, so only the first lines are made
    here.
    """

    def __init__(
        self,
        buffer: WriteBuffer,
        subscription_id: str | None,
        subscribed_to: str,
        sole_source: Destination | None,
        on_close: Callable[[], None],
        *,
        json_maps: bool = False,
        marks_first_delivery: bool = False,
    ) -> None:
        self.close = on_close
        self._buffer = buffer
        self._headers = {} if subscription_id is None else {"subscription": subscription_id}
        self._subscribed_to = subscribed_to
        self._sole_source = sole_source  # Messages from it name their destination as the client spelt it.
        self._is_bare = is_bare(
            subscribed_to
        )  # Topics are spelt without their prefix, as the client spelt them.
        self._json_maps = json_maps
        self._if_first = b"redelivered:false\n" if marks_first_delivery else b""
        # The last messages came from here, and `_opening` is for them.
        self._source: Destination | None = None
        self._opening = b""

    def deliver(self, source: Destination, envelopes: Sequence[Envelope], tokens: Sequence[str]) -> None:
        frames = self._frames(source, envelopes, tokens)
        self._buffer.add_messages(self, _without_prefix(source, frames) if self._is_bare else frames)

    def try_to_write(self, source: Destination, envelopes: Sequence[Envelope]) -> bool:
        frames = self._frames(source, envelopes, ())
        return self._buffer.try_to_write(_without_prefix(source, frames) if self._is_bare else frames)

    def _frames(
        self, source: Destination, envelopes: Sequence[Envelope], tokens: Sequence[str]
    ) -> list[bytes]:
        """Renders messages from one source. `tokens` are their `ack` headers, which only STOMP 1.2 has.

        `Shared` envelopes go to many subscribers, so what their frames have in common is rendered once.
        """
        if source != self._source:
            self._source, self._opening = source, self._opening_for(source)
        version, opening = self._buffer.version, self._opening
        if self._json_maps:
            envelopes = [_as_json(message) if message.flags & Flag.MAP else message for message in envelopes]
        if tokens and version is _V1_2:
            return _render(opening + b"\nack:", map(str.encode, tokens), envelopes, version, self._if_first)
        if not isinstance(envelopes, Shared):
            return _render(opening, _NO_TOKENS, envelopes, version, self._if_first)
        if version not in envelopes.rendered:
            envelopes.rendered[version] = _render(b"", _NO_TOKENS, envelopes, version, self._if_first)
        return [opening + rest for rest in envelopes.rendered[version]]

    def end_of_browsing(self) -> None:
        """Sends the empty MESSAGE with `browser:end`, which tells a browser that it has seen everything."""
        headers = {
            **self._headers,
            "destination": self._subscribed_to,
            "message-id": "0",
            "ack": "0",
            "browser": "end",
            "timestamp": str(now_ms()),
        }
        self._buffer.add_messages(self, [encode(Frame("MESSAGE", headers), self._buffer.version)])

    def _opening_for(self, source: Destination) -> bytes:
        """Returns the lines that every frame from this source begins with, without the last line end."""
        headers, text = dict(self._headers), self._subscribed_to
        if source.kind not in _SELF_ADDRESSED:
            headers["destination"] = text if source == self._sole_source else spell(source, text)
        return (b"MESSAGE\n" + encode_headers(headers, self._buffer.version))[:-1]


def _render(
    opening: bytes, tokens: Iterable[bytes], envelopes: Sequence[Envelope], version: Version, if_first: bytes
) -> list[bytes]:
    """Returns a MESSAGE frame for each envelope. `if_first` has extra header lines for a first delivery."""
    frames, modern, join = [], version is _V1_2, b"".join
    for message, token in zip(envelopes, tokens):
        message_id, _, priority, _, expires, deliveries, _, _, body_size, item = message
        tail: bytes | memoryview
        if not modern:
            tail = _tail_in(version, message)
        else:  # A view costs more than a short copy.
            tail = item[FIXED_SIZE:] if body_size < _LEAST_VIEWED else memoryview(item)[FIXED_SIZE:]
        frames.append(
            join(
                (
                    opening,
                    token,
                    b"\nmessage-id:",
                    message_id,
                    _terms(expires, priority, deliveries, if_first),
                    tail,
                    b"\0",
                )
            )
        )
    return frames


def _without_prefix(source: Destination, frames: list[bytes]) -> list[bytes]:
    """Takes /topic/ out of the destination header of each frame from a topic or a durable subscription."""
    if source.kind not in (Kind.TOPIC, Kind.DURABLE):
        return frames
    return [_TOPIC_HEADER.sub(rb"\1", frame, 1) for frame in frames]


@lru_cache(maxsize=64)
def _terms(expires: int, priority: int, deliveries: int, if_first: bytes) -> bytes:
    """Returns the header lines that come from an envelope's fixed fields, with a line end before them."""
    again = b"redelivered:true\ndelivery-count:%d\n" % (deliveries + 1) if deliveries else if_first
    return b"\nexpires:%d\npriority:%d\n%b" % (expires, priority, again)


def _tail_in(version: Version, message: Envelope) -> bytes:
    """Returns the headers and body for STOMP 1.0 or 1.1. They differ only where something is escaped."""
    if message.item.find(b"\\", FIXED_SIZE, FIXED_SIZE + message.header_size) < 0:
        return message.item[FIXED_SIZE:]
    return b"%b\n%b" % (encode_headers(message.headers(), version), message.body())


def _as_json(stored: Envelope) -> Envelope:
    """Returns the envelope with its JMS map turned from XML into JSON, or as it is if the body is no map."""
    message = stored.message()
    try:
        message.body = jms_map.xml_to_json(message.body)
    # Any Redis client can set the flag, so the body may be anything.
    except (SyntaxError, ValueError, LookupError, RecursionError):
        return stored
    message.headers["transformation"] = jms_map.JSON
    return envelope.unpack(envelope.pack(message, stored.id))._replace(deliveries=stored.deliveries)
