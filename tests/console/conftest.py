import pytest
from playwright.sync_api import expect

from tests.console.gestures import address
from tests.support.layouts import Layout, runs_on
from tests.support.wire import DLQ

expect.set_options(timeout=20_000)  # ms; a page polls every few seconds, and the machine may be busy

CONFIG = """
[[queues]]
match = "/queue/*.small"
max_message_size = 1

[[queues]]
match = "/queue/*.short"
max_length = 2

[[queues]]
match = "/queue/*.paced"
max_rate = "1/m"
"""


# A queue or stream that a test has emptied is not forgotten under it, however slow the browser is.
SETTINGS = {"idle_queue_time": "10m"}
layout = runs_on(Layout("console", nodes=1, redis="private", config=CONFIG, http=True, settings=SETTINGS))


@pytest.fixture
def visit(page, broker):
    """visit(place) opens the console there. Anything that its content policy blocks fails the test."""
    blocked = []
    page.on("console", lambda line: "Content Security Policy" in line.text and blocked.append(line.text))

    def visit(place=""):
        page.goto(address(broker, place))
        return page

    yield visit
    assert not blocked


@pytest.fixture
def kill(producer, subscriber, drain):
    """kill(queue, bodies) makes dead letters. The dead-letter queue has no others."""

    def kill(queue, bodies):
        producer.send_all(queue, bodies)
        worker = subscriber(queue, "client-individual")
        for message in worker.messages(len(bodies)):
            worker.nack(message, {"requeue": "false"})
        worker.disconnect()

    drain(DLQ)
    yield kill
    drain(DLQ)
