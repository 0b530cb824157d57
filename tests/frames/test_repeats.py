"""Taking repeated frames together gives what parsing them one by one does."""

import contextlib
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from frames import FrameError, Limits, Parser

LIMITS = Limits(body_size=8, header_size=80)
RECEIPTS = st.sampled_from([b"1", b"22", b"a:b", b"", b" 3", rb"x\cy", b"\xc3\xa9", b"\xff", b"r" * 50])
NAMES = [b"receipt", b"content-length", b"destination", b"k.(", b"k"]


@st.composite
def conversations(draw):
    """Frames of mostly one shape, some of them bad."""
    end = draw(st.sampled_from([b"\n", b"\r\n"]))
    shape = draw(st.lists(st.sampled_from(NAMES), max_size=4))
    wire = b""
    for _ in range(draw(st.integers(1, 6))):
        body = draw(st.binary(max_size=9))
        length = b"%d" % (len(body) + draw(st.sampled_from([0] * 8 + [1, -1])))
        values = {
            b"receipt": draw(RECEIPTS),
            b"content-length": length,
            b"destination": draw(st.sampled_from([b"a", b"a", b"a", b"b", b""])),
            b"k": draw(st.sampled_from([b"v", b"v", b"w"])),
        }
        lines = [b"SEND", *(b"%b:%b" % (name, values.get(name, b"v")) for name in shape)]
        wire += end * draw(st.integers(0, 1)) + end.join(lines) + end * 2 + body + b"\0"
    return wire


def read(chunks, together):
    parser, seen = Parser(LIMITS), []
    with contextlib.suppress(FrameError):
        for chunk in chunks:
            for frame in parser.feed(chunk):
                receipt = frame.headers.pop("receipt", None)
                frame.headers.pop("content-length", None)
                seen.append((receipt, frame.headers, frame.body))
                receipts, bodies = parser.take_repeats("receipt") if together else ([], [])
                receipts = receipts or [None] * len(bodies)
                seen += [(each, frame.headers, body) for each, body in zip(receipts, bodies, strict=True)]
        seen.append("no error")
    return seen


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(conversations(), st.integers(0, 300))
def test_repeats_are_what_a_full_parse_gives(wire, cut):
    chunks = wire[:cut], wire[cut:]
    assert read(chunks, together=True) == read(chunks, together=False)


def test_repeats_end_at_the_first_frame_that_differs():
    parser = Parser()
    frames = parser.feed(b"ACK\nid:1\n\n\0ACK\nid:2\n\n\0\nACK\nid:3\n\n\0NACK\nid:4\n\n\0")
    next(frames)
    assert parser.take_repeats("id") == (["2", "3"], [b"", b""])
    assert [frame.headers for frame in frames] == [{"id": "4"}]


def test_a_body_that_holds_a_like_frame_is_not_cut_at_it():
    inner = b"\0SEND\ncontent-length:1\n\nx"
    bodies = [b"a", b"b", inner, b"c"] * 500
    wire = b"".join(b"SEND\ncontent-length:%d\n\n%b\0" % (len(body), body) for body in bodies)
    parser, seen = Parser(), []
    for frame in parser.feed(wire):
        seen += [frame.body, *parser.take_repeats("receipt").bodies]
    assert seen == bodies


def test_bursts_that_differ_in_a_header_share_one_pattern(monkeypatch):
    """Clients stamp their frames with the time, and compiling costs more than a short burst saves."""

    def burst(stamp):
        return b"SEND\ntimestamp:%d\nreceipt:1\n\nx\0" % stamp * 3

    def repeats_in(wire):
        parser = Parser()
        return [len(parser.take_repeats("receipt").bodies) for _ in parser.feed(wire)]

    repeats_in(burst(1000))
    with monkeypatch.context() as patch:
        patch.delattr(re, "compile")
        found = repeats_in(b"".join(map(burst, range(1001, 1021))))
    assert found == [2] * 20
