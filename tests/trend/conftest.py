"""A node with users and a clock that the test moves, which the tests of a file share."""

import pytest

from tests.support.rig import Rig
from tests.support.users import user_table
from tests.trend.clocked import Clock, ClockedBroker, Watcher

ROOT = {"login": "root", "passcode": "secret"}
USERS = user_table("root", "secret", admin=True) + user_table(
    "clerk", "secret", read=[f"/{kind}/clerk.>" for kind in ("queue", "topic", "stream")]
)


@pytest.fixture(scope="module")
def shared(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("trend")
    with Rig(folder) as rig:
        redis = (rig.cluster if pytestconfig.getoption("cluster") else rig.redis)(appendfsync="no")
        clock = Clock(folder)
        node = rig.enter_context(ClockedBroker(folder / "node", clock, redis=redis.url, config=USERS))
        watcher = Watcher(clock, node, "root")
        watcher.await_sample()
        yield watcher


@pytest.fixture
def watcher(shared):
    """It begins each test at a whole hour, with no sample in the last 48 but one."""
    shared.tick(49 * 3600 - shared.clock.now % 3600)
    return shared


@pytest.fixture
def client(rig, shared):
    return rig.connect(shared.node, headers=ROOT)
