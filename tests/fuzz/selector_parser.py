"""Any text gives a selector or a ClientError, and a selector never raises. A NUL ends the text."""

import atheris

from tests.fuzz.running import fuzz

with atheris.instrument_imports(include=["broker"]):
    from broker.delivery.selector import parse_selector
    from broker.model.errors import ClientError

AWKWARD = ["", "0", "-1", "true", "1e999", "nan", "9" * 5000, "-9223372036854775808", "\N{SUPERSCRIPT TWO}"]
SEEDS = [
    b"a IN ('eu', 'O''Neil') AND b * a > 1e-3 OR NOT JMSPriority >= 7\0eu\0002",
    b"a NOT LIKE '%x!_' ESCAPE '!' /* note */ AND \"b\" IS NOT NULL -- end\n\0x_\0y",
    b"(-a % 0xA) / b NOT BETWEEN 012 AND 10L + 2.5f AND b <> TRUE\0007\0000",
    b"JMSDeliveryMode = 'PERSISTENT' OR JMSTimestamp - a < .5 OR JMSRedelivered\0001",
]


def check(data):
    text, *values = data.decode(errors="replace").split("\0")
    try:
        selector = parse_selector(text)
    except ClientError:
        return
    names = ("a", "b", "priority", "timestamp")
    for headers in (dict(zip(names, values, strict=False)), *(dict.fromkeys(names, x) for x in AWKWARD)):
        assert selector(headers) in (True, False)


if __name__ == "__main__":
    fuzz(check, SEEDS)
