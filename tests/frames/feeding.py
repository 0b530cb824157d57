"""Ways to cut bytes up and give them to a parser."""

from frames import Parser


def parse(pieces, **options):
    parser = Parser(**options)
    return [frame for piece in pieces for frame in parser.feed(piece)]


def splits(wire):
    """The bytes whole, in two at every place, and one at a time."""
    for cut in range(len(wire)):
        yield [wire[:cut], wire[cut:]]
    yield [bytes([byte]) for byte in wire]
