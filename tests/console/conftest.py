import pytest

from tests.support.browser import browser, page  # noqa: F401
from tests.support.servers import free_port

CONFIG = """
[[queues]]
match = "/queue/*.small"
max_message_size = 1

[[queues]]
match = "/queue/*.short"
max_length = 2
"""


@pytest.fixture(scope="module")
def broker_settings():
    return {"config": CONFIG, "http_port": free_port()}


@pytest.fixture
def nodes(broker):
    return [broker]


@pytest.fixture
def visit(page, broker):
    """visit(place) opens the console there. Anything that its content policy blocks fails the test."""
    blocked = []
    page.on("console", lambda line: "Content Security Policy" in line.text and blocked.append(line.text))

    def visit(place=""):
        page.goto(f"http://127.0.0.1:{broker.settings['http_port']}/#/{place}")
        return page

    yield visit
    assert not blocked
