"""`hoofbeat serve` as an operator meets it."""

import http.client
import os
import shutil
import socket
import subprocess

import pytest

from tests.support.rig import Rig
from tests.support.servers import HOOFBEAT, Server, eventually, free_port, is_listening

PASSWORD = "correct-horse"
# A header value that would forge a log line and clear a terminal if it were written as it is.
FORGERY = '\x1b[2J\n{"event": "forged"}\n'


@pytest.fixture
def folder(tmp_path_factory):
    """Short enough for the path of a unix socket."""
    return tmp_path_factory.mktemp("serve")


@pytest.fixture
def rig(folder):
    with Rig(folder) as rig:
        yield rig


class Serve(Server):
    """`hoofbeat serve` with flags only, and so with text logs."""

    def __init__(self, folder, *flags):
        super().__init__(folder)
        self._command = [*HOOFBEAT, "serve", "--port", str(self.port), "--http-port", "0", *map(str, flags)]

    def start(self):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HOOFBEAT_")}
        self.launch(self._command, inherited)
        return self


@pytest.fixture
def refusal(folder):
    """refusal(*flags) is the one line with which the broker declines to start."""

    def refusal(*flags):
        with Serve(folder, *flags) as serve:
            assert serve.process.wait(30) == 1
            (line,) = serve.log.splitlines()
            return line

    return refusal


def serves_a_message(rig, broker):
    rig.connect(broker).send("/queue/hay", "bale")
    return rig.subscriber(broker, "/queue/hay").message().text == "bale"


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
    try:
        connection.request("GET", path)
        return connection.getresponse().status
    finally:
        connection.close()


@pytest.mark.parametrize("flag", ["--port", "--http-port"])
def test_a_busy_port_is_one_plain_line(refusal, folder, flag):
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        port = occupant.getsockname()[1]

        line = refusal(flag, port)

    assert f"127.0.0.1:{port}" in line
    assert "in use" in line
    assert not (folder / "hoofbeat-data" / "redis.sock").exists()


def test_an_unreachable_redis_is_one_plain_line(refusal):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"

        line = refusal("--redis", f"redis://:{PASSWORD}@{address}")

    assert f"Redis at {address}" in line
    assert PASSWORD not in line


def test_a_wrong_password_is_explained_and_not_shown(rig, refusal):
    redis = rig.redis(requirepass=PASSWORD)

    line = refusal("--redis", f"redis://:battery-staple@127.0.0.1:{redis.port}")

    assert "password" in line
    assert "battery-staple" not in line


def test_the_right_password_is_never_logged(rig):
    redis = rig.redis(requirepass=PASSWORD)
    broker = rig.broker(redis=f"redis://:{PASSWORD}@127.0.0.1:{redis.port}", log_level="debug")
    assert serves_a_message(rig, broker)

    redis.kill()
    redis.start()
    eventually(lambda: broker.events("Redis is back"))

    assert broker.terminate() == 0
    assert PASSWORD not in broker.log


def test_a_newer_format_is_refused_and_left_alone(rig, refusal):
    redis = rig.redis()
    redis.client.set("hb:format", 999)

    line = refusal("--redis", redis.url)

    assert "hb:format" in line
    assert "newer" in line
    assert redis.keys() == ["hb:format"]
    assert redis.client.get("hb:format") == b"999"


@pytest.mark.parametrize(
    ("options", "causes"),
    [
        ({}, []),
        ({"maxmemory_policy": "allkeys-lru"}, ["allkeys-lru"]),
        ({"appendonly": "no"}, ["persistence"]),
    ],
    ids=["safe", "evicting", "volatile"],
)
def test_a_redis_that_may_lose_messages_is_warned_of(rig, options, causes):
    broker = rig.broker(redis=rig.redis(**options).url)

    warnings = [event["cause"] for event in broker.events() if event["level"] == "warning"]

    assert len(warnings) == len(causes)
    assert all(cause in warning for cause, warning in zip(causes, warnings, strict=True))


def test_redis_over_a_unix_socket(rig, folder):
    rig.redis(unixsocket=folder / "r.sock")

    assert serves_a_message(rig, rig.broker(redis=f"unix://{folder}/r.sock"))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_redis_over_tls_needs_a_trusted_certificate(rig, refusal, folder):
    certificate, secret, port = folder / "cert.pem", folder / "key.pem", free_port()
    request = "req -x509 -nodes -days 1 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", secret]
    subprocess.run(["openssl", *request.split(), *names], check=True, capture_output=True)
    rig.redis(tls_port=port, tls_cert_file=certificate, tls_key_file=secret, tls_auth_clients="no")
    url = f"rediss://127.0.0.1:{port}"

    assert "certificate" in refusal("--redis", url)
    assert serves_a_message(rig, rig.broker(redis=f"{url}?ssl_ca_certs={certificate}"))


def test_healthz_follows_redis(rig):
    redis, port = rig.redis(), free_port()
    rig.broker(redis=redis.url, http_port=port)
    assert get(port, "/healthz") == 200
    assert get(port, "/no-such-page") == 404

    redis.kill()
    eventually(lambda: get(port, "/healthz") == 503)

    redis.start()
    eventually(lambda: get(port, "/healthz") == 200)


def close_in_four_ways(rig, broker):
    """Returns what the log should give as the reason, by session."""
    polite, abrupt, mistaken = (rig.connect(broker) for _ in range(3))
    silent = rig.connect(broker, headers={"heart-beat": "100,0"})
    polite.disconnect()
    abrupt.drop()
    mistaken.refused("COMMIT", {"transaction": FORGERY})
    silent.until_closed()
    reasons = {polite: "DISCONNECT", abrupt: "closed the socket", mistaken: "forged", silent: "heart-beats"}
    return {client.connected["session"]: reason for client, reason in reasons.items()}


def test_json_logs_say_when_and_why_connections_closed(rig):
    broker = rig.broker()

    reasons = close_in_four_ways(rig, broker)

    closed = {event["connection"]: event for event in broker.events("connection closed")}
    for session, reason in reasons.items():
        assert reason in closed[session]["reason"]
        assert closed[session]["peer"].startswith("127.0.0.1:")
        assert closed[session]["timestamp"]
    assert len(broker.events()) == len(broker.log.splitlines())
    assert not broker.events("forged")


def test_text_logs_say_why_and_keep_a_clients_text_as_text(rig, folder):
    broker = rig.enter_context(Serve(folder))
    broker.wait_until(lambda: is_listening(broker.port))

    reasons = close_in_four_ways(rig, broker)

    lines = broker.log.removesuffix("\n").split("\n")
    for session, reason in reasons.items():
        (line,) = [line for line in lines if "connection closed" in line and f"'{session}'" in line]
        assert reason in line
    assert all(line.isprintable() and line[:4].isdigit() for line in lines)
