"""What holds for any frame, any bytes and any split."""

from itertools import pairwise

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from frames import Frame, FrameError, Limits, Parser, Version, encode
from frames.frame import COMMANDS, HANDSHAKE_COMMANDS
from tests.frames.feeding import parse

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)

texts = st.text(":\\\r\n ncr", max_size=6) | st.text(
    st.characters(codec="utf-8", min_codepoint=1), max_size=6
)
bodies = st.binary(max_size=20) | st.text("\0\r\nx", max_size=6).map(str.encode)
cuts = st.lists(st.integers(0, 120), max_size=8)
limits = st.builds(Limits, st.integers(1, 12), st.integers(1, 60), st.integers(1, 4)) | st.just(Limits())

# Random bytes stop at the command line, so most input is built from pieces of real frames.
fragments = st.sampled_from(
    [
        b"\n",
        b"\r\n",
        b"\r",
        b"\n\n",
        b"\0",
        b"\n\n\0",
        b":",
        b"a:b\n",
        b"\\",
        b"\xff",
        b"content-length:",
        b"2",
    ]
)
near_frames = st.tuples(
    st.sampled_from([b"SEND\n", b"CONNECT\r\n", b"\nACK\na:"]),
    st.lists(fragments | st.binary(max_size=3), max_size=10).map(b"".join),
    st.sampled_from([b"", b"\0", b"\n\n\0"]),
).map(b"".join)
noise = st.lists(near_frames, max_size=3).map(b"".join) | st.binary()


@st.composite
def frames_in(draw, version):
    """Frames that the version can carry unchanged."""
    command = draw(st.sampled_from(sorted(COMMANDS)))
    names = values = texts
    if version is Version.V1_0 or command in HANDSHAKE_COMMANDS:
        values = texts.map(lambda text: text.replace("\r", "").replace("\n", "").strip(" "))
        names = values.map(lambda text: text.replace(":", ""))
    elif version is Version.V1_1:
        values = texts.map(lambda text: text.rstrip("\r"))  # it would be read as half of a CRLF
    headers, body = draw(st.dictionaries(names, values, max_size=4)), draw(bodies)
    if command not in {
        "SEND",
        "MESSAGE",
        "ERROR",
        *HANDSHAKE_COMMANDS,
    }:  # A NUL at once says that it has none.
        body = body.lstrip(b"\0")
    if b"\0" in body or draw(st.booleans()):
        headers["content-length"] = str(len(body))
    return Frame(command, headers, body)


def cut_up(wire, places):
    return [wire[start:end] for start, end in pairwise([0, *sorted(places), None])]


def outcome(pieces, limits, version):
    """The frames that came out, and whether a FrameError followed."""
    parser, frames = Parser(limits, version), []
    try:
        for piece in pieces:
            for frame in parser.feed(piece):
                frames.append(frame)
    except FrameError:
        return frames, True
    return frames, False


@pytest.mark.parametrize("version", Version)
@seeded
@given(data=st.data(), padding=st.sampled_from([b"", b"\n", b"\r\n\n"]), places=cuts)
def test_frames_round_trip_through_any_split(version, data, padding, places):
    frames = data.draw(st.lists(frames_in(version), min_size=1, max_size=3))
    wire = padding.join(encode(frame, version) for frame in frames)
    assert parse(cut_up(wire, places), version=version) == frames


@settings(seeded, max_examples=600)
@given(noise, cuts, limits, st.sampled_from(Version))
def test_any_bytes_give_frames_or_frame_error_however_split(wire, places, limits, version):
    whole = outcome([wire], limits, version)
    assert outcome(cut_up(wire, places), limits, version) == whole
    assert outcome(cut_up(wire, range(len(wire))), limits, version) == whole


@seeded
@given(st.dictionaries(texts, texts, max_size=4), bodies, st.sampled_from(Version))
def test_no_header_can_break_the_framing(headers, body, version):
    (frame,) = parse([encode(Frame("MESSAGE", headers, body), version)], version=version)
    assert frame.body == body
    assert len(frame.headers.keys() - {"content-length"}) <= len(headers)
