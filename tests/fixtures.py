"""Fixtures for a test folder's conftest.py to import. Each folder that does gets servers of its own."""

import pytest

from tests.support.rig import Rig
from tests.support.stored import Stored


@pytest.fixture(scope="package")
def servers(tmp_path_factory):
    """Like `rig`, but what it starts lasts for the folder's tests."""
    with Rig(tmp_path_factory.mktemp("servers")) as rig:
        yield rig


@pytest.fixture(scope="package")
def redis(servers, pytestconfig):
    return servers.cluster() if pytestconfig.getoption("cluster") else servers.redis()


@pytest.fixture
def stored(redis):
    return Stored(redis.client)
