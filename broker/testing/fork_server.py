"""A process that imports the broker once, and forks a new one for each test.

Standard input is a socket. Each request on it brings descriptors: a line to the tests, a file for the log,
and the listening sockets. The child reads its settings from the line and then runs as a worker does: it
reports on the line, and stops when the line closes, however the tests have ended.
"""

import json
import os
import signal
import socket
import sys
import tempfile
import traceback
from typing import Any, NoReturn

import uvloop
from argon2 import PasswordHasher

from broker.config import Settings
from broker.config.loading import validate
from broker.model.errors import StartupError
from broker.net import descriptors
from broker.net.sockets import Sockets
from broker.process import logs
from broker.process.node import Node
from broker.process.workers import Assignment
from broker.stomp.transports import websocket  # noqa: F401 (or each broker would import it afresh)
from broker.store import PrivateRedis
from broker.testing.brokers import PORT_SETTINGS

# A test's password guards nothing, so its hash may be cheap.
_QUICK_HASHER = PasswordHasher(time_cost=1, memory_cost=8, parallelism=1)


def main() -> None:
    """Forks a broker for each request, until standard input closes."""
    descriptors.raise_limit()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the brokers.
    requests = socket.socket(fileno=os.dup(0))
    requests.setblocking(True)
    while received := socket.recv_fds(requests, 1, 2 + len(PORT_SETTINGS))[1]:
        if os.fork() == 0:
            requests.close()
            _become_broker(*received)
        for descriptor in received:
            os.close(descriptor)


def _become_broker(line_descriptor: int, log: int, *listening: int) -> NoReturn:
    """Runs a broker in the forked child, with a temporary data folder, and exits when it has stopped."""
    line = socket.socket(fileno=line_descriptor)
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 2)
        line.setblocking(True)
        with line.makefile("rb") as request, tempfile.TemporaryDirectory(prefix="hoofbeat-") as folder:
            settings = _settings(json.loads(request.readline()), folder)
            logs.configure(settings)
            sockets = {scheme: socket.socket(fileno=each) for scheme, each in zip(PORT_SETTINGS, listening)}
            uvloop.run(_serve(settings, sockets, line))
    except StartupError as error:
        line.sendall(f"{error}\n".encode())
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(0)


def _settings(given: dict[str, Any], folder: str) -> Settings:
    """Turns a test's values into settings. A user there may have a plain `password`, which is hashed."""
    values = {"fsync": "no", "shutdown_grace": 0, **given, "data_dir": folder}
    if isinstance(users := values.get("users"), list):
        for user in users:
            if isinstance(user, dict) and "password" in user:
                user["password_hash"] = _QUICK_HASHER.hash(str(user.pop("password")))
    return validate(values, dict.fromkeys(values, "in the test's settings"))


async def _serve(settings: Settings, sockets: Sockets, line: socket.socket) -> None:
    async with PrivateRedis(settings) as url:
        await Node(settings, lambda: settings, Assignment(url, sockets, line)).serve()


if __name__ == "__main__":
    main()
