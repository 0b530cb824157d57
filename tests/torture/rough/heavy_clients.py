"""Cases that are well formed, and large, many or deaf."""

import os
import select
import time
from time import monotonic as now

from tests.torture.rough.meter import meter
from tests.torture.rough.registry import case
from tests.torture.rough.wire import (
    KIB,
    MIB,
    WIRES,
    Outcome,
    Wire,
    frame,
    hello,
    queue,
    repeat,
    send,
    subscribe,
    topic,
)


def round_trip(name, body, chunks):
    wire = Wire().ask([subscribe(queue(name), receipt="r")])
    if wire.push(chunks).expect("MESSAGE", 5) != body:
        raise Outcome("wrong", "the body changed")


@case("accepted")
def byte_by_byte():
    """a frame with NULs in its body, one byte a packet, comes back intact"""
    body = b"\0\n\n\r\n\0end"
    round_trip("bytes", body, (time.sleep(0.002) or bytes([byte]) for byte in send(queue("bytes"), body)))


@case("accepted", 128)
def big_message():
    """8 MiB of binary comes back intact"""
    body = os.urandom(8 * MIB)
    round_trip("big", body, [send(queue("big"), body, persistent="true")])


@case("accepted", 128)
def big_unsized():
    """8 MiB with no content-length, in 4 KiB writes, comes back intact"""
    head = f"SEND\ndestination:{queue('unsized')}\n\n".encode()
    round_trip("unsized", b"a" * 8 * MIB, [head, *repeat(b"a" * 4 * KIB, 8), b"\0"])


@case("accepted")
def pipelined_flood():
    """20,000 tiny SENDs in one write"""
    Wire().sync([send(topic("void")) * 20_000])


@case("accepted", 128)
def deaf_subscriber():
    """256 MiB to a topic whose subscriber never reads: the publisher gets through"""
    Wire().ask([subscribe(topic("deaf"), receipt="r")])
    Wire().sync(repeat(send(topic("deaf"), b"a" * 64 * KIB), 256), 3)


@case("throttled ERROR closed accepted")
def deaf_producer():
    """asks for 256 MiB of receipts and reads none"""
    Wire().push(repeat(send(topic("void"), receipt="r" * 8 * KIB), 256), read=False)


@case("ERROR", 160)
def growing_transaction():
    """up to 256 MiB in a transaction that is never committed"""
    Wire().sync(
        [
            frame("BEGIN", {"transaction": "t"}),
            *repeat(send(topic("void"), b"a" * 256 * KIB, transaction="t"), 256),
        ]
    )


@case("ERROR accepted")
def empty_transactions():
    """50,000 BEGINs with 2 KiB names and nothing in them"""
    Wire().sync(frame("BEGIN", {"transaction": f"{n:02048}"}) for n in range(50_000))


@case("accepted")
def churn():
    """500 connections subscribe and leave, half by RST; the broker's descriptors come back"""
    end = now() + 10
    for n in range(500):
        wire = Wire().ask([subscribe(queue("churn"), ack="client", receipt="r")], 5)
        if n % 2:
            wire.ask([frame("DISCONNECT", {"receipt": "r"})], 5)
        wire.reset()
        if now() > end:
            raise Outcome("hung", f"{n} in 10 s")
    took = 10 - (end - now())
    for _ in range(30):
        if (extra := meter.descriptors() - meter.files) < 50:
            return f"{500 / took:.0f} a second"
        time.sleep(0.1)
    raise Outcome("wrong", f"{extra} descriptors not released")


@case("accepted", 256)
def idle_connections():
    """5,000 connections, opened 40 at a time within 30 s, stay open"""
    end = now() + 30
    for _ in range(125):
        for wire in [Wire(False).push([hello()]) for _ in range(40)]:
            wire.expect("CONNECTED", 5)
        if now() > end:
            raise Outcome("hung", f"{len(WIRES)} in 30 s")
    time.sleep(1)
    for wire in WIRES:
        if wire.ready(select.POLLIN, 0):
            wire.receive()
    return f"RSS {meter.rss():.0f} MiB with all open"


@case("accepted", 128)
def many_queues():
    """one connection subscribes to 2,000 queues, and the last one delivers"""
    wire = Wire().sync(subscribe(queue(f"many{n}"), n) for n in range(2000))
    wire.push([send(queue("many1999"))]).expect("MESSAGE")


@case("ERROR", 128)
def too_many_subscriptions():
    """10,500 subscriptions on one connection"""
    Wire().sync(subscribe(queue("crowd"), n) for n in range(10_500))


def selects(name, selector, miss, hit):
    reader = Wire().ask([subscribe(topic(name), selector=selector, receipt="r")])
    Wire().push([send(topic(name), b"miss", x=miss) + send(topic(name), b"hit", x=hit)])
    if reader.expect("MESSAGE", 3) != b"hit" or reader.frames:
        raise Outcome("wrong", "selector ignored")


@case("accepted ERROR")
def long_selector():
    """a flat 4 KiB selector (1+1+...) is refused or evaluated"""
    selects("long", "x='a' AND 0<" + "+".join("1" * 2000), "b", "a")


@case("accepted")
def like_wildcards():
    """LIKE with 30 wildcards against a near miss; last, as it can leave a thread spinning"""
    selects("like", "x LIKE '" + "%a" * 30 + "%b'", "a" * 200, "a" * 30 + "b")
