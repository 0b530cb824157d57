"""`hoofbeat trace` and `hoofbeat tail`."""

import contextlib
import json
import re
import signal
import subprocess
from functools import partial

import pytest
from click.testing import CliRunner

from broker.cli import main
from tests.support.calls import at
from tests.support.servers import HOOFBEAT
from tests.support.talk import EACH, numbers

LOGIN = "--login", "guest", "--passcode", "guest"
TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
ESCAPE = "\x1b[2J\u202e"  # It would clear the screen, and then turn the line around.


@pytest.fixture
def run(api):
    return lambda *arguments: CliRunner().invoke(main, [*arguments, "--url", api.url, *LOGIN], color=True)


def timeline(output):
    """Returns the cells of each line of a story, with "T" for a time and "P" for a port."""
    plain = re.sub(r"127\.0\.0\.1:\d+", "P", re.sub(rf"{TIME}(\.\d{{3}})?", "T", output))
    return [re.split(r" {2,}", line.strip()) for line in plain.splitlines() if line.startswith("  ")]


def test_a_story_is_told_in_sentences_and_ends_with_where_it_is(run, connect, queue, name):
    sender, worker = (connect(headers={"client-id": f"{role}-{name}"}) for role in ("web", "worker"))
    sender.send(queue, "", {"correlation-id": name})
    worker.subscribe(queue, EACH)
    worker.nack(message := worker.message(), {"x-delay": 90_000})

    result = run("trace", name)

    assert result.output.startswith(f"Message {message['message-id']} (correlation-id {name})\n")
    assert timeline(result.output) == [
        ["T", queue, f"Sent by web-{name} (P, user guest)."],
        ["T", queue, f"Delivered to worker-{name} (P, user guest)."],
        ["T", queue, "Refused with a NACK; due again in 1m30s."],
        ["Now", queue, "It is waiting for its time. It is due at T."],
    ]
    assert re.search(rf"The trace reaches back to {TIME}", result.output)
    assert json.loads(run("trace", name, "--json").output)["stories"][0]["now"][0]["state"] == "delayed"


def test_a_dead_letter_ends_in_its_dead_letter_queue(run, producer, subscriber, queue, name):
    producer.send(queue, "", {"correlation-id": name})
    (worker := subscriber(queue, EACH)).nack(worker.message(), {"requeue": "false"})
    assert timeline(run("trace", name).output)[-2:] == [
        ["Now", queue, "It has left: it was dead-lettered."],
        ["Now", f"/queue/DLQ.{name}", "It is waiting in the queue."],
    ]


def test_it_says_that_a_topic_s_message_reached_nobody(run, producer, topic, name):
    producer.send(topic, "", {"correlation-id": name})
    assert "no live subscriber is known to have had it" in run("trace", name).output


def test_a_purge_is_named_as_a_gap(run, api, producer, queue, name):
    producer.send(queue, "", {"correlation-id": name})
    api.do("DELETE", at(queue))
    output = run("trace", name).output
    assert ("It is no longer there" in output, f"{queue} was purged at" in output) == (True, True), output


def test_finding_nothing_says_what_to_try_and_where_the_gaps_are(run, producer, queue, name):
    producer.send_all(queue, numbers(30_000))
    result, as_json = run("trace", name), run("trace", name, "--json")
    assert (result.exit_code, as_json.exit_code, json.loads(as_json.output)["stories"]) == (1, 1, [])
    for text in (
        "has no message",
        "reaches back to",
        f"{queue} was sampled between",
        "browse QUEUE --contains",
    ):
        assert text in result.output


def test_names_stay_text(run, connect, queue, name):
    connect(headers={"client-id": name + ESCAPE}).send(queue, "", {"correlation-id": name + ESCAPE})
    found, missing = (run("trace", each + ESCAPE).output for each in (name, "nothing"))
    assert [each.count(r"\x1b[2J\u202e") for each in (found, missing)] == [2, 1]
    assert (found + missing).replace("\n", "").isprintable()


@contextlib.contextmanager
def tailing(api, *arguments):
    """Runs the command, and gives its process once it is watching. `remarks` has what it had said by then."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*HOOFBEAT, "tail", *arguments, "--url", api.url, *LOGIN]
    heed_interrupts = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job ignores them.
    with subprocess.Popen(command, preexec_fn=heed_interrupts, **pipes) as process:
        try:
            process.remarks = ""
            while "Watching" not in process.remarks:
                line = process.stderr.readline()
                assert line, process.remarks
                process.remarks += line
            yield process
        finally:
            process.kill()


def test_tail_prints_a_harmless_line_for_each_chosen_message_and_takes_none(api, producer, queue):
    with tailing(api, queue, "--selector", "wanted = 1", "-n", "3") as process:
        producer.send(queue, "other")
        for body in f"a\nb{ESCAPE}", b"\xff\xfe", "x" * 5000, "one too many":
            producer.send(queue, body, {"wanted": 1})
        output, _ = process.communicate(timeout=30)

    assert [line.split("  ")[1::2] for line in output.splitlines()] == [
        [queue, body]
        for body in (r"a\nb\x1b[2J\u202e", "(binary, 2 bytes)", "x" * 4096 + "... (5,000 bytes)")
    ]
    assert (process.returncode, api.depths(queue), "is a new queue" in process.remarks) == (
        0,
        (5, 0, 0),
        True,
    )


def test_tail_gives_json_lines_says_when_it_is_sampled_and_stops_quietly(api, producer, topic):
    with tailing(api, topic, "--json") as process:
        producer.send(topic, "first", {"colour": "red"})
        message = json.loads(process.stdout.readline())
        process.send_signal(signal.SIGSTOP)
        producer.send_all(topic, numbers(2000))
        process.send_signal(signal.SIGCONT)
        while json.loads(process.stdout.readline())["body"] != "1999":
            pass
        process.send_signal(signal.SIGINT)
        _, remarks = process.communicate(timeout=30)
    assert remarks.startswith("Sampled")
    assert (message["body"], message["headers"]["colour"], process.returncode) == ("first", "red", 0)


def test_tail_refuses_a_bad_selector(run, queue):
    result = run("tail", queue, "--selector", "a =")
    assert (result.exit_code, "selector" in result.output, "Watching" in result.output) == (1, True, False)
