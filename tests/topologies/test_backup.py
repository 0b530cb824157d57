"""The steps in docs/deploying.rst."""

import shutil
import subprocess

from tests.support.wire import texts

REDIS_CLI = shutil.which("redis-cli") or "valkey-cli"


def redis_cli(broker, *arguments):
    command = [REDIS_CLI, "-s", "hoofbeat-data/redis.sock", *arguments]
    subprocess.run(command, cwd=broker.folder, check=True, capture_output=True, timeout=60)


def test_a_snapshot_of_a_running_broker_restores_ready_and_held_messages(rig, tmp_path):
    broker = rig.broker()
    rig.holder(broker, "/queue/held", ["a", "b"])
    rig.connect(broker).send("/queue/ready", "c")

    redis_cli(broker, "CONFIG", "SET", "repl-diskless-sync-delay", "0")  # only to save five seconds
    redis_cli(broker, "--rdb", "backup.rdb")
    broker.kill()
    (folder := tmp_path / "restored").mkdir(0o700)
    shutil.copy(broker.folder / "backup.rdb", folder / "appendonly.aof")

    restored = rig.broker(data_dir=folder)
    assert texts(rig.subscriber(restored, "/queue/held").messages(2)) == ["a", "b"]
    assert rig.subscriber(restored, "/queue/ready").message().text == "c"
