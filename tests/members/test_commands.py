"""The commands beside a group of members. One group serves them all, with a host name and two workers."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.console.gestures import address
from tests.support.calls import Api
from tests.support.members import PATIENCE, SECRET, Members
from tests.support.servers import eventually

pytestmark = pytest.mark.slow

NAMED = "localhost"
WITH_WORKERS = "127.0.0.2"


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    with Members(tmp_path_factory.mktemp("members")) as members:
        members.names[0] = NAMED
        members.make(WITH_WORKERS, workers=2)
        members.make(NAMED)
        yield members


@pytest.fixture
def members(group):
    """The group, with every member running and in step."""
    if stopped := [name for name in group.names if group.nodes.get(name) not in group.running]:
        group.start(*stopped)
    group.settle()
    return group


def as_on(node, *arguments, **changes):
    """Runs a command with the settings of a member. A change to None leaves a setting out."""
    settings = {name: value for name, value in (node.settings | changes).items() if value is not None}
    variables = {f"HOOFBEAT_{name.upper()}": str(value) for name, value in settings.items()}
    result = Api(node).command(*map(str, arguments), **variables)
    return result.returncode, result.stdout.decode() + result.stderr.decode()


def test_check_reviews_a_running_replica(members):
    node = members.nodes[members.others(members.settle())[0]]
    status, said = as_on(node, "check", "--peers", node.settings["peers"], peers=None, peer_tls="false")
    assert status == 0, said
    assert f"ok: this is the member {node.settings['peer_name']}, one of 3" in said
    assert "warning: paging is off" in said
    assert "warning: peer_tls is false" in said


@pytest.mark.parametrize("command", ["check", "backup"])
def test_a_command_that_is_not_told_of_the_peers_says_so(members, tmp_path, command):
    arguments = [tmp_path / "backup"] if command == "backup" else []
    status, said = as_on(members.nodes[NAMED], command, *arguments, peers=None, peer_name=None)
    assert (status, "belongs to a member; give --peers" in said) == (1, True), said


def test_check_fails_where_the_member_could_not_tell_which_it_is(members, tmp_path):
    status, said = as_on(members.nodes[NAMED], "check", host="127.0.0.9", peer_name=None, data_dir=tmp_path)
    assert (status, "several of the peers" in said) == (1, True), said


def test_a_backup_over_tls_says_one_line_and_writes_only_the_backup(members, tmp_path):
    backup, elsewhere = tmp_path / "backup", tmp_path / "elsewhere"
    outcome = as_on(members.nodes[NAMED], "backup", backup, data_dir=elsewhere)
    assert outcome == (0, f"Backed up Redis and 0 pages to {backup}\n")
    assert not elsewhere.exists()


def test_a_backup_with_the_wrong_secret_leaves_the_members_certificate_alone(members, tmp_path):
    certificate = members.data_of(NAMED) / "member" / "tls.pem"
    before = certificate.read_bytes()
    status, _ = as_on(members.nodes[NAMED], "backup", tmp_path / "backup", peer_secret=SECRET.upper())
    after = certificate.read_bytes()
    certificate.write_bytes(before)
    assert (status, after == before) == (1, True)


def test_no_password_shows_in_a_process_list_or_a_log(members):
    saved = (members.data_of(NAMED) / "member" / "sentinel.conf").read_text()
    lines = (line for line in saved.splitlines() if line.startswith(("requirepass", "sentinel auth-pass")))
    secrets = [SECRET, *(line.split()[-1].strip('"') for line in lines)]
    assert len(secrets) == 3
    for node in members.running:
        commands = (Path(f"/proc/{pid}/cmdline").read_text() for pid in {node.process.pid, *node.children()})
        shown = node.log + "".join(commands)
        assert [each for each in secrets if each in shown] == []


def test_a_replica_keeps_no_second_copy_of_what_it_was_first_sent(members):
    eventually(lambda: not any([*members.data_of(name).glob("*.rdb")] for name in members.names))


def test_workers_hand_the_primary_over_once(members):
    node = members.nodes[WITH_WORKERS]
    if members.settle() != WITH_WORKERS:
        Api(node).do("POST", "switchover", {"to": WITH_WORKERS})
        members.settle()
    moves = len(node.events("the primary was moved"))
    assert node.terminate() == 0
    assert len(node.events("the primary was moved")) == moves + 1
    assert (node.events("the primary could not be moved"), "Traceback" in node.log) == ([], False)


def test_nodes_and_the_console_show_the_members_as_they_fail(members, page):
    node, api = members.nodes[NAMED], Api(members.nodes[NAMED])
    if members.settle() != NAMED:
        api.do("POST", "switchover", {"to": NAMED})
        members.settle()

    def roles():
        rows = map(str.split, api.command("nodes").stdout.decode().splitlines())
        return {row[0]: row[1] for row in rows if row and row[0] in members.names}

    def row_of(name):
        return page.get_by_role("row").filter(has=page.get_by_text(name, exact=True))

    page.goto(address(node, "nodes"))
    assert roles() == {NAMED: "primary", "127.0.0.2": "replica", "127.0.0.3": "replica"}
    assert "The broker can survive the loss of 1 more member." in api.output("nodes")
    assert len(json.loads(api.output("nodes", "--json"))) == 4
    expect(page.get_by_text("The broker can survive the loss of 1 more member.")).to_be_visible(
        timeout=20_000
    )
    expect(row_of(NAMED)).to_contain_text("primary")

    members.nodes["127.0.0.3"].kill()
    members.settle(can_survive=0)
    assert "One more failure would stop the broker." in api.output("nodes")

    members.nodes["127.0.0.2"].kill()
    eventually(lambda: members.standing()["can_survive"] < 0, PATIENCE)
    page.reload()
    expect(page.get_by_text("The broker is stopped until most members are back.")).to_be_visible(
        timeout=20_000
    )
    expect(row_of("127.0.0.3")).to_contain_text("unreachable")
    assert roles()["127.0.0.3"] == "unreachable"
