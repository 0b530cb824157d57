import pytest
from argon2 import PasswordHasher

from tests.activemq_http.caller import Caller
from tests.support.servers import free_port

CONFIG = """
[[users]]
name = "guest"
password_hash = "{0}"
admin = true

[[users]]
name = "watcher"
password_hash = "{0}"
read = ["/queue/public.>"]

[[queues]]
match = "small.>"
max_length = 1
"""


@pytest.fixture(scope="module")
def broker_settings():
    config = CONFIG.format(PasswordHasher(1, 8, 1).hash("guest"))
    return {"config": config, "http_port": free_port(), "broker_name": "stable"}


@pytest.fixture
def nodes(broker):
    return [broker]


@pytest.fixture
def admin(broker):
    return Caller(broker.settings["http_port"])


@pytest.fixture
def watcher(broker):
    """A user who may only read the queues under `public`."""
    return Caller(broker.settings["http_port"], "watcher")
