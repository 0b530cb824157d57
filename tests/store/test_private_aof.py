"""The private Redis's append-only file, as a power cut or a slip of the hand leaves it."""

import os
import shutil
import signal

import pytest

from tests.store.test_private_redis import logs, pid_of, private  # noqa: F401

# ruff: noqa: F811

ZEROS = bytes(4096)
MULTI, EXEC = b"*1\r\n$5\r\nMULTI\r\n", b"*1\r\n$4\r\nEXEC\r\n"


def push(item):
    return b"*3\r\n$5\r\nRPUSH\r\n$3\r\nhay\r\n$%d\r\n%b\r\n" % (len(item), item)


PUSH = push(b"never receipted")


@pytest.fixture
def stopped(private):
    """Its base file has one item, and its incremental file two more."""
    client = private.start()
    client.rpush("hay", "a")
    client.set("straw", os.urandom(200))
    client.bgrewriteaof()
    private.until(lambda: not list(private.folder.glob("appendonlydir/*.1.*")))
    client.pipeline().rpush("hay", "b").rpush("hay", "c").execute()
    private.stop()
    return private


def manifest(private):
    return private.folder / "appendonlydir/appendonly.aof.manifest"


def contents(private):
    return {file.name: file.read_bytes() for file in private.folder.glob("appendonlydir/*")}


TAILS = {
    "one zero": b"\0",
    "zeros": ZEROS,
    "megabytes of zeros": ZEROS * 1000,
    "torn count": PUSH[:2] + ZEROS,
    "torn length": PUSH[:5] + ZEROS,
    "torn body": PUSH[:-8] + ZEROS,
    "zeros that complete a body": PUSH[:-8] + bytes(8),
    "torn line end": PUSH[:-1] + ZEROS,
    "torn body that quotes commands": push(PUSH * 3)[:-8] + ZEROS,
    "open block": MULTI + PUSH + PUSH + ZEROS,
    "torn block": MULTI + PUSH + PUSH[:-8] + ZEROS,
    "torn EXEC": MULTI + PUSH + EXEC[:-3] + ZEROS,
    "zeros and the end of a command": ZEROS + PUSH[-8:],
    "command cut short": PUSH[:-8],
    "block cut between commands": MULTI + PUSH,
    # Redis itself would keep this block's start, and run it with the next block when it next starts.
    **{f"block cut {count} bytes short": (MULTI + PUSH + PUSH + EXEC)[:-count] for count in range(1, 62, 3)},
    "stale blocks": b"chaff\r\n" * 100,
}


@pytest.mark.parametrize("tail", TAILS.values(), ids=TAILS)
def test_a_tail_with_no_whole_command_is_cut_kept_and_logged(stopped, logs, tail):
    intact = stopped.aof.read_bytes()
    stopped.aof.write_bytes(intact + tail)

    client = stopped.start()

    assert client.lrange("hay", 0, -1) == ["a", "b", "c"]
    assert stopped.aof.read_bytes() == intact
    (copy,) = stopped.folder.glob("*.cut-*")
    assert copy.read_bytes() == tail
    assert [(record["bytes"], record["copy"]) for record in logs] == [(len(tail), str(copy))]
    client.rpush("hay", "d")
    stopped.stop()
    assert stopped.start().llen("hay") == 4


def test_a_tail_is_cut_when_redis_restarts_too(private):
    client = private.start()
    client.rpush("hay", "a")
    with private.aof.open("ab") as aof:
        aof.write(ZEROS)
    os.kill(first := pid_of(client), signal.SIGKILL)
    private.until(lambda: pid_of(client) not in (None, first))
    assert client.llen("hay") == 1


def test_a_tail_is_cut_though_a_rewrite_had_just_begun_another_file(stopped):
    older = stopped.aof
    older.write_bytes(older.read_bytes() + ZEROS)
    older.with_name("appendonly.aof.3.incr.aof").write_bytes(ZEROS)
    with manifest(stopped).open("a") as lines:
        lines.write("file appendonly.aof.3.incr.aof seq 3 type i\n")
    assert stopped.start().llen("hay") == 3


@pytest.mark.parametrize("end", [b"", ZEROS], ids=["whole", "zeros"])
@pytest.mark.parametrize(
    "damage", [ZEROS, PUSH[:-8] + ZEROS, b"chaff", b"*3\r\n$x"], ids=["zeros", "torn", "text", "length"]
)
def test_damage_with_whole_commands_after_it_is_refused_and_left_alone(stopped, damage, end):
    intact = stopped.aof.read_bytes()
    stopped.aof.write_bytes(intact + damage + PUSH + end)
    before = contents(stopped)

    assert f"{stopped.aof} is damaged at byte {len(intact)}, and has whole commands" in stopped.refusal()
    assert contents(stopped) == before


@pytest.mark.parametrize(
    "spoil",
    [
        lambda file: file.unlink(),
        lambda file: file.write_text(""),
        lambda file: file.write_text("# nothing\n"),
        lambda file: file.write_bytes(ZEROS),
        lambda file: file.write_text(file.read_text().splitlines(keepends=True)[0]),
        lambda file: file.write_text(file.read_text().splitlines(keepends=True)[1]),
    ],
    ids=["missing", "empty", "comment", "zeros", "only the base", "no base"],
)
def test_a_manifest_that_leaves_out_data_is_refused(stopped, spoil):
    intact = manifest(stopped).read_bytes()
    spoil(manifest(stopped))
    before = contents(stopped)

    assert f"{manifest(stopped)} is missing or does not list" in stopped.refusal()

    assert contents(stopped) == before
    manifest(stopped).write_bytes(intact)
    assert stopped.start().llen("hay") == 3


def test_an_emptied_base_file_is_refused(stopped):
    (base,) = stopped.folder.glob("appendonlydir/*.base.rdb")
    base.write_bytes(b"")
    assert f"{base} is empty" in stopped.refusal()


def test_a_first_start_that_died_before_its_manifest_is_no_obstacle(private):
    private.start()
    private.stop()
    manifest(private).unlink()
    assert private.start().ping()


def test_files_that_an_interrupted_rewrite_left_are_no_obstacle(stopped):
    (base,) = stopped.folder.glob("appendonlydir/*.base.rdb")
    shutil.copy(base, base.with_name("appendonly.aof.3.base.rdb"))
    base.with_name("appendonly.aof.1.incr.aof").write_bytes(PUSH)
    base.with_name("appendonly.aof.3.incr.aof").touch()
    assert stopped.start().llen("hay") == 3


def test_a_snapshot_under_a_name_that_redis_would_ignore_is_refused(stopped):
    (base,) = stopped.folder.glob("appendonlydir/*.base.rdb")
    snapshot = base.rename(stopped.folder / "dump.rdb")
    shutil.rmtree(base.parent)

    assert "rename it to appendonly.aof" in stopped.refusal()

    snapshot.rename(stopped.folder / "appendonly.aof")
    assert stopped.start().lrange("hay", 0, -1) == ["a"]
    stopped.stop()
    assert stopped.start().lrange("hay", 0, -1) == ["a"]
