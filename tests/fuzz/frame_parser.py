"""Any bytes give frames or a FrameError, the same however they are cut, and the frames can be written."""

import atheris

from tests.fuzz.running import fuzz

with atheris.instrument_imports(include=["frames"]):
    from frames import FrameError, Limits, Parser, Version, encode

LIMITS = Limits(body_size=64, header_size=128, header_count=6)
SEEDS = [
    b"\2\3CONNECT\r\naccept-version:1.2\r\npasscode: a\\cb\r\n\r\n\0\n",
    b"\1\1SEND\ndestination:/queue/a\ncontent-length:3\nreceipt:r\n\na\0b\0\r\nACK\nid:\\n\\\\\n\n\0",
    b"\0\7SUBSCRIBE\nid:1\nid:2\n\nbody\0DISCONNECT\n\n\0",
]


def parse(pieces, version):
    """The frames, and whether an error followed them."""
    parser, frames = Parser(LIMITS, version), []
    try:
        for piece in pieces:
            for frame in parser.feed(piece):
                frames.append(frame)
            assert parser.buffered <= LIMITS.header_size + LIMITS.body_size
    except FrameError:
        return frames, True
    return frames, False


def check(data):
    if len(data) < 2:
        return
    version, step, wire = list(Version)[data[0] % 3], data[1] % 16 + 1, data[2:]
    frames, failed = parse([wire], version)
    assert parse([wire[at : at + step] for at in range(0, len(wire), step)], version) == (frames, failed)
    for frame in frames:
        for other in Version:
            (again,) = Parser(version=other).feed(encode(frame, other))
            assert (again.command, again.body) == (frame.command, frame.body)


if __name__ == "__main__":
    fuzz(check, SEEDS)
