"""The private Redis, with a real redis-server."""

import asyncio
import contextlib
import os
import signal
import stat
import sys
from pathlib import Path

import pytest
import redis
import uvloop
from structlog.testing import capture_logs

from broker.config import Settings
from broker.model.errors import StartupError
from broker.store.private import process as private_process
from broker.store.private.server import PrivateRedis, usable_memory
from tests.support.servers import REDIS_SERVER, Server, eventually, free_port, is_listening

# A process that owns a private Redis as a node does, for the tests that signal or kill the owner.
OWNER = """
import asyncio, signal, uvloop
from broker.config import Settings
from broker.store.private.server import PrivateRedis

async def main():
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, lambda: print("signalled", flush=True))
    print("url", await PrivateRedis(Settings(data_dir="data")).start(), flush=True)
    await asyncio.Event().wait()

uvloop.run(main())
"""


class Owner(Server):
    def __init__(self, folder):
        super().__init__(folder)
        self._pipes = []

    def start(self):
        self.launch([sys.executable, "-c", OWNER])
        self.wait_until(lambda: "url " in self.log)
        self.client = redis.Redis.from_url(self.log.split("url ")[1].split()[0], protocol=2)
        return self

    def kill(self):
        """Die alone, since what becomes of Redis then is what the tests ask."""
        self.process.kill()
        self.process.wait()

    def leave_an_orphan(self):
        """Die, while the lifeline stays open as it would in a worker that hangs."""
        for descriptor in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(descriptor).startswith("pipe:"):
                    self._pipes.append(os.open(descriptor, os.O_WRONLY | os.O_NONBLOCK))
        self.kill()

    def __exit__(self, *_):
        super().__exit__()
        for pipe in self._pipes:
            os.close(pipe)


class Harness:
    """Runs PrivateRedis objects on a loop that turns only while a test waits."""

    def __init__(self, runner, folder):
        self.run = runner.run
        self.folder = folder
        self.servers = []

    def create(self, **settings):
        self.servers.append(PrivateRedis(Settings(**{"data_dir": self.folder, **settings})))
        return self.servers[-1]

    def start(self, **settings):
        return redis.Redis.from_url(
            self.run(self.create(**settings).start()), decode_responses=True, protocol=2
        )

    def stop(self):
        while self.servers:
            self.run(self.servers.pop().stop())

    def until(self, condition):
        return self.run(asyncio.to_thread(eventually, condition))

    def refusal(self, **settings):
        with pytest.raises(StartupError) as refused:
            self.start(**settings)
        assert "\n" not in str(refused.value)
        return str(refused.value)

    @property
    def aof(self):
        return next(self.folder.glob("appendonlydir/*.incr.aof"))


@pytest.fixture
def private(tmp_path):
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        harness = Harness(runner, tmp_path / "data")
        yield harness
        harness.stop()


@pytest.fixture
def logs():
    with capture_logs() as records:
        yield records


def pid_of(client):
    """None until it serves. A Redis that is loading answers INFO, but not PING."""
    with contextlib.suppress(redis.ConnectionError):
        client.ping()
        return client.info("server")["process_id"]


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    return False


def install(folder, name, script):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    return str(folder)


def slow_loading_redis(folder):
    """A folder for PATH whose redis-server takes 0.1 s over each command in its AOF."""
    return install(folder, "redis-server", f'exec {REDIS_SERVER} "$@" --key-load-delay 100000')


def test_it_is_durable_private_and_never_evicts(private):
    client = private.start()
    expected = {
        "port": "0",
        "save": "",
        "appendonly": "yes",
        "appendfsync": "always",
        "maxmemory-policy": "noeviction",
        "maxmemory": str(usable_memory() // 2),
        "proto-max-bulk-len": str(2**30),
        "client-query-buffer-limit": str(2**31),
    }
    assert client.config_get(*expected) == expected
    assert f"pubsub {2**30} 0 0" in client.config_get("client-output-*")["client-output-buffer-limit"]
    assert stat.S_IMODE(private.folder.stat().st_mode) == 0o700
    assert stat.S_IMODE((private.folder / "redis.sock").stat().st_mode) == 0o600


def test_fsync_and_memory_follow_the_settings(private):
    client = private.start(fsync="everysec", max_memory="64MiB")
    assert client.config_get("appendfsync", "maxmemory") == {
        "appendfsync": "everysec",
        "maxmemory": "67108864",
    }


def test_stop_keeps_the_data_and_releases_the_folder(private, logs):
    client = private.start(fsync="no")
    client.lpush("hay", "bale")
    pid = pid_of(client)
    private.stop()
    assert not is_running(pid)
    assert private.start().lrange("hay", 0, -1) == ["bale"]
    assert logs == []


@pytest.mark.parametrize("name", ["a b 'c' \"d\" %41 ?e=f #g é", "long/" * 40, "--port", "latin\udce9"])
def test_any_relative_folder_name_works(private, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    client = private.start(data_dir=Path(name))
    monkeypatch.chdir("/")
    assert client.ping()
    assert (tmp_path / name / "redis.sock").is_socket()


def test_a_folder_in_use_is_refused_and_its_redis_left_alone(private):
    client = private.start()
    pid = pid_of(client)
    assert "another broker is using" in private.refusal()
    assert pid_of(client) == pid


def test_a_file_is_refused_as_the_folder(private):
    private.folder.touch()
    assert "not a folder" in private.refusal()


def test_a_missing_program_comes_with_how_to_install_it(private, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "apt install redis-server" in private.refusal()


def test_valkey_serves_as_well(private, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", install(tmp_path / "bin", "valkey-server", f'exec {REDIS_SERVER} "$@"'))
    assert private.start().ping()


def test_an_old_version_is_named(private, tmp_path, monkeypatch):
    script = '[ "$1" = --version ] && echo "Redis server v=6.0.16 sha=00000000:0"'
    monkeypatch.setenv("PATH", install(tmp_path / "bin", "redis-server", script))
    assert "is version 6.0.16; install Redis 7.0 or later" in private.refusal()


def test_a_corrupt_aof_is_refused_in_the_words_of_redis(private):
    private.start().lpush("hay", "bale")
    private.stop()
    intact = private.aof.read_bytes()
    private.aof.write_bytes(b"chaff\r\n" + intact)
    assert f"did not start in {private.folder}: Bad file format" in private.refusal()
    private.aof.write_bytes(intact)
    assert private.start().llen("hay") == 1


def test_a_killed_redis_comes_back_with_its_data(private, logs):
    client = private.start()
    for count in range(1, 4):
        assert client.lpush("hay", "bale") == count
        os.kill(pid_of(client), signal.SIGKILL)
        private.until(lambda count=count: len(logs) == 2 * count)
    assert client.llen("hay") == 3
    assert logs[0]["reason"] == "killed by signal 9"
    assert logs[1]["event"] == "private Redis restarted"


def test_restarts_back_off_until_the_trouble_is_mended(private, logs):
    def delays():
        return [record["retry_in"] for record in logs if "retry_in" in record]

    client = private.start()
    client.lpush("hay", "bale")
    intact = private.aof.read_bytes()
    private.aof.write_bytes(b"chaff\r\n" + intact)
    os.kill(pid_of(client), signal.SIGKILL)
    private.until(lambda: len(delays()) >= 3)
    assert delays()[:3] == [0.05, 0.1, 0.2]
    private.aof.write_bytes(intact)
    private.until(lambda: pid_of(client))
    assert client.llen("hay") == 1


def test_an_abandoned_rewrite_is_removed(private):
    private.folder.mkdir()
    leftover = private.folder / "temp-rewriteaof-bg-123.aof"
    leftover.touch()
    private.start()
    assert not leftover.exists()


def test_stop_kills_a_redis_that_will_not_exit(private, monkeypatch, logs):
    monkeypatch.setattr(private_process, "STOP_TIMEOUT", 0.3)
    client = private.start()
    pid = pid_of(client)
    # Redis refuses to exit while it writes its first AOF.
    client.set("hay", "bale")
    client.config_set("appendonly", "no", "rdb-key-save-delay", 2_000_000)
    client.config_set("appendonly", "yes")
    private.stop()
    assert not is_running(pid)
    assert "did not stop in time" in str(logs)


def test_a_cancelled_start_leaves_nothing_running(private, tmp_path, monkeypatch):
    private.start().lpush("hay", "bale")
    private.stop()
    with monkeypatch.context() as patch:
        patch.setenv("PATH", slow_loading_redis(tmp_path / "bin"))
        with pytest.raises(TimeoutError):
            private.run(asyncio.wait_for(private.create().start(), 0.05))
    with capture_logs() as logs:
        assert private.start().llen("hay") == 1
    assert logs == []


@pytest.mark.parametrize("state", ["serving", "stopped"])
def test_an_orphan_is_replaced(private, tmp_path, state):
    with Owner(tmp_path) as owner:
        owner.client.lpush("hay", "bale")
        orphan = pid_of(owner.client)
        owner.leave_an_orphan()
        if state == "stopped":
            os.kill(orphan, signal.SIGSTOP)
        assert is_running(orphan)
        assert private.start().lrange("hay", 0, -1) == ["bale"]
        assert not is_running(orphan)


def test_an_orphan_that_is_still_loading_is_replaced(private, tmp_path, logs):
    client = private.start()
    for _ in range(10):
        client.lpush("hay", "bale")
    private.stop()
    environment = {**os.environ, "PATH": slow_loading_redis(tmp_path / "bin")}
    with contextlib.ExitStack() as cleanup:
        cleanup.push(owner := Owner(tmp_path))
        owner.launch([sys.executable, "-c", OWNER], environment)
        owner.wait_until((private.folder / "redis.sock").exists)
        owner.leave_an_orphan()
        assert private.start().llen("hay") == 10
        assert not is_running(logs[0]["pid"])


def test_a_redis_that_is_still_loading_ends_with_its_owner(private, tmp_path):
    client = private.start()
    for _ in range(10):
        client.lpush("hay", "bale")
    private.stop()
    with contextlib.ExitStack() as cleanup:
        cleanup.push(owner := Owner(tmp_path))
        owner.launch(
            [sys.executable, "-c", OWNER], {**os.environ, "PATH": slow_loading_redis(tmp_path / "bin")}
        )
        owner.wait_until((private.folder / "redis.sock").exists)
        (pid,) = owner.children()
        owner.kill()
        eventually(lambda: not is_running(pid))
    assert private.start().llen("hay") == 10


def test_a_restarted_redis_ends_with_its_owner(tmp_path):
    with Owner(tmp_path) as owner:
        os.kill(first := pid_of(owner.client), signal.SIGKILL)
        eventually(lambda: pid_of(owner.client) not in (None, first))
        second = pid_of(owner.client)
        owner.kill()
        eventually(lambda: not is_running(second))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_does_not_reach_redis(tmp_path, number):
    with Owner(tmp_path) as owner:
        pid = pid_of(owner.client)
        os.killpg(owner.process.pid, number)
        eventually(lambda: "signalled" in owner.log)
        owner.client.blpop("nothing", 0.3)  # Redis acts on a signal at its next tick
        assert pid_of(owner.client) == pid


def test_redis_comes_back_after_it_is_shut_down(tmp_path):
    with Owner(tmp_path) as owner:
        owner.client.lpush("hay", "bale")
        first = pid_of(owner.client)
        owner.client.shutdown()
        eventually(lambda: pid_of(owner.client) not in (None, first))
        assert owner.client.llen("hay") == 1


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "4096", "memory.max": "8192"}),
        ("0::/", {"memory.max": "4096\n"}),
        ("5:cpu:/\n4:memory:/docker/abc\n0::/", {"memory/memory.limit_in_bytes": "4096"}),
    ],
)
def test_the_tightest_control_group_limits_memory(tmp_path, membership, files):
    assert usable_memory(tmp_path) > 2**20
    for name, text in {"../../../proc/self/cgroup": membership, **files}.items():
        file = (tmp_path / "sys/fs/cgroup" / name).resolve()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    assert usable_memory(tmp_path) == 4096


def test_the_example_redis_conf_starts_a_server(tmp_path):
    example = Path(__file__).parents[2] / "conf/redis.conf"
    port = free_port()
    with contextlib.ExitStack() as cleanup:
        cleanup.push(server := Server(tmp_path))
        server.launch([REDIS_SERVER, example, "--port", str(port)])
        server.wait_until(lambda: is_listening(port))
        assert redis.Redis("127.0.0.1", port).config_get("appendfsync") == {"appendfsync": "always"}
