"""Three members on one machine. tests/torture has the partitions."""

import shutil
from pathlib import Path

import pytest

from tests.support.calls import Api
from tests.support.members import PATIENCE, SECRET, Members
from tests.support.observe import probe, refusal, send_until_receipted
from tests.support.servers import eventually
from tests.support.talk import EACH, numbers
from tests.support.wire import texts

pytestmark = pytest.mark.slow


@pytest.fixture
def members(tmp_path):
    with Members(tmp_path / "members") as members:
        yield members


def contents(rig, node, queue):
    send_until_receipted(rig, node, queue, "end", {"dedupe-id": "end"})
    return texts(rig.subscriber(node, queue).until("end"))


def test_a_single_broker_becomes_a_member_and_its_data_outlives_its_disk(rig, members):
    first = members.names[2]
    single = rig.broker(data_dir=members.data_of(first), fsync="no")
    rig.connect(single).send_all("/queue/a", numbers(100))
    single.terminate()
    assert members.start().settle() == first
    for node in members.running:
        commands = "".join(Path(f"/proc/{pid}/cmdline").read_text() for pid in node.children())
        assert (SECRET in node.log + commands, "paging is off" in node.log) == (False, True)

    members.nodes[first].kill()
    members.wipe(first)
    members.start(first)

    eventually(lambda: probe(members.nodes[first], "/readyz") == 200, PATIENCE)
    assert {each["name"]: each["role"] for each in members.standing()["items"]}[first] != "joining"
    assert members.settle() != first
    assert contents(rig, members.nodes[first], "/queue/a") == numbers(100)
    members.nodes[first].kill()
    assert "belongs to a member" in refusal(
        members.data_of(first).parent / "alone", data_dir=members.data_of(first)
    )


def test_a_switchover_and_a_stop_of_the_primary_disturb_no_client(rig, members):
    old = members.start().settle()
    node = members.nodes[members.others(old)[0]]
    producer, worker = rig.connect(node), rig.subscriber(node, "/queue/a", EACH)
    producer.send("/queue/a", "held")
    held = worker.message()

    for count, move in enumerate(["switchover", "stop"]):
        for number in range(2000):
            producer.post("SEND", {"destination": "/queue/b"}, str(2000 * count + number))
        if move == "switchover":
            to = members.others(old)[1]
            assert f"to {to}:" in Api(node).output("switchover", "--to", to)
            assert members.settle() == to
        else:
            assert members.nodes[to].terminate() == 0
            assert members.nodes[to].events("the primary was moved")

    worker.ack(held)
    worker.disconnect()
    producer.send("/queue/b", "end")
    assert texts(rig.subscriber(node, "/queue/b").until("end")) == numbers(4000)
    assert (contents(rig, node, "/queue/a"), node.events("lost Redis")) == ([], [])


def test_a_minority_gives_no_receipt_and_old_data_does_not_win_after_a_power_cut(rig, members, tmp_path):
    primary = members.start().settle()
    stale, witness = members.others(primary)
    node = members.nodes[primary]
    shutil.copytree(members.data_of(primary), tmp_path / "old", ignore=shutil.ignore_patterns("*.sock"))
    members.nodes[stale].kill()
    send_until_receipted(rig, node, "/queue/a", "on two members", {"dedupe-id": "1"})
    assert members.settle(can_survive=0) == primary

    members.nodes[witness].kill()
    (client := rig.connect(node)).timeout = PATIENCE
    assert client.request("SEND", {"destination": "/queue/b"})["code"] == "unavailable"
    assert probe(node, "/readyz") == 503

    node.kill()
    members.wipe(primary)
    shutil.copytree(tmp_path / "old", members.data_of(primary))
    assert members.start().settle() == witness
    assert contents(rig, node, "/queue/a") == ["on two members"]


def test_a_member_with_other_data_is_refused_and_the_group_can_grow(rig, members):
    stranger = "127.0.0.4"
    single = rig.broker(data_dir=members.data_of(stranger), fsync="no")
    rig.connect(single).send("/queue/a", "its own")
    single.terminate()
    members.start().settle()
    rig.connect(members.running[0]).send("/queue/a", "the group's")
    three, members.names = members.names, [*members.names, stranger, "127.0.0.5"]

    with pytest.raises(AssertionError, match="another broker's"):
        members.start(stranger)
    assert contents(rig, rig.broker(data_dir=members.data_of(stranger)), "/queue/a") == ["its own"]

    members.nodes[stranger].settings["data_dir"] = members.data_of("new")
    members.start(stranger, "127.0.0.5")
    for name in three:
        members.nodes[name].terminate()
        members.nodes[name].settings["peers"] = ",".join(members.names)
        members.start(name)
        eventually(
            lambda name=name: Api(members.nodes[name]).do("GET", "members")["can_survive"] == 2, PATIENCE
        )
    for name in three[:2]:
        members.nodes[name].kill()
    members.settle(can_survive=0)
    assert contents(rig, members.nodes[stranger], "/queue/a") == ["the group's"]
