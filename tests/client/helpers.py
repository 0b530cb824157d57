"""Workers on threads and in processes, and a scripted broker, for the client's tests."""

import contextlib
import socket
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue

from hoofbeat import Worker
from tests.support.servers import eventually

PATIENCE = 30
ROOT = Path(__file__).parents[2]


def hosts_of(*servers):
    return [f"127.0.0.1:{server.port}" for server in servers]


def in_background(work, *arguments, **keywords):
    """Returns the Future of a call on a thread that cannot keep pytest from exiting."""
    future = Future()

    def run():
        try:
            future.set_result(work(*arguments, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@contextlib.contextmanager
def working(*arguments, **options):
    """Runs a Worker, and drains it at the end. Its `ended` is the Future of `run`."""
    worker = Worker(*arguments, **options)
    worker.ended = in_background(worker.run)
    try:
        yield worker
    finally:
        worker.stop()
        worker.ended.result(PATIENCE)


class Inbox(SimpleQueue):
    """A handler that keeps its messages for the test."""

    def __call__(self, message):
        self.put(message)

    def take(self, count):
        return [self.get(timeout=PATIENCE) for _ in range(count)]

    def texts(self, count):
        return [message.text for message in self.take(count)]


class Gate(Inbox):
    """A handler that does not return until `opened` is set."""

    def __init__(self):
        self.opened = threading.Event()

    def __call__(self, message):
        self.put(message)
        assert self.opened.wait(PATIENCE)


@contextlib.contextmanager
def program(folder, code, *arguments):
    """Runs Python code. The process has `said(line)`, which waits for a line of output, and `lines()`."""
    output = folder / f"output-{len(list(folder.glob('output-*')))}"
    command = [sys.executable, "-u", "-c", textwrap.dedent(code), *arguments]
    with (
        output.open("w") as file,
        subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=file) as process,
    ):
        process.lines = lambda: output.read_text().splitlines()
        process.said = lambda line: eventually(lambda: line in process.lines(), PATIENCE)
        try:
            yield process
        finally:
            process.kill()


class Script(contextlib.ExitStack):
    """A broker that the test plays by hand, for what Hoofbeat cannot be made to do at will."""

    def __init__(self):
        super().__init__()
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._listener.settimeout(PATIENCE)
        self.port = self._listener.getsockname()[1]

    def accept(self, greeting=""):
        self.link = self.enter_context(self._listener.accept()[0])
        self.link.settimeout(PATIENCE)
        self.read()
        self.write(f"CONNECTED\nversion:1.2\n{greeting}\n\0")

    def read(self):
        frame = b""
        while (byte := self.link.recv(1)) not in b"\0":
            frame += byte
        return frame.decode().lstrip("\n")

    def write(self, text):
        self.link.sendall(text.encode())
