"""The setting `virtual_topic_prefix`. The cases that ActiveMQ shares are in tests/peers."""

import pytest

from broker.config.loading import validate
from broker.model.errors import StartupError
from tests.support.users import as_user, user_table

USERS = user_table("guest", "guest", admin=True) + user_table(
    "ann", read=["/queue/Consumer.>", "/topic/VirtualTopic.open.>"]
)
SHORT, LONG = "/queue/Consumer.a.VirtualTopic.t", "/queue/Consumer.a.b.VirtualTopic.t"


def warnings(node):
    return [(each["queue"], each["cause"]) for each in node.events() if "collects nothing" in each["event"]]


def test_the_log_names_the_prefix_and_a_new_one_leaves_bound_queues_collecting(rig):
    redis = rig.redis()
    old = rig.broker(redis=redis.url, config=USERS)
    for queue in SHORT, LONG, LONG, "/queue/DLQ.Consumer.a.VirtualTopic.t":
        rig.subscriber(old, queue).disconnect()
    rig.connect(old).send("/topic/VirtualTopic.t", "before")
    assert warnings(old) == [(LONG, 'its name needs the setting virtual_topic_prefix = "Consumer.*.*."')]
    old.process.terminate()
    old.process.wait(30)

    new = rig.broker(redis=redis.url, config=USERS, virtual_topic_prefix="Consumer.*.*")
    short, long = rig.subscriber(new, SHORT), rig.subscriber(new, LONG)
    rig.connect(new).send("/topic/VirtualTopic.t", "after")

    assert [short.message().text, short.message().text, long.message().text] == ["before", "after", "after"]
    assert not warnings(new)
    for queue in (
        SHORT,
        LONG,
        "/queue/Consumer.a.c.VirtualTopic.u",
        "/queue/Consumer.a.*.*.t",
        "/queue/Consumer.a.>",
    ):
        error = rig.connect(new, headers=as_user("ann")).refused(
            "SUBSCRIBE", {"id": "s", "destination": queue}
        )
        assert "may not read '/topic/VirtualTopic." in error["message"]
    rig.connect(new, headers=as_user("ann")).subscribe("/queue/Consumer.a.b.VirtualTopic.open.*")


@pytest.mark.parametrize("prefix", ["", "Consumer.>", "Consumer..", "/queue/Consumer.*.", "Consumer*."])
def test_a_malformed_prefix_is_refused(prefix):
    with pytest.raises(StartupError, match="words and stars"):
        validate({"virtual_topic_prefix": prefix}, {"virtual_topic_prefix": "in a test"})
