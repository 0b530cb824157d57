import contextlib

import pytest

from hoofbeat import Producer
from tests.client.helpers import hosts_of, working
from tests.support.layouts import JOBS, runs_on

layout = runs_on(JOBS)


@pytest.fixture
def hosts(nodes):
    return hosts_of(*nodes)


@pytest.fixture
def client(hosts):
    """A Producer that begins with the first node."""
    with Producer(hosts) as producer:
        yield producer


@pytest.fixture
def work(hosts):
    """work(destination, handler, **options) runs a Worker that begins with the last node."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            working(*arguments, **{"hosts": hosts[::-1], **options})
        )
