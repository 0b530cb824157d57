"""Runs the programs of docs/recipes.rst and the README as they are printed, but for their ports."""

import contextlib
import os
import re
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.identity import Identity
from tests.support.layouts import Layout, runs_on
from tests.support.recipes import EXAMPLE, PAGE, PROGRAMS
from tests.support.servers import eventually, free_port
from tests.support.stored import Stored
from tests.support.users import as_user, password_of, user_table
from tests.support.wire import DLQ, now_ms

CONFIG = """
[[queues]]
match = "/queue/orders"
redelivery_delay = "1ms"
"""
layout = runs_on(
    Layout(
        "recipes",
        nodes=1,
        redis="single",
        http=True,
        config=CONFIG + PROGRAMS["rate.toml"] + PROGRAMS["order.toml"],
    )
)


class Terminal(contextlib.ExitStack):
    """Runs programs in a folder, and kills those that are still running when it exits."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._environment = {**os.environ, "PYTHONPATH": str(PAGE.parents[1])}

    def run(self, program, *arguments):
        command = ["sh" if program.endswith(".sh") else sys.executable, program, *arguments]
        return subprocess.check_output(
            command, cwd=self._folder, env=self._environment, text=True, timeout=30
        )

    def start(self, program, *arguments, **variables):
        """Returns a function that waits for so many lines of output, and gives all. It has the `process`."""
        output = self._folder / "-".join([program, *arguments, "output"])
        with output.open("w") as file:
            command = [sys.executable, "-u", program, *arguments]
            process = self.enter_context(
                subprocess.Popen(command, cwd=self._folder, env=self._environment | variables, stdout=file)
            )
        self.callback(process.kill)

        def lines(count):
            eventually(lambda: output.read_text().count("\n") >= count, timeout=30)
            return output.read_text().splitlines()

        lines.process = process
        return lines


@pytest.fixture
def settled(redis):
    """settled(queue) waits until the queue has nothing ready or unacknowledged."""
    stored = Stored(redis.client)
    return lambda queue: eventually(lambda: not (stored.ready(queue) or stored.pending(queue)))


@pytest.fixture
def terminal(tmp_path, redis, nodes):
    programs = {**PROGRAMS, "readme.py": EXAMPLE}
    # A program that left its address to a default would miss this test's broker.
    assert all(
        "61613" in code or "BROKERS" in code for name, code in programs.items() if name.endswith(".py")
    )
    assert "-p 6379" in PROGRAMS["push.sh"]
    ports = {"61613": nodes[0].port, "6379": redis.port}
    for name, code in programs.items():
        (tmp_path / name).write_text(re.sub("|".join(ports), lambda port: str(ports[port[0]]), code))
    with Terminal(tmp_path) as terminal:
        yield terminal


def test_every_block_on_the_page_is_a_program_that_is_run():
    assert len(PROGRAMS) == PAGE.read_text().count("code-block::")
    tests = (
        Path(__file__).read_text()
        + (Path(__file__).parents[1] / "transports" / "test_stompjs.py").read_text()
    )
    assert [name for name in PROGRAMS if f'"{name}"' not in tests] == []


def test_a_worker_with_retries(terminal, producer, subscriber, settled, capfd):
    for number in "112":
        terminal.run("order.py", number)
    worker = terminal.start("worker.py")
    assert worker(2) == ["shipped order 1", "shipped order 2"]

    producer.send("/queue/orders", "{}")

    assert subscriber(DLQ).message().text == "{}"
    assert capfd.readouterr().err.count("KeyError: 'id'") == 7
    settled("/queue/orders")


def test_the_readmes_example(terminal, stored):
    example = terminal.start("readme.py")
    assert example(1) == ["second message"]
    example.process.terminate()
    assert example.process.wait(30) == 0
    assert (stored.ready("/queue/hello"), stored.pending("/queue/hello")) == ([], [])


def test_a_production_worker(terminal, rig, tmp_path):
    identity, port = Identity(tmp_path / "identity"), free_port()
    config = user_table("billing", read=["/queue/>"], write=["/queue/>"])
    broker = rig.broker(config=config, tls_port=port, tls_cert=identity.cert, tls_key=identity.key)
    client = rig.connect(broker, headers=as_user("billing"))
    client.send_all("/queue/invoices", ["not JSON", '{"id": 7}'])
    worker = terminal.start(
        "production.py",
        BROKERS=f"127.0.0.1:{free_port()},127.0.0.1:{port}",
        BROKER_LOGIN="billing",
        BROKER_PASSCODE=password_of("billing"),
        SSL_CERT_FILE=str(identity.root),
    )
    assert worker(1) == ["sent invoice 7"]
    client.subscribe(DLQ)
    assert client.message().text == "not JSON"
    worker.process.terminate()
    assert worker.process.wait(30) == 0


def test_a_rate_limited_worker(terminal, producer, settled):
    began = now_ms()
    producer.send_all("/queue/emails", ["busy", *"abc"])
    assert sorted(terminal.start("mailer.py")(4)) == ["sent a", "sent b", "sent busy", "sent c"]
    assert now_ms() >= began + 500
    settled("/queue/emails")


def test_order_for_each_customer(terminal, subscriber):
    terminal.run("steps.py", "ada", "create", "pay")
    terminal.run("steps.py", "bob", "create")
    worker = subscriber("/queue/steps", "client-individual")
    ada, bob = worker.gather()
    for _ in range(10):  # That is more retries than the default allows.
        worker.nack(ada, {"x-delay": 10})
        ada = worker.message()
    worker.ack(ada)
    seen = [(each["JMSXGroupID"], each.text) for each in (bob, ada, worker.message())]
    assert seen == [("bob", "create"), ("ada", "create"), ("ada", "pay")]


def test_fairness_among_customers(terminal, producer):
    producer.send_all("/queue/reports.ada", map(str, range(50)))
    producer.send_all("/queue/reports.bob", "012")
    customers = [line.split()[0] for line in terminal.start("fair.py")(53)]
    assert customers[:10].count("bob") == 3


@pytest.mark.slow
def test_a_debounce(terminal, subscriber):
    for text in ("Dear", "Dear Sir"):
        terminal.run("save.py", "42", text)
    assert [each.text for each in subscriber("/queue/index").gather(2.5)] == ["Dear Sir"]


def test_request_and_reply(terminal, settled):
    terminal.start("answer.py")
    assert terminal.run("ask.py", "whoa") == "WHOA\n"
    settled("/queue/shout")


def test_a_delayed_job(terminal, subscriber):
    consumer = subscriber("/queue/reminders")
    terminal.run("remind.py", "muck", "600", "Muck out")
    began = now_ms()
    terminal.run("remind.py", "feed", "0.3", "Feed the horses")
    assert consumer.message().text == "Feed the horses"
    assert now_ms() >= began + 300


def test_cancelling_a_reminder(terminal, subscriber):
    terminal.run("remind.py", "groom", "600", "Groom")
    assert terminal.run("forget.py", "groom") == "cancelled\n"
    assert terminal.run("forget.py", "groom") == "nothing was waiting\n"

    terminal.run("remind.py", "groom", "0", "Groom")
    worker = subscriber("/queue/reminders", "client-individual")
    held = worker.message()
    assert terminal.run("forget.py", "groom") == "a worker has it\n"
    worker.ack(held)


def test_a_schedule_that_is_registered_at_each_start(terminal, api):
    for _ in range(2):
        terminal.run("schedule.py")
    assert [each["job"]["cron"] for each in api.items("scheduled", search="chores")] == ["0 6 * * *"]


def test_two_groups_on_one_stream(terminal):
    terminal.run("publish.py", "saddled", "mounted")
    billing, audit = terminal.start("follow.py", "billing"), terminal.start("follow.py", "audit")
    terminal.run("publish.py", "away")
    assert billing(3) == audit(3)
    assert [line.split()[1] for line in audit(3)] == ["saddled", "mounted", "away"]


def test_one_bulk_insert_and_one_ack(terminal, tmp_path, producer, settled):
    bodies = [str(n) for n in range(1100)]
    producer.send_all("/queue/readings", bodies)

    assert terminal.start("bulk.py")(3) == ["inserted 500", "inserted 500", "inserted 100"]

    settled("/queue/readings")
    with contextlib.closing(sqlite3.connect(tmp_path / "readings.db")) as database:
        assert [body for (body,) in database.execute("SELECT body FROM readings ORDER BY rowid")] == bodies


def test_feeding_a_queue_from_redis_cli(terminal, settled):
    worker = terminal.start("worker.py")
    terminal.run("push.sh")
    assert worker(1) == ["shipped order 7"]
    settled("/queue/orders")
