"""The ledger's STOMP client."""

import asyncio
import contextlib
import socket
import struct
from time import monotonic as now

BROKEN = (OSError, EOFError, ValueError, asyncio.LimitOverrunError)  # OSError covers TimeoutError


class Link:
    """One STOMP connection. `waiting` maps receipt ids to the messages they vouch for."""

    def __init__(self, node, home=None):
        self.node, self.home, self.opened = node, home, now()
        self.waiting, self.serial, self.held, self.frozen = {}, 0, [], False

    async def open(self, opt):
        self.reader, self.writer = await asyncio.open_connection(
            self.node.host, self.node.port, limit=1 << 20
        )
        self.send(
            "CONNECT",
            {
                "accept-version": opt.stomp,
                "host": opt.vhost,
                "login": opt.login,
                "passcode": opt.passcode,
                "heart-beat": "0,0",
            },
        )
        await asyncio.wait_for(self.read(), 2)

    def send(self, command, headers, body=b"", vouches=None):
        if vouches is not None:
            self.serial += 1
            self.waiting[str(self.serial)] = vouches
            headers = {**headers, "receipt": self.serial}
        if not self.writer.is_closing():  # values are echoed as received, so they need no escaping
            head = "".join(f"{key}:{value}\n" for key, value in headers.items())
            self.writer.write(f"{command}\n{head}\n".encode() + body + b"\0")

    async def read(self):
        command, *lines = (await self.reader.readuntil(b"\n\n")).decode().strip("\r\n").split("\n")
        headers = dict(line.split(":", 1) for line in reversed(lines))
        body = await self.reader.readexactly(int(headers.get("content-length", 0)))
        body += (await self.reader.readuntil(b"\0"))[:-1]
        if command == "ERROR":
            raise ValueError("ERROR " + headers.get("message", "")[:90])
        return command, headers, body

    def reset(self):
        with contextlib.suppress(OSError, AttributeError):
            self.writer.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )
            self.writer.transport.abort()
