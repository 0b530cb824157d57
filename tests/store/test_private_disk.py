"""The disk watch over a real Redis, with a made-up disk size. test_full_disk.py has a real small disk."""

import os
import shutil
from types import SimpleNamespace

import pytest

from broker.config import Settings
from broker.store.health import Health
from broker.store.private.disk import DiskWatch
from tests.store.test_private_redis import private  # noqa: F401

# ruff: noqa: F811

MIB = 2**20


class Disk:
    """It holds Redis's files, and `others` bytes of other programs' files."""

    def __init__(self, private):
        self.total, self.others = 32 * MIB, 0
        self.client, self.health = private.start(), Health()
        self._private = private
        url = f"unix://{private.folder}/redis.sock"
        self._watch = DiskWatch(url, Settings(data_dir=private.folder), self.health)

    def usage(self, _folder):
        used = self.others + self.client.info("persistence")["aof_current_size"]
        return SimpleNamespace(total=self.total, free=self.total - used)

    def store(self, mebibytes):
        for _ in range(mebibytes):
            self.client.rpush("hay", os.urandom(MIB))

    def look(self):
        """Returns the pause until the next look, once any rewrite is over."""
        pause = self._private.run(self._watch.look())
        self._private.until(lambda: not self.client.info("persistence")["aof_rewrite_in_progress"])
        return pause

    @property
    def rewrites(self):
        return self.client.info("persistence")["aof_rewrites"]


@pytest.fixture
def disk(private, monkeypatch):
    disk = Disk(private)
    monkeypatch.setattr(shutil, "disk_usage", disk.usage)
    return disk


def test_a_backlog_leaves_room_for_its_copy_and_a_drain_gives_the_room_back(disk):
    disk.store(8)
    disk.look()
    assert (disk.health.no_room, disk.health.warnings) == ("", {})

    disk.store(4)
    disk.look()
    assert "disk" in disk.health.no_room
    assert "disk" in disk.health.warnings["disk"]

    disk.client.delete("hay")
    disk.look()
    disk.look()
    assert (disk.health.no_room, disk.health.warnings) == ("", {})
    assert disk.usage(None).free > 31 * MIB


def test_a_rewrite_that_won_nothing_is_not_repeated(disk):
    disk.store(12)
    for _ in range(3):
        disk.look()
    assert disk.rewrites == 1


def test_a_rewrite_that_would_not_fit_is_not_begun(disk):
    disk.store(8)
    disk.others = 20 * MIB
    disk.look()
    assert disk.health.no_room
    assert disk.rewrites == 0


def test_a_large_disk_is_used_nearly_to_its_end_and_watched_more_closely_there(disk):
    disk.total = 2**40
    assert disk.look() == 1
    disk.others = disk.total - 200 * MIB
    assert disk.look() < 0.1
    assert not disk.health.no_room
    disk.others = disk.total - 100 * MIB
    disk.look()
    assert disk.health.no_room
