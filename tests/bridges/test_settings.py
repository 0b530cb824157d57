import asyncio

import pytest

from broker.admin.checkup import findings
from broker.config.loading import validate
from broker.config.profile import differences, profile_of
from broker.model.errors import StartupError

GOOD = {"name": "old", "url": "stomp://me:s3cret@old", "inbound": ["orders"]}


def load(*changes):
    return validate({"bridges": [GOOD | each for each in changes]}, {"bridges": "in the file"})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ([{"url": "amqp://me:s3cret@old"}], "stomp://USER"),
        ([{"url": "me:s3cret@old:port"}], "stomp://USER"),
        ([{"passcode": "s3cret"}], "only one of"),
        ([{"password": "s3cret"}], "did you mean 'passcode'"),
        ([{"inbound": []}], "carries nothing"),
        ([{"outbound": ["/queue/orders"]}], "round for ever"),
        ([{"inbound": ["orders", "/queue/orders"]}], "listed 2 times"),
        *(
            ([{"inbound": [name]}], "plain name")
            for name in ("a.>", "/topic/a.#", "/stream/a", "/topic/", "a,b")
        ),
        ([{"inbound": ["/topic/ActiveMQ.Advisory.Queue"]}], "a broker's own"),
        ([{"ca_file": "ca.pem"}], r"stomp\+ssl"),
        ([{}, {}], "2 bridges named"),
        ([{}, {"name": "back", "inbound": [], "outbound": ["orders"]}], "both carry /queue/orders"),
    ],
)
def test_a_bad_bridge_is_explained_without_its_password(changes, words):
    with pytest.raises(StartupError, match=words) as refusal:
        load(*changes)
    assert "s3cret" not in str(refusal.value)


def test_a_queue_may_come_from_one_broker_and_go_to_another():
    settings = load({}, {"name": "new", "url": "new", "inbound": [], "outbound": ["orders"]})
    assert [len(each.flows) for each in settings.bridges] == [1, 1]
    assert "s3cret" not in repr(settings)


def test_nodes_must_agree_on_what_is_carried_but_not_on_the_way_there():
    first, by_proxy, other = (
        profile_of(load(each)) for each in ({}, {"url": "proxy"}, {"inbound": ["more"]})
    )
    assert (differences(first, by_proxy), differences(first, other)) == ([], ["[[bridges]] old"])


def test_a_check_reads_the_files_of_a_bridge(tmp_path):
    settings = load({"url": "stomp://me@old", "passcode_file": str(tmp_path / "missing")})

    async def first_findings():
        return [await anext(found) for found in [findings(settings)] * 2]

    level, text = asyncio.run(first_findings())[1]
    assert (level, "passcode_file of the bridge old" in text) == ("warning", True)
