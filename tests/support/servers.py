"""Real redis-server and hoofbeat processes on loopback, for tests to start, signal and stop."""

import contextlib
import fcntl
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import redis

from tests.support.forking import ForkedNode

HOOFBEAT = [sys.executable, "-m", "broker"]
REDIS_SERVER = shutil.which("redis-server") or "valkey-server"
_NOT_INHERITED = ("HOOFBEAT_", "AWS_")

# Below the ephemeral range, so that no outgoing connection takes a port while its server restarts.
# Each of pytest's workers has its own stretch, and each run starts somewhere else in it.
_STRETCH = 5000
_FIRST_PORT = 10_000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw3")[2:]) % 4 * _STRETCH
_ports = itertools.count(os.getpid() * 197, 3)  # RabbitMQ takes the next two as well
# A process locks a byte of this file for each port that it takes, so that another run cannot take the port
# of a server that is down or has yet to start.
_CLAIMS = os.open(Path(tempfile.gettempdir(), f"hoofbeat-ports-{os.getuid()}"), os.O_RDWR | os.O_CREAT, 0o600)


def free_port():
    while True:
        port = _FIRST_PORT + next(_ports) % _STRETCH
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            fcntl.lockf(_CLAIMS, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            return port


def eventually(condition, timeout=10):
    """Poll until `condition()` is true, and return what it gave."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.02)
    return result


def is_listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


def mend_append_only_file(folder):
    """What the manual asks for when a crash has torn Redis's last write."""
    for file in Path(folder).glob("appendonlydir/*.incr.aof"):
        subprocess.run(
            ["redis-check-aof", "--fix", file],
            executable=REDIS_SERVER,
            input=b"y\n",
            capture_output=True,
            check=True,
        )


class Server:
    """A process in a group of its own, with its output in `folder`/log."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.port = self.public_port = free_port()
        self.process = None
        self._log = folder / "log"
        self._groups = []

    def launch(self, command, environment=None):
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._groups.append(self.process.pid)

    def wait_until(self, is_ready):
        eventually(lambda: self.process.poll() is not None or is_ready(), timeout=30)
        assert self.process.poll() is None, self.log
        return self

    @property
    def log(self):
        return self._log.read_text()

    def children(self):
        """The ids of the processes that it has started."""
        found = set()
        for thread in Path(f"/proc/{self.process.pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # The thread has just ended.
                found.update(map(int, (thread / "children").read_text().split()))
        return found

    def kill(self):
        """SIGKILL the process and its children, among them a private Redis, which has a group of its own."""
        os.killpg(self.process.pid, signal.SIGSTOP)
        for child in self.children():
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def terminate(self):
        """SIGTERM the process, and return its exit status."""
        self.process.terminate()
        return self.process.wait(30)

    @contextlib.contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        for group in self._groups:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
        if self.process:
            self.process.wait()


class Redis(Server):
    """A redis-server. `options` are its directives, with `_` for `-`. `client` talks to it."""

    def __init__(self, folder, **options):
        super().__init__(folder)
        self.options = {"save": "", "appendonly": "yes", "appendfsync": "always", **options}
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, password=options.get("requirepass"))

    def start(self):
        command = [REDIS_SERVER, "--bind", "127.0.0.1", "--port", str(self.port)]
        for name, value in self.options.items():
            command += [f"--{name.replace('_', '-')}", str(value)]
        self.launch(command)
        return self.wait_until(self._answers)

    def kill(self):
        super().kill()
        mend_append_only_file(self.folder)

    def _answers(self):
        with contextlib.suppress(redis.RedisError):
            return self.client.ping()
        return False

    def keys(self, pattern="*"):
        return sorted(key.decode() for key in self.client.scan_iter(pattern, count=1000))

    def shared(self, role):
        """The name of a key that concerns the whole broker."""
        return f"hb:{role}"


class Broker(Server):
    """A `hoofbeat serve`. With no `redis` among its `settings`, it runs its private Redis.

    `config` is the text of its config file, and `environment` has more variables for it.
    """

    command = HOOFBEAT
    may_fork = False  # pytest turns this on. Benchmarks and `make torture` run the command as users do.

    def __init__(self, folder, config="", environment=None, **settings):
        super().__init__(folder)
        self.environment = environment or {}
        self.config_file = folder / "hoofbeat.toml"
        self.config_file.write_text(config)
        self.settings = {
            "port": self.port,
            "http_port": 0,
            "log_format": "json",
            "shutdown_grace": 0,
            **settings,
        }

    def start(self):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        inherited |= self.environment
        ours = {f"HOOFBEAT_{name.upper()}": str(value) for name, value in self.settings.items()}
        starts = len(self.events("ready")) if self.process else 0
        arguments, environment = ["serve", "--config", str(self.config_file)], {**inherited, **ours}
        if self.may_fork and not self.environment:  # Some variables count only as a process starts.
            self._log.touch()
            self.process = ForkedNode(arguments, environment, self.folder, self._log)
            self._groups.append(self.process.pid)
        else:
            self.launch([*self.command, *arguments], environment)
        return self.wait_until(lambda: len(self.events("ready")) > starts)

    def events(self, name=None):
        """The log's records, or those with this event name."""
        *lines, _unfinished = self.log.split("\n")
        records = [json.loads(line) for line in lines if line.startswith("{")]
        return [record for record in records if name in (None, record["event"])]

    def __exit__(self, *_):
        super().__exit__()
        assert "Traceback" not in self.log, self.log
