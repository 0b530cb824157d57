"""The commands in a container's environment, and the examples in conf/, run without a container."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import click
import pytest

from broker.cli.send_receive import send
from broker.config import Settings, load_settings
from tests.support.links import service_link
from tests.support.servers import HOOFBEAT, Server, eventually, free_port, is_listening
from tests.support.users import last_words, reload

ROOT = Path(__file__).parents[2]
LINKS = service_link("hoofbeat", {"stomp": 61613, "http": 8161}) | service_link("hoofbeat-ws", {"ws": 61614})
INHERITED = {name: value for name, value in os.environ.items() if not name.startswith("HOOFBEAT_")}
ADMIN = {"login": "admin", "passcode": "hay"}


def hoofbeat(*arguments, **variables):
    return subprocess.run(
        [*HOOFBEAT, *arguments], env=INHERITED | variables, capture_output=True, text=True, timeout=60
    )


def output(*arguments, **variables):
    result = hoofbeat(*arguments, **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


def instructions(word):
    """The rest of each line of the Dockerfile that starts with this word."""
    return re.findall(rf"^{word} (.+)", (ROOT / "conf" / "Dockerfile").read_text(), re.MULTILINE)


def variables_of(example):
    text = (ROOT / "conf" / example).read_text()
    return dict(re.findall(r"^ +(?:- \{name: )?(HOOFBEAT_\w+)(?::|, value:) ([^}\n]+)", text, re.MULTILINE))


class Container(Server):
    """The image's command with its variables and these. Paths move into `folder`, and ports to loopback."""

    def __init__(self, folder, variables, files):
        super().__init__(folder)
        self.http_port = free_port()
        of_image = dict(pair.split("=") for line in instructions("ENV") for pair in shlex.split(line))
        self.variables = {
            name: f"{folder}{text}" if text.startswith("/") else text
            for name, text in (of_image | variables).items()
        }
        for path, text in files.items():
            (file := Path(f"{folder}{path}")).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)

    def start(self):
        program, *arguments = json.loads(*instructions("ENTRYPOINT")) + json.loads(*instructions("CMD"))
        assert program == "hoofbeat"
        assert "users: 1" in output("check", **self.variables)
        local = ["--host", "127.0.0.1", "--port", str(self.port), "--http-port", str(self.http_port)]
        self.launch([*HOOFBEAT, *arguments, *local], INHERITED | self.variables)
        return self.wait_until(lambda: is_listening(self.port))

    def is_healthy(self):
        _python, *arguments = json.loads(*instructions("HEALTHCHECK CMD"))
        command = [sys.executable, *(each.replace("8161", str(self.http_port)) for each in arguments)]
        return subprocess.run(command, capture_output=True, timeout=60).returncode == 0

    def status(self, path):
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.HTTPHandler())
        with opener.open(f"http://127.0.0.1:{self.http_port}{path}", timeout=30) as response:
            return response.status


def test_the_image_does_not_run_as_root_or_open_to_all(tmp_path):
    assert re.fullmatch(r"[1-9]\d*:[1-9]\d*", *instructions("USER"))
    assert "allow_anonymous" in hoofbeat("check", **Container(tmp_path, {}, {}).variables).stderr


def test_the_image_copies_all_that_the_package_is_built_from():
    copied = {source for line in instructions("COPY") for source in line.split()[:-1]}
    named = re.findall(r"file: (\S+)|^    (\w+)\*$", (ROOT / "setup.cfg").read_text(), re.MULTILINE)
    assert copied == {"setup.cfg", "pyproject.toml", "conf", *map("".join, named)}


def test_the_compose_file_keeps_messages_in_its_volume(rig, tmp_path):
    files = {"/run/secrets/admin-password": "hay"}
    container = rig.enter_context(Container(tmp_path / "root", variables_of("compose.yml"), files))
    inside = container.variables | {"HOOFBEAT_HOST": "127.0.0.1"}
    output("send", "/queue/hay", "bale", "--port", str(container.port), **inside)
    assert "hay" in output("queues", "--url", f"127.0.0.1:{container.http_port}", **inside)
    assert container.is_healthy()
    assert container.terminate() == 0
    assert not container.is_healthy()
    assert Path(f"{container.folder}{instructions('VOLUME')[0]}", "appendonlydir").is_dir()

    client = rig.connect(container.start(), headers=ADMIN)
    client.subscribe("/queue/hay")
    assert client.message().text == "bale"


def test_the_kubernetes_example_is_one_broker_that_gives_notice(rig, tmp_path):
    files = {"/etc/hoofbeat/redis-url": rig.redis().url + "\n", "/etc/hoofbeat/admin-password": "hay\n"}
    variables = LINKS | variables_of("kubernetes.yml")
    first, second = (rig.enter_context(Container(tmp_path / name, variables, files)) for name in "ab")
    (probe,) = re.findall(r"httpGet: \{path: (\S+),", (ROOT / "conf" / "kubernetes.yml").read_text())
    rig.connect(first, headers=ADMIN).send("/queue/hay", "bale")
    client = rig.connect(second, headers=ADMIN)
    client.subscribe("/queue/hay")
    assert client.message().text == "bale"
    assert not (first.folder / "data").exists()  # its root file system is read-only

    assert first.status(probe) == 200
    first.process.terminate()
    eventually(lambda: first.status(probe) == 503)
    assert first.process.wait(30) == 0


@pytest.mark.parametrize("example", ["compose.yml", "kubernetes.yml", "kubernetes-members.yml"])
def test_a_read_only_example_has_somewhere_to_spool_large_http_bodies(example):
    text = (ROOT / "conf" / example).read_text()
    is_read_only = re.search(r"(readOnlyRootFilesystem|read_only): true", text)
    mount = re.search(r"- \{name: (\w+), mountPath: /tmp\}", text)
    assert not is_read_only or (mount and re.search(rf"- name: {mount[1]}\n +emptyDir:", text))


@pytest.mark.parametrize(
    "example",
    [
        "hoofbeat.service",
        *(each.name for each in sorted((ROOT / "conf").glob("*.yml")) if each.stem != "alerts"),
    ],
)
def test_an_example_leaves_time_for_consumers_and_a_switchover(example):
    text = (ROOT / "conf" / example).read_text()
    (allowed,) = re.findall(
        r"(?:TimeoutStopSec=|stop_grace_period: |terminationGracePeriodSeconds: )(\d+)", text
    )
    notice = int(variables_of(example).get("HOOFBEAT_SHUTDOWN_NOTICE", "0").removesuffix("s"))
    assert int(allowed) >= notice + Settings().shutdown_grace + 15


def settings_of(example, folder, **more):
    """The settings of a container of this example, whose secrets are in files."""
    variables = variables_of(example) | more
    files = {
        path: "a secret of thirty-two characters"
        for name, path in variables.items()
        if name.endswith("_FILE")
    }
    return load_settings(None, Container(folder, variables, files).variables, {})


def test_the_members_of_the_compose_file_are_its_services(tmp_path):
    text = (ROOT / "conf" / "compose-members.yml").read_text()
    settings = settings_of("compose-members.yml", tmp_path)
    assert list(settings.peers) == re.findall(r"^  (\w+):\n    <<: \*member$", text, re.MULTILINE)
    assert (settings.page_store, text.count("pages:/pages")) == (f"{tmp_path}/pages", 3)
    assert settings.needs_login


def test_the_members_of_the_stateful_set_are_its_pods(tmp_path):
    example = "kubernetes-members.yml"
    shape = r"kind: StatefulSet\nmetadata:\n  name: (\S+)\nspec:\n  serviceName: (\S+)\n  replicas: (\d)"
    name, service, count = re.search(shape, (ROOT / "conf" / example).read_text()).groups()
    own = variables_of(example)["HOOFBEAT_PEER_NAME"].strip('"').replace("$(POD_NAME)", f"{name}-1")
    peers = variables_of(example)["HOOFBEAT_PEERS"].strip('"')
    settings = settings_of(example, tmp_path, **LINKS, HOOFBEAT_PEER_NAME=own, HOOFBEAT_PEERS=peers)
    assert list(settings.peers) == [f"{name}-{number}.{service}" for number in range(int(count))]
    assert (settings.peer_name, settings.needs_login) == (settings.peers[1], True)


def test_conf_names_the_examples_when_it_has_no_such_one():
    result = hoofbeat("conf", "../conf.py")
    assert (result.returncode, "hoofbeat.service" in result.stderr, result.stdout) == (2, True, "")


def test_a_client_command_ignores_a_link_but_not_a_mistake(monkeypatch):
    def port_given(text):
        monkeypatch.setenv("HOOFBEAT_PORT", text)
        return send.make_context("send", ["/queue/hay", "bale"]).params["port"]

    assert (port_given("tcp://127.0.0.7:1"), port_given("2")) == (61613, 2)
    with pytest.raises(click.BadParameter, match="'x' is not a valid"):
        port_given("x")


def test_a_client_command_reads_its_variables_from_files(rig, tmp_path):
    broker = rig.broker(admin_password="hay")
    (tmp_path / "passcode").write_text("\ufeffhay\r\n")
    (tmp_path / "port").write_text(f"{broker.port}\n")
    variables = LINKS | {"HOOFBEAT_LOGIN": "admin", "HOOFBEAT_PORT_FILE": str(tmp_path / "port")}
    variables["HOOFBEAT_PASSCODE_FILE"] = str(tmp_path / "passcode")
    output("send", "/queue/hay", "bale", **variables)
    assert output("receive", "/queue/hay", "-n", "1", **variables) == "bale\n"

    (tmp_path / "passcode").unlink()
    assert hoofbeat("send", "/queue/hay", "bale", **variables).stderr == (
        "Error: cannot read the file that HOOFBEAT_PASSCODE_FILE names: No such file or directory\n"
    )
    output("send", "/queue/hay", "bale", "--passcode", "hay", **variables)


def test_the_config_file_may_be_named_in_the_file_form():
    assert "policies: 3" in output("check", HOOFBEAT_CONFIG_FILE=str(ROOT / "conf" / "hoofbeat.toml"))


def test_the_first_admin_stays_logged_in_until_the_password_changes(rig, tmp_path):
    (password := tmp_path / "password").write_text("hay\n")
    broker = rig.broker(admin_password_file=password)
    client = rig.connect(broker, headers=ADMIN)
    assert reload(broker)["event"] == "reloaded"
    client.send("/queue/hay", "bale")

    password.write_text("")
    assert reload(broker)["event"] == "not reloaded"
    client.send("/queue/hay", "bale")

    password.write_text("straw\n")
    assert reload(broker)["event"] == "reloaded"
    assert last_words(client)
    rig.connect(broker, headers={**ADMIN, "passcode": "straw"}).send("/queue/hay", "bale")
    assert "straw" not in broker.log


def test_every_worker_knows_the_first_admin(rig):
    broker = rig.broker(workers=2, admin_password="hay", environment=LINKS)
    clients = [rig.connect(broker, headers=ADMIN) for _ in range(20)]
    broker.process.send_signal(signal.SIGHUP)
    eventually(lambda: len(broker.events("reloaded")) == 2)

    for client in clients:
        client.send("/queue/hay", "bale")
    assert [event["users"] for event in broker.events("reloaded")] == [1, 1]


def test_the_first_admins_console_login_holds_at_every_node(rig):
    url, ports = rig.redis().url, [free_port(), free_port()]
    for port in ports:
        rig.broker(redis=url, http_port=port, admin_password="hay")

    def session(port, body=None, **headers):
        site = {"Host": "localhost", "Origin": "http://localhost", "Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/api/v1/session", body, site | headers)
        with urllib.request.urlopen(request, timeout=30) as response:
            return response.headers, json.load(response)

    headers, _ = session(ports[0], json.dumps(ADMIN).encode())
    _, seen = session(ports[1], Cookie=headers["Set-Cookie"].partition(";")[0])
    assert (seen["name"], seen["admin"]) == ("admin", True)
