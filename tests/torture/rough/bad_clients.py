"""Cases that break the protocol, or never get started."""

import contextlib
import select
import ssl
from time import monotonic as now

from tests.torture.rough.registry import bytes_case, case
from tests.torture.rough.wire import (
    MIB,
    Outcome,
    Wire,
    frame,
    hello,
    repeat,
    subscribe,
    topic,
)

HEAD = f"SEND\ndestination:{topic('void')}\nreceipt:r\n".encode()


def client_hello():
    out = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(
            ssl.MemoryBIO(), out, server_hostname="localhost"
        ).do_handshake()
    return [out.read()]


for row in (
    (
        "endless-header",
        "one header line, up to 256 MiB",
        "ERROR",
        lambda: [HEAD + b"x:", *repeat(b"a" * MIB, 256)],
    ),
    (
        "endless-command",
        "up to 256 MiB with no newline, before CONNECT",
        "ERROR closed",
        lambda: repeat(b"A" * MIB, 256),
        False,
    ),
    (
        "many-headers",
        "100,000 headers",
        "ERROR",
        lambda: [HEAD, b"".join(b"h%d:v\n" % n for n in range(100_000)), b"\n\0"],
    ),
    (
        "huge-length",
        "content-length 1 GiB, refused without waiting for the body",
        "ERROR",
        lambda: [HEAD + b"content-length:1073741824\n\nx"],
    ),
    ("negative-length", "content-length -1", "ERROR", lambda: [HEAD + b"content-length:-1\n\n\0"]),
    (
        "text-length",
        "content-length 1_0, which Python's int() takes",
        "ERROR",
        lambda: [HEAD + b"content-length:1_0\n\n0123456789\0"],
    ),
    (
        "short-length",
        "no NUL where content-length says the body ends",
        "ERROR",
        lambda: [HEAD + b"content-length:2\n\n0123456789\0"],
    ),
    (
        "endless-body",
        "up to 256 MiB of body with no NUL",
        "ERROR",
        lambda: [HEAD + b"\n", *repeat(b"a" * MIB, 256)],
    ),
    (
        "bad-utf8",
        "invalid UTF-8 in a header",
        "ERROR accepted",
        lambda: [HEAD + b"x:\xff\xc0\xed\xa0\x80\n\n\0"],
    ),
    ("bad-escape", "an undefined escape in a header", "ERROR accepted", lambda: [HEAD + b"x:a\\tb\n\n\0"]),
    ("bad-command", "an unknown command", "ERROR", lambda: [frame("GALLOP", {"receipt": "r"})]),
    (
        "http",
        "an HTTP request, turned away in 2 s",
        "ERROR closed",
        lambda: [b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"],
        False,
    ),
    ("tls", "a TLS ClientHello, turned away in 2 s", "ERROR closed", client_hello, False),
    ("before-connect", "SEND as the first frame", "ERROR", lambda: [HEAD + b"\n\0"], False),
    (
        "newline-flood",
        "8 MiB of heart-beats, then a SEND",
        "accepted ERROR",
        lambda: [*repeat(b"\n" * MIB, 8), HEAD + b"\n\0"],
    ),
    (
        "deep-selector",
        "1,500 nested brackets, under 4 KiB",
        "ERROR",
        lambda: [subscribe(topic("deep"), selector="(" * 1500 + "a=1" + ")" * 1500, receipt="r")],
    ),
):
    bytes_case(*row)


@case("ERROR closed")
def never_connects():
    """a silent socket and one dripping a CONNECT are both closed within 12 s"""
    began, silent, dripping = now(), Wire(False), Wire(False)
    with contextlib.suppress(Outcome):
        for byte in b"CONNECT\nx:" + b"a" * 14:
            dripping.push([bytes([byte])]).ready(select.POLLIN, 0.5)
    if now() > began + 12:
        state = "closed" if silent.ready(select.POLLIN, 0) else "open too"
        raise Outcome("hung", f"dripping socket open at 12 s, silent one {state}")
    silent.expect(None, began + 12 - now())


@case("ERROR closed")
def missed_beats():
    """promises a heart-beat each second, sends none, is closed within 5 s"""
    Wire(False).push([hello("1000,0")]).expect(None, 5)
