"""Frames, and a connection to the broker under test."""

import argparse
import contextlib
import itertools
import os
import select
import socket
import struct
from time import monotonic as now

KIB, MIB, RUN = 1 << 10, 1 << 20, os.urandom(4).hex()
WIRES = []  # those that the running case has opened
opt = argparse.Namespace()  # the command line, once it is parsed


class Outcome(Exception):
    """Ends a case: Outcome(kind, detail)."""


def frame(command, headers=(), body=b""):
    head = "".join(f"{key}:{value}\n" for key, value in dict(headers).items())
    return f"{command}\n{head}\n".encode() + body + b"\0"


def queue(name):
    return f"/queue/rough.{RUN}.{name}"


def topic(name):
    return f"/topic/rough.{RUN}.{name}"


def send(destination, body=b"x", **headers):
    return frame("SEND", {"destination": destination, "content-length": len(body), **headers}, body)


def subscribe(destination, id=0, **headers):
    return frame("SUBSCRIBE", {"id": id, "destination": destination, **headers})


def hello(beat="0,0"):
    return frame(
        "CONNECT",
        {
            "accept-version": "1.2",
            "host": opt.vhost,
            "login": opt.login,
            "passcode": opt.passcode,
            "heart-beat": beat,
        },
    )


def repeat(chunk, mib):
    return itertools.repeat(chunk, mib * MIB // len(chunk))


class Wire:
    """A connection whose every wait is bounded. An ERROR, a close or a timeout raises Outcome."""

    def __init__(self, connect=True, owner=WIRES):
        try:
            self.sock = socket.create_connection((opt.host, opt.port), 5)
        except OSError as error:
            raise Outcome("down", str(error)) from None
        owner.append(self)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock.setblocking(False)
        self.buffer, self.frames, self.sent, self.error = bytearray(), [], 0, None
        if connect:
            self.push([hello()]).expect("CONNECTED", 5)

    def ready(self, events, seconds):
        poll = select.poll()
        poll.register(self.sock, events)
        return sum(event for _, event in poll.poll(max(0, seconds) * 1000))

    def receive(self):
        try:
            data = self.sock.recv(MIB)
        except ConnectionError:
            data = b""
        if not data:
            raise Outcome(
                "closed" if self.error is None else "ERROR" if self.error else "bad-ERROR", self.error or ""
            )
        self.buffer += data
        while (split := self.buffer.find(b"\n\n")) >= 0:
            command, *lines = self.buffer[:split].decode(errors="replace").lstrip("\r\n").split("\n")
            headers = dict(line.partition(":")[::2] for line in reversed(lines))
            length = headers.get("content-length", "")
            end = self.buffer.find(b"\0", split + 2 + (int(length) if command and length.isdecimal() else 0))
            if command and end < 0:
                break
            if command == "ERROR":
                self.error = self.error or headers.get("message", "")
            elif command:
                self.frames.append((command, bytes(self.buffer[split + 2 : end])))
            del self.buffer[: end + 1 if command else split + 2]

    def close_after_error(self):
        end = now() + 2
        while self.error is not None:
            if now() > end or not self.ready(select.POLLIN, end - now()):
                raise Outcome("bad-ERROR", "left open: " + self.error)
            self.receive()

    def push(self, chunks, seconds=8, read=True):
        end = now() + seconds
        for view in map(memoryview, chunks):
            while view:
                events = self.ready(select.POLLOUT | (select.POLLIN if read else 0), 2)
                if not events or now() > end:
                    raise Outcome("hung" if events else "throttled", f"after {self.sent / MIB:.0f} MiB")
                if events & ~select.POLLOUT:
                    self.receive()
                    self.close_after_error()
                with contextlib.suppress(BlockingIOError, ConnectionError):
                    count = self.sock.send(view)
                    view, self.sent = view[count:], self.sent + count
        return self

    def expect(self, command, seconds=2, count=1):
        """Wait for `count` such frames and return the last body. expect(None) waits for the close."""
        end = now() + seconds
        while len(found := [f for f in self.frames if f[0] == command]) < count:
            if now() > end or not self.ready(select.POLLIN, end - now()):
                raise Outcome(
                    "hung", f"no {command or 'close'} in {seconds:.0f} s, {self.sent / MIB:.0f} MiB sent"
                )
            self.receive()
            self.close_after_error()
        self.frames = [f for f in self.frames if f[0] != command]
        return found[-1][1]

    def ask(self, chunks, seconds=2):
        self.push(chunks).expect("RECEIPT", seconds)
        return self

    def sync(self, chunks, seconds=8):
        """Write, then wait for proof that the broker got to the end."""
        return self.ask(itertools.chain(chunks, [send(topic("void"), receipt="end")]), seconds)

    def reset(self):
        with contextlib.suppress(OSError):
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.sock.close()
