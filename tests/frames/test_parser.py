"""Bytes to frames: what is accepted and what is refused, however the bytes are split."""

import pytest

from frames import Frame, FrameError, Parser, Version
from tests.frames.feeding import parse, splits

V1_0, V1_1, V1_2 = Version

ACCEPTED = {
    "no headers": (b"DISCONNECT\n\n\0", Frame("DISCONNECT")),
    "text body": (b"SEND\na:1\nb:2\n\nhay\0", Frame("SEND", {"a": "1", "b": "2"}, b"hay")),
    "CRLF": (b"SEND\r\na:1\r\nb:2\r\n\r\nhay\r\n\0", Frame("SEND", {"a": "1", "b": "2"}, b"hay\r\n")),
    "CRLF and no headers": (b"ABORT\r\n\r\n\0", Frame("ABORT")),
    "mixed line ends": (b"SEND\r\na:1\nb:2\r\n\n\0", Frame("SEND", {"a": "1", "b": "2"})),
    "heart-beats around": (b"\n\r\n\nACK\nid:1\n\n\0\n\r\n", Frame("ACK", {"id": "1"})),
    "blank lines in the body": (b"SEND\n\n\n\nhay\n\n\0", Frame("SEND", {}, b"\n\nhay\n\n")),
    "counted NULs": (b"SEND\ncontent-length:3\n\n\0a\0\0", Frame("SEND", {"content-length": "3"}, b"\0a\0")),
    "zero length": (b"ACK\ncontent-length:0\n\n\0", Frame("ACK", {"content-length": "0"})),
    "first length wins": (
        b"SEND\ncontent-length:1\ncontent-length:9\n\nx\0",
        Frame("SEND", {"content-length": "1"}, b"x"),
    ),
    "first value wins": (b"SEND\na:1\na:2\n\n\0", Frame("SEND", {"a": "1"})),
    "empty value": (b"SEND\na:\n\n\0", Frame("SEND", {"a": ""})),
    "raw colons": (b"SEND\nurl:http://h:1\n\n\0", Frame("SEND", {"url": "http://h:1"})),
    "UTF-8": ("SEND\né:🐴\u2028\x85\n\n\0".encode(), Frame("SEND", {"é": "🐴\u2028\x85"})),
    "body that is not UTF-8": (b"SEND\n\n\xff\xfe\0", Frame("SEND", {}, b"\xff\xfe")),
    "CONNECT is not escaped": (b"CONNECT\npasscode:a\\cb\n\n\0", Frame("CONNECT", {"passcode": "a\\cb"})),
    "nor is STOMP": (b"STOMP\r\npasscode:a\\nb\r\n\r\n\0", Frame("STOMP", {"passcode": "a\\nb"})),
}

REFUSED = {
    "unknown command": (b"GALLOP\n\n\0", "is not a STOMP command"),
    "lower case": (b"send\n\n\0", "is not a STOMP command"),
    "longer command": (b"SENDING\n\n\0", "is not a STOMP command"),
    "shorter command": (b"SEN\n\n\0", "is not a STOMP command"),
    "HTTP, unfinished": (b"GET / HTTP/1.1\r\n", "is not a STOMP command"),
    "TLS, unfinished": (b"\x16\x03\x01\x02\x00\x01", "is not a STOMP command"),
    "no colon": (b"SEND\nhay\n\n\0", "'hay' has no colon"),
    "no blank line": (b"SEND\na:1\n\0", "NUL byte came before the blank line"),
    "NUL in a header": (b"SEND\na:\0\n\n\0", "NUL byte came before the blank line"),
    "Latin-1 header": (b"SEND\na:\xe9\n\n\0", "must be UTF-8, and byte 7"),
    "length in characters": ("SEND\ncontent-length:1\n\né\0".encode(), "bytes, not characters"),
    "huge length": (b"SEND\ncontent-length:" + b"9" * 30 + b"\n\n", "over the limit"),
    **{
        f"length {length!r}": (f"SEND\ncontent-length:{length}\n\n\0".encode(), "must be a number of bytes")
        for length in ["", "-1", "+1", "1.0", "1_0", "0x1", "ten", "²", "٣"]
    },
}


@pytest.mark.parametrize("version", Version)
@pytest.mark.parametrize(("wire", "frame"), ACCEPTED.values(), ids=ACCEPTED)
def test_frame_survives_every_split(wire, frame, version):
    for pieces in splits(wire * 2):
        assert parse(pieces, version=version) == [frame, frame]


@pytest.mark.parametrize(("wire", "reason"), REFUSED.values(), ids=REFUSED)
def test_bad_frame_is_refused_at_every_split(wire, reason):
    for pieces in splits(wire):
        with pytest.raises(FrameError, match=reason):
            parse(pieces)


@pytest.mark.parametrize(
    ("version", "line", "headers"),
    [
        (V1_0, rb"a:\n\c\\", {"a": r"\n\c\\"}),
        (V1_1, rb"a:\n\c\\", {"a": "\n:\\"}),
        (V1_2, rb"a:\n\c\\", {"a": "\n:\\"}),
        (V1_1, rb"a:\r", {"a": r"\r"}),
        (V1_2, rb"a:\r", {"a": "\r"}),
        (V1_2, rb"a\cb:1", {"a:b": "1"}),
        (V1_2, rb"a:\\n", {"a": r"\n"}),
        (V1_2, rb"a:C:\temp", {"a": r"C:\temp"}),
        (V1_2, b"a:end\\", {"a": "end\\"}),
        (V1_0, b"a: padded ", {"a": "padded"}),
        (V1_1, b"a: padded ", {"a": " padded "}),
        (V1_2, b"a: padded ", {"a": " padded "}),
    ],
)
def test_headers_are_read_as_the_version_says(version, line, headers):
    assert parse([b"SEND\n" + line + b"\n\n\0"], version=version) == [Frame("SEND", headers)]


def test_version_can_change_between_frames_of_one_read():
    parser = Parser(version=V1_0)
    frames = parser.feed(b"SEND\na:\\c\n\n\0" * 2)
    assert next(frames).headers == {"a": "\\c"}
    parser.version = V1_2
    assert next(frames).headers == {"a": ":"}


def test_frames_before_a_bad_one_come_out():
    frames = Parser().feed(b"BEGIN\n\n\0GALLOP\n\n\0")
    assert next(frames) == Frame("BEGIN")
    with pytest.raises(FrameError):
        next(frames)


def test_frames_not_asked_for_come_with_the_next_read():
    parser = Parser()
    assert next(parser.feed(b"BEGIN\n\n\0COMMIT\n\n\0ABO")) == Frame("BEGIN")
    assert list(parser.feed(b"RT\n\n\0")) == [Frame("COMMIT"), Frame("ABORT")]


@pytest.mark.parametrize("length", [b"many", b"1", b"99999999999"])
def test_error_in_the_body_carries_the_receipt(length):
    with pytest.raises(FrameError) as refused:
        parse([b"SEND\nreceipt:r1\ncontent-length:" + length + b"\n\nhay\0"])
    assert refused.value.receipt == "r1"


@pytest.mark.parametrize("template", [b"%b\n\n\0", b"SEND\n%b\n\n\0", b"SEND\ncontent-length:%b\n\n\0"])
def test_error_quotes_little_and_prints_safely(template):
    with pytest.raises(FrameError) as refused:
        parse([template % (b"\x1b[2J" * 1000)])
    assert len(str(refused.value)) < 200
    assert str(refused.value).isprintable()
