"""Checks that the faults of the members' machines are real, since the ledger would hold if they were not."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.torture.ledger.members import machines

_LISTEN = "import socket, sys; s = socket.create_server(('', 61680)); print(flush=True); sys.stdin.read()"
_CALL = "import socket, sys; socket.create_connection((sys.argv[1], 61680), float(sys.argv[2]))"


def test_partitions_and_full_disks_are_real(tmp_path):
    if reason := machines.obstacle():
        pytest.skip(reason)
    command = [sys.executable, "-m", __name__, str(tmp_path)]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    assert run.returncode == 0, run.stderr
    assert not [*(tmp_path / "disk").iterdir()], "the disk was mounted outside the namespaces"


def _machine(router, folder, number):
    host, namespace = f"10.0.0.{number}", folder / f"network{number}"
    router.attach(f"machine{number}", host, namespace)
    python = ["nsenter", f"--net={namespace}", sys.executable, "-Sc"]
    server = subprocess.Popen([*python, _LISTEN], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    server.stdout.readline()
    return SimpleNamespace(host=host, python=python, server=server)


def _connects(caller, called):
    return subprocess.run([*caller.python, _CALL, called.host, "10"]).returncode == 0


def _hears_nothing(caller, called):
    call = subprocess.run([*caller.python, _CALL, called.host, "0.2"], capture_output=True, text=True)
    return "TimeoutError" in call.stderr


def _check_partitions(folder):
    router = machines.Router()
    one, two, three = (_machine(router, folder, number) for number in (1, 2, 3))
    router.drop([(one, two)])
    assert _hears_nothing(one, two)
    assert _hears_nothing(two, one)
    assert _connects(one, three)
    router.heal()
    assert _connects(one, two)
    router.drop([(one, two)], only_calls=True)
    assert _hears_nothing(one, two)
    assert _connects(two, one)


def _check_full_disk(folder):
    disk = machines.Disk(folder / "disk")
    disk.folder.mkdir()
    disk.shrink()
    disk.fill()
    with pytest.raises(OSError, match="No space left"):
        (disk.folder / "file").write_text("hay")
    disk.make_room()
    (disk.folder / "file").write_text("hay")


if __name__ == "__main__":
    if not machines.is_enclosed():
        sys.exit(machines.run_enclosed())
    _check_partitions(Path(sys.argv[1]))
    _check_full_disk(Path(sys.argv[1]))
