"""Limits are exact, and apply before a frame is complete."""

import tracemalloc

import pytest

from frames import FrameError, Limits, Parser
from tests.frames.feeding import parse, splits

LIMITS = Limits(body_size=10, header_size=60, header_count=3)
LINE_ENDS = [b"\n", b"\r\n"]


def with_body(size, end):
    return b"SEND" + end + end + b"x" * size + b"\0"


def with_counted_body(size, end):
    return b"SEND%bcontent-length:%d%b" % (end, size, end * 2) + b"\0" * (size + 1)


def with_head_size(size, end):
    return (b"SEND" + end + b"a:").ljust(size - 2 * len(end), b"x") + end + end + b"\0"


def with_headers(count, end):
    return b"SEND" + end + b"".join(b"%d:%b" % (number, end) for number in range(count)) + end + b"\0"


def with_shortest_headers(count, end):
    return b"SEND" + end + (b":" + end) * count + end + b"\0"


@pytest.mark.parametrize("end", LINE_ENDS)
@pytest.mark.parametrize(
    ("build", "limit", "reason"),
    [
        (with_body, LIMITS.body_size, "body is over the limit of 10 bytes"),
        (with_counted_body, LIMITS.body_size, "body is over the limit of 10 bytes"),
        (with_head_size, LIMITS.header_size, "headers are over the limit of 60 bytes"),
        (with_headers, LIMITS.header_count, "limit of 3 headers"),
        (with_shortest_headers, LIMITS.header_count, "limit of 3 headers"),
    ],
)
def test_limit_is_exact_at_every_split(build, limit, reason, end):
    # Twice and with heart-beats, since neither an earlier frame nor padding may count against a frame.
    for pieces in splits((end * 3 + build(limit, end)) * 2):
        assert len(parse(pieces, limits=LIMITS)) == 2
    for pieces in splits(build(limit + 1, end)):
        with pytest.raises(FrameError, match=reason):
            parse(pieces, limits=LIMITS)


@pytest.mark.parametrize(
    ("tolerated", "last_straw"),
    [
        (b"SEND\n\n" + b"x" * 10, b"x"),
        (b"SEND\ncontent-length:11\n", b"\n"),
        (b"SEND\na:".ljust(59, b"x"), b"x"),
        (b"SEND\na:\nb:\nc:\nd:", b"\n"),
    ],
)
def test_unfinished_frame_is_refused_as_soon_as_it_cannot_fit(tolerated, last_straw):
    parser = Parser(LIMITS)
    assert list(parser.feed(tolerated)) == []
    with pytest.raises(FrameError, match="limit"):
        list(parser.feed(last_straw))


def test_default_limits():
    assert Limits() == Limits(body_size=16 * 2**20, header_size=64 * 2**10, header_count=1000)


def test_length_too_long_for_int_is_only_too_large():
    with pytest.raises(FrameError, match="over the limit"):
        parse([b"SEND\ncontent-length:" + b"9" * 5000 + b"\n\n"])


@pytest.mark.parametrize(
    "wire",
    [b"\n" * 2**20, b"SEND\n\n" + b"x" * 2**20 + b"\0", b"SEND\ncontent-length:16000000\n\n"],
    ids=["heart-beats", "a finished frame", "a promised body"],
)
def test_idle_parser_holds_no_memory_for(wire):
    parser = Parser()
    tracemalloc.start()
    try:
        list(parser.feed(wire))
        held, _peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 2**16
