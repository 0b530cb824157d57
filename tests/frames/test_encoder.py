"""Frames to bytes."""

import pytest

from frames import Frame, FrameError, Version, encode, encode_headers
from tests.frames.feeding import parse

V1_0, V1_1, V1_2 = Version


@pytest.mark.parametrize(
    ("frame", "wire"),
    [
        (Frame("DISCONNECT"), b"DISCONNECT\n\n\0"),
        (Frame("MESSAGE", {"b": "é", "a": ""}, b"hay"), "MESSAGE\nb:é\na:\n\nhay\0".encode()),
        (Frame("MESSAGE", {}, b"a\0b"), b"MESSAGE\ncontent-length:3\n\na\0b\0"),
        (Frame("MESSAGE", {"content-length": "99"}, b"hay"), b"MESSAGE\ncontent-length:3\n\nhay\0"),
        (Frame("CONNECTED", {"server": "a:b\\c"}), b"CONNECTED\nserver:a:b\\c\n\n\0"),
    ],
)
def test_frame_is_written_and_left_unchanged(frame, wire):
    headers = dict(frame.headers)
    assert encode(frame) == wire
    assert frame.headers == headers


@pytest.mark.parametrize(
    ("version", "headers", "line"),
    [
        (V1_0, {"a": "x:y\\z"}, rb"a:x:y\z"),
        (V1_0, {"a:b": "x\r\ny"}, rb"a\cb:x\r\ny"),
        (V1_1, {"a:b": "x:\n\\"}, rb"a\cb:x\c\n\\"),
        (V1_1, {"a": "x\ry"}, b"a:x\ry"),
        (V1_2, {"a\nb": "x:\r\n\\"}, rb"a\nb:x\c\r\n\\"),
    ],
)
def test_headers_are_escaped_as_the_version_says(version, headers, line):
    assert encode_headers(headers, version) == line + b"\n"


@pytest.mark.parametrize("version", Version)
@pytest.mark.parametrize("command", ["MESSAGE", "CONNECTED"])
def test_a_line_end_in_a_value_forges_nothing(command, version):
    (frame,) = parse([encode(Frame(command, {"a": "1\nforged:2\r\n\r\nbody"}), version)], version=version)
    assert (list(frame.headers), frame.body) == (["a"], b"")


@pytest.mark.parametrize("headers", [{"a": "\0"}, {"\0": "a"}, {"a": "\udc80"}], ids=ascii)
def test_header_that_cannot_be_written_is_refused(headers):
    with pytest.raises(FrameError):
        encode(Frame("MESSAGE", headers))
