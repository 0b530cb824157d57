"""Starts and stops brokers from the process that runs the tests. fork_server.py is the other end."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

HOST = "127.0.0.1"
PORT_SETTINGS = {"stomp": "port", "http": "http_port", "ws": "ws_port"}  # Each scheme has its port's setting.

_PATIENCE = 60  # seconds for a broker to start, or to stop
# With one of these, a broker would not be empty, would not be private, or would need more sockets.
_REFUSED = (
    "host",
    "redis",
    "peers",
    "data_dir",
    "page_store",
    "workers",
    "tls_port",
    "wss_port",
    "https_port",
)

# This runs with no PYTHONPATH, where an application may have modules named as ours or our libraries' are.
# Its arguments are the folder that has our packages, and then PYTHONPATH's folders, which are searched last.
_START_SERVER = """
import runpy, sys
ours, *others = sys.argv[1:]
if ours not in sys.path:
    sys.path.insert(0, ours)
sys.path += others
runpy.run_module("broker.testing.fork_server", run_name="__main__")
"""


class LaunchError(Exception):
    """A broker did not start or did not stop. The text says why."""


@dataclass(frozen=True)
class StompBroker:
    """A running broker."""

    host: str
    port: int
    url: str  # stomp://host:port
    http_url: str  # This serves the console and the HTTP API.
    ws_url: str  # This serves STOMP over WebSocket.
    _log_file: IO[bytes] = field(repr=False)

    @property
    def log(self) -> str:
        """What the broker has logged so far."""
        return _read_log(self._log_file)


class Launcher:
    """Has brokers forked from one process, so that only the first waits for the imports."""

    def __init__(self) -> None:
        self._start_server()

    @contextmanager
    def run(self, settings: Mapping[str, Any]) -> Iterator[StompBroker]:
        """Runs a new broker with a new Redis. Both have gone when the block ends. Raises LaunchError."""
        if refused := [name for name in _REFUSED if name in settings]:
            raise LaunchError(f"{', '.join(refused)} cannot be set for a test's broker")
        line, their_line = socket.socketpair()
        line.settimeout(_PATIENCE)
        with line, their_line, tempfile.TemporaryFile("a+b") as log:
            ports = self._fork(settings, their_line, log)
            their_line.close()
            try:
                _await_start(line, {**settings, **ports}, log)
                stomp, http, ws = (
                    f"{scheme}://{HOST}:{ports[name]}" for scheme, name in PORT_SETTINGS.items()
                )
                yield StompBroker(HOST, ports["port"], stomp, http, ws, log)
            finally:
                self._stop(line)

    def close(self) -> None:
        self._requests.close()
        self._server.terminate()  # Closing is not enough: a child of the tests may hold the socket open.
        self._server.wait()

    def _start_server(self) -> None:
        self._requests, theirs = socket.socketpair()
        environment = dict(os.environ)
        others = [folder for folder in environment.pop("PYTHONPATH", "").split(os.pathsep) if folder]
        with theirs:
            # In a session of its own, the fork server outlives whatever kills the tests, and so can clear up.
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-c", _START_SERVER, _folder_of_our_packages(), *others],
                env=environment,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    def _fork(self, settings: Mapping[str, Any], line: socket.socket, log: IO[bytes]) -> dict[str, int]:
        """Asks the fork server for a broker, and returns its ports by the names of their settings.

        The ports are opened here and handed over, so nobody can take one meanwhile.
        """
        if self._server.poll() is not None:
            self._requests.close()
            self._start_server()
        with ExitStack() as stack:
            listening = {
                name: stack.enter_context(_listen(name, settings)) for name in PORT_SETTINGS.values()
            }
            descriptors = [line.fileno(), log.fileno(), *(each.fileno() for each in listening.values())]
            socket.send_fds(self._requests, [b"."], descriptors)
            return {name: each.getsockname()[1] for name, each in listening.items()}

    def _stop(self, line: socket.socket) -> None:
        """Stops a broker and waits for it. If it takes too long, it is killed along with the fork server.

        The broker stops when it reads the end of the line, and its own end closes when it has exited.
        """
        try:
            line.shutdown(socket.SHUT_WR)
            while line.recv(4096):
                pass
        except TimeoutError:
            os.killpg(self._server.pid, signal.SIGKILL)
            self._server.wait()
            raise LaunchError(f"the broker did not stop within {_PATIENCE} s, and was killed") from None
        except OSError:  # The broker has gone already.
            pass


def _folder_of_our_packages() -> str:
    """Returns the folder that holds `broker` and `frames`.

    This file is in `pytest_hoofbeat` if it came from a wheel, and otherwise in `broker/testing`.
    """
    package = Path(__file__).absolute().parent
    return str(package.parent if package.name == "pytest_hoofbeat" else package.parent.parent)


def _listen(name: str, settings: Mapping[str, Any]) -> socket.socket:
    try:
        return socket.create_server((HOST, int(settings.get(name, 0))))
    except (OSError, OverflowError, TypeError, ValueError) as error:
        raise LaunchError(f"cannot listen on {name} {settings.get(name, 0)!r}: {error}") from None


def _await_start(line: socket.socket, settings: Mapping[str, Any], log: IO[bytes]) -> None:
    """Sends the broker its settings, and waits for its report. Raises LaunchError if it did not start."""
    report = b""
    with suppress(OSError), line.makefile("rb") as reports:
        line.sendall(json.dumps(settings, default=str).encode() + b"\n")
        report = reports.readline()
    if report != b"\n":
        raise LaunchError(report.decode().strip() or f"the broker did not start\n{_read_log(log)}")


def _read_log(log: IO[bytes]) -> str:
    return os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).decode(errors="replace")
