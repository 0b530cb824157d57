"""The admin commands, as a person or a script runs them."""

import json
import os
import pty
import subprocess
import sys

import pytest

from tests.support.calls import Api
from tests.support.servers import eventually, free_port


def failure(result):
    assert result.returncode == 1, result
    (line,) = result.stderr.decode().splitlines()
    return line


def test_queues_for_people_and_for_scripts(api, producer, queue, name):
    producer.send_all(queue, "ab")
    heading, row = api.output("queues", name).splitlines()
    assert heading.split()[:5] == ["NAME", "READY", "PENDING", "DELAYED", "CONSUMERS"]
    assert row.split()[:5] == [name, "2", "0", "0", "0"]
    (view,) = json.loads(api.output("queues", f"{name[:-1]}?", "--json"))
    assert [view[field] for field in ("name", "ready", "pending", "delayed", "consumers")] == [
        name,
        2,
        0,
        0,
        0,
    ]


def test_the_other_listings(api, durable, subscriber, producer, topic, name):
    durable(topic)
    subscriber(f"/stream/{name}", "client-individual", {"group": "audit"})
    producer.send(topic, "job", {"AMQ_SCHEDULED_DELAY": 600_000})
    for command in ("topics", "streams", "durables", "connections", "scheduled"):
        assert name in api.output(command), command
    assert len(api.output("nodes").splitlines()) == 3


def test_users_text_cannot_drive_the_terminal(api, producer, queue, name):
    producer.send(queue, "\x1b[2J\nfake\u202e\x9b")
    assert api.output("browse", name).splitlines()[1].endswith(r"\x1b[2J\nfake\u202e\x9b")
    assert api.output("browse", name, "--json").isascii()


def test_browse_reads_times_as_history_does(api, producer, queue, name):
    producer.send(queue, "recent")
    assert "recent" in api.output("browse", name, "--since", "2h")
    assert "recent" not in api.output("browse", name, "--since", "2999-01-01T00:00")
    assert "is not a time" in api.command("browse", name, "--since", "2").stderr.decode()


def test_receive_ends_when_browsing_does(api, nodes, producer, queue, name):
    producer.send_all(queue, "ab")
    assert api.output("receive", queue, "-H", "browser:true", "--port", str(nodes[0].port)) == "a\nb\n"
    assert api.bodies(name) == ["a", "b"]


def test_a_queue_with_a_question_mark_is_a_target_only_if_it_exists(api, producer, name):
    assert "plain name" in failure(api.command("create", f"{name}?a"))
    producer.send(f"/amq/queue/{name}?a", "sent")
    api.output("import", f"{name}?a", feed=b'{"body": "imported"}')
    assert api.bodies(f"{name}?a") == ["sent", "imported"]


def test_a_queues_life(api, name):
    name += "/é %#"
    api.output("create", name)
    api.output("exists", name)
    api.output("pause", name)
    assert api.items("queues", glob=f"{name[:13]}*")[0]["paused"]
    api.output("resume", name)
    api.output("delete", name, "--yes")
    assert api.command("exists", name).returncode == 1


def test_with_no_terminal_it_needs_yes(api, producer, queue, name):
    producer.send(queue, "precious")
    assert "--yes" in failure(api.command("purge", name, feed=b"y\n"))
    assert api.output("purge", name, "--yes") == "purged 1 message\n"


@pytest.mark.parametrize(("reply", "left"), [(b"n\n", 1), (b"y\n", 0)])
def test_on_a_terminal_it_asks(api, producer, queue, name, reply, left):
    producer.send(queue, "precious")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, reply)
    result = api.command("purge", name, stdin=terminal)
    os.close(keyboard)
    os.close(terminal)
    assert b"Drop 1 message" in result.stderr
    assert api.depths(name)[0] == left


def test_remove_move_and_retry(api, producer, subscriber, queue, name):
    producer.send_all(queue, "ab", {"test": name})
    producer.send(queue, "later", {"AMQ_SCHEDULED_DELAY": 600_000, "kind": "late"})
    assert api.command("remove", name, "--selector", "", "-y").returncode == 2
    assert "no message" in failure(api.command("remove", name, "unknown", "-y"))
    assert json.loads(api.output("remove", name, "--selector", "kind = 'late'", "-y", "--json")) == {
        "count": 1
    }
    api.output("move", name, f"{name}.to", "--id", api.items(f"queues/{name}/messages")[1]["id"], "-y")
    assert api.bodies(f"{name}.to") == ["b"]
    consumer = subscriber(queue, "client-individual")
    consumer.nack(consumer.message(), {"requeue": "false"})
    assert queue in api.output("browse", "ActiveMQ.DLQ", "--selector", f"test = '{name}'")
    api.output("retry", "--selector", f"test = '{name}'", "-y")
    assert consumer.message().text == "a"
    api.output("close", api.items("connections", queue=name)[0]["id"], "-y")
    assert consumer.until_closed()[-1].command == "ERROR"


def test_export_and_import_span_requests(api, producer, queue, name, tmp_path):
    bodies = [f"{number}\u2028\r{'x' * 2000}" for number in range(600)]
    producer.send_all(queue, bodies)
    api.output("export", name, file := tmp_path / "export.jsonl")
    assert "no queue" in failure(api.command("export", f"{name}.missing", file))
    line = failure(api.command("import", f"{name}.copy", feed=file.read_bytes() + b"oops\n"))
    assert "line 601" in line
    assert "imported 600 messages" in line
    assert api.bodies(f"{name}.copy", limit=1000) == bodies


def test_logging_in(guarded):
    api = Api(guarded)
    assert "--login" in failure(api.command("queues"))
    assert "not an admin" in failure(api.command("create", "a", "--login", "clerk", "--passcode", "secret"))
    api.output("queues", HOOFBEAT_LOGIN="clerk", HOOFBEAT_PASSCODE="secret")


def test_a_wrong_address_fails_in_one_line(api, nodes):
    closed = f"http://127.0.0.1:{free_port()}"
    assert "cannot reach a broker" in failure(api.command("queues", "--url", closed))
    assert api.command("exists", "a", "--url", closed).returncode == 2
    assert "HTTP port" in failure(api.command("queues", "--url", f"127.0.0.1:{nodes[0].port}"))


def test_loopback_is_never_proxied(api):
    api.output("nodes", http_proxy=f"http://127.0.0.1:{free_port()}", no_proxy="", NO_PROXY="")


def test_check_reviews_redis(api, rig):
    risky = rig.redis(appendonly="no", maxmemory_policy="allkeys-lru")
    rig.redis(replicaof=f"127.0.0.1 {risky.port}")
    eventually(lambda: risky.client.info("replication")["connected_slaves"])
    report = api.output("check", "--redis", risky.url)
    assert "warning: maxmemory-policy" in report
    assert "warning: appendonly" in report
    assert risky.keys() == []
    assert "--strict" in failure(api.command("check", "--redis", risky.url, "--strict"))
    risky.kill()
    assert "cannot use Redis" in failure(api.command("check", "--redis", risky.url))


def test_check_reviews_the_config(api, tmp_path):
    assert "private Redis" in api.output("check", "--data-dir", tmp_path / "data")
    assert not (tmp_path / "data").exists()
    (config := tmp_path / "hoofbeat.toml").write_text("prefech = 1")
    assert "did you mean 'prefetch'" in failure(api.command("check", "--config", config))


@pytest.mark.parametrize("exchange", ["failed", "amq.topic", "faild"])
def test_check_warns_of_a_dead_letter_exchange_that_is_not_defined(api, tmp_path, exchange):
    policy = f'[[queues]]\nmatch = "jobs.>"\ndead_letter_exchange = "{exchange}"\n'
    (config := tmp_path / "hoofbeat.toml").write_text(f'{policy}[exchanges]\nfailed = "fanout"\n')

    report = api.output("check", "--config", config, "--data-dir", tmp_path / "data")

    assert (f"dead_letter_exchange {exchange} of" in report) == (exchange == "faild")


def test_serving_does_not_wait_for_http_libraries():
    code = "import sys, broker.cli, broker.process.node; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert loaded.isdisjoint({"twisted.web.http", "prometheus_client", "broker.admin.web"})


def test_a_move_gives_its_count_first_and_says_how_far_it_got(api, producer, queue, name):
    producer.send_all(queue, "abcde", {"kind": "hay"})
    producer.send(queue, "straw")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"y\n")
    result = api.command("move", name, f"small.{name}", "--selector", "kind = 'hay'", stdin=terminal)
    os.close(keyboard)
    os.close(terminal)
    assert b"Move 5 messages with kind = 'hay'" in result.stderr
    assert b"moved 3 messages by then" in result.stderr


def test_passwd_names_the_wrong_encoding(api):
    assert "UTF-16" in failure(api.command("passwd", feed="oats\r\n".encode("utf-16")))


def test_a_retry_with_no_dead_letters_anywhere_succeeds_but_a_wrong_name_does_not(rig):
    api = Api(rig.broker(http_port=free_port()))
    assert api.output("retry", "-y") == api.output("retry") == "retried 0 messages\n"
    assert json.loads(api.output("dead-letters", "--json")) == []
    assert api.command("retry", "ActiveMQ.DQL", "-y").returncode == 1
    assert api.command("retry", "--id", "gone", "-y").returncode == 1
