"""The steps in docs/deploying.rst."""

import shutil
import subprocess

from tests.support.wire import texts

REDIS_CLI = shutil.which("redis-cli") or "valkey-cli"


def test_a_snapshot_of_a_running_broker_restores_ready_and_held_messages(rig, tmp_path):
    broker = rig.broker()
    rig.holder(broker, "/queue/held", ["a", "b"])
    rig.connect(broker).send("/queue/ready", "c")

    command = [REDIS_CLI, "-s", "hoofbeat-data/redis.sock", "--rdb", "backup.rdb"]
    subprocess.run(command, cwd=broker.folder, check=True, capture_output=True, timeout=60)
    broker.kill()
    (folder := tmp_path / "restored").mkdir(0o700)
    shutil.copy(broker.folder / "backup.rdb", folder / "appendonly.aof")

    restored = rig.broker(data_dir=folder)
    assert texts(rig.subscriber(restored, "/queue/held").messages(2)) == ["a", "b"]
    assert rig.subscriber(restored, "/queue/ready").message().text == "c"
