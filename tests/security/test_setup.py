"""`hoofbeat passwd`, the users in a config file, and the refusal to be open to all by accident."""

import subprocess

import pytest
from click.testing import CliRunner

from broker.cli import main
from broker.config import load_settings
from broker.model.errors import StartupError
from tests.support.servers import HOOFBEAT
from tests.support.users import user_table


@pytest.fixture
def load(tmp_path):
    def load(config="", **flags):
        (file := tmp_path / "hoofbeat.toml").write_text(config)
        return load_settings(file, {}, flags)

    return load


def test_hash_from_passwd_lets_its_user_in(start, rig):
    password = "oats: \N{HORSE}"
    printed = subprocess.check_output([*HOOFBEAT, "passwd"], input=f"{password}\r\nmore\n".encode()).decode()
    assert printed.startswith("$argon2id$")
    broker = start(f'[[users]]\nname = "worker"\npassword_hash = "{printed.strip()}"')
    rig.connect(broker, headers={"login": "worker", "passcode": password})


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [(b"", "empty"), (b"\n", "empty"), (b"oats \n", "space"), (b"\xff\n", "UTF-8"), (b"o\0a\0\n", "NUL")],
)
def test_passwd_refuses_a_password_that_could_never_log_in(typed, complaint):
    result = CliRunner().invoke(main, ["passwd"], input=typed)
    assert (result.exit_code, result.stdout) == (1, "")
    assert complaint in result.stderr


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_host_beyond_loopback_needs_users_or_consent(load, host):
    with pytest.raises(StartupError, match=r"add \[\[users\]\], or set allow_anonymous = true"):
        load(host=host).check_exposure(has_stored_users=False)
    for config, has_stored_users in (
        ("allow_anonymous = true", False),
        (user_table("worker"), False),
        ("", True),
    ):
        settings = load(config, host=host)
        assert settings.is_exposed
        settings.check_exposure(has_stored_users=has_stored_users)


@pytest.mark.parametrize("host", [None, "localhost", "127.0.0.2", "[::1]"])
def test_loopback_needs_no_users(load, host):
    assert not load(host=host).is_exposed


def test_serve_explains_its_refusal_in_one_line(monkeypatch, tmp_path):
    monkeypatch.setattr("broker.process.logs.configure", lambda settings: pytest.fail("it went on to start"))
    result = CliRunner().invoke(main, ["serve", "--host", "0.0.0.0", "--data-dir", str(tmp_path / "new")])
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    assert "lets other machines in with no password" in line


def test_broker_without_users_says_so(lone_node):
    (event,) = lone_node.events("no users are configured")
    assert event["effect"] == "only this machine may connect, with no password"


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ('[[users]]\nname = "worker"\npassword_hash = "hunter-two"', "hoofbeat passwd"),
        ('[[users]]\nname = "worker"\npassword = "hunter-two"', "did you mean 'password_hash'"),
        ('[[users]]\nname = "worker"\npassword_hash = hunter-two', "not valid TOML"),
        ('users = "worker:hunter-two"', "users"),
        (user_table("worker") * 2, "2 users named 'worker'"),
        (user_table("worker", read=["/exchanges/x"]), "is not one pattern"),
        (user_table("a:b"), "name"),
    ],
    ids=["password as hash", "password", "unquoted", "text", "twice", "pattern", "colon"],
)
def test_bad_user_is_explained_without_its_secret(load, config, complaint):
    with pytest.raises(StartupError, match=complaint) as refusal:
        load(config)
    assert "hunter-two" not in str(refusal.value)
    assert "$argon2" not in str(refusal.value)
