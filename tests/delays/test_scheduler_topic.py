"""What ActiveMQ's scheduler topic does here beyond the cases in tests/peers: grants, scale and a kill."""

import pytest

from tests.support.layouts import Layout, runs_on
from tests.support.scheduler_topic import HOUR, TOPIC, ask, browse_jobs
from tests.support.talk import EACH, numbers
from tests.support.users import user_table
from tests.support.wire import now_ms, texts

pytestmark = pytest.mark.cluster

SHOP = ["/queue/shop.>", "/topic/shop.>"]
USERS = (
    user_table("guest", "guest", admin=True)
    + user_table("shop", "guest", read=SHOP, write=SHOP)
    + user_table("writer", "guest", write=SHOP)
    + user_table("reader", "guest", read=SHOP)
)
layout = runs_on(Layout("scheduler-topic", config=USERS, settings={"lease": "2s"}))

LATER = {"x-delay": HOUR}


@pytest.fixture(autouse=True)
def no_jobs_afterwards(connect):
    yield
    ask(connect(), "REMOVEALL")


@pytest.mark.parametrize("kind", ["queue", "topic"])
@pytest.mark.parametrize("action", ["REMOVE", "REMOVEALL"])
@pytest.mark.parametrize(
    ("user", "sees", "removes"), [("shop", "sw", "sw"), ("writer", "w", "w"), ("reader", "sw", "")]
)
def test_a_user_sees_and_removes_within_its_grants(connect, kind, action, user, sees, removes):
    for sender, name in ("guest", "bank.a"), ("shop", "shop.a"), ("writer", "shop.a"):
        connect(headers={"login": sender}).send(f"/{kind}/{name}", sender[0], LATER)
    client, admin = connect(headers={"login": user}), connect()

    assert sorted(texts(browse_jobs(client))) == [*sees]
    for job in browse_jobs(admin):
        ask(client, action, scheduledJobId=job["scheduledJobId"])

    assert set(texts(browse_jobs(admin))) == set("gsw") - set(removes)


def test_a_browse_may_not_be_sent_where_its_user_may_not_write(connect):
    request = {"destination": TOPIC, "AMQ_SCHEDULER_ACTION": "BROWSE", "reply-to": "/queue/bank.a"}
    assert "may not write" in str(connect(headers={"login": "shop"}).refused("SEND", request))


def test_a_retry_is_no_job(producer, subscriber, queue, counter):
    worker = subscriber(queue, EACH)
    producer.send(queue, "a", {"x-delay": 1})
    worker.nack(message := worker.message(), LATER)

    ask(producer, "REMOVE", scheduledJobId=message["scheduledJobId"])
    ask(producer, "REMOVEALL")

    assert (browse_jobs(producer), counter(queue, "dropped")) == ([], 0)


def test_thousands_are_shown_in_order_and_the_last_is_found(producer, consumer, queue, topic):
    producer.send_all(queue, numbers(2500), LATER)
    producer.send(topic, "x" * 100_000, {"x-delay": 2 * HOUR})
    producer.send(queue, "y" * 100_000, {"x-delay": 3 * HOUR})
    jobs = browse_jobs(consumer)
    assert texts(jobs) == [*numbers(2500), "x" * 100_000, "y" * 100_000]

    ask(producer, "REMOVE", scheduledJobId=jobs[-1]["scheduledJobId"])
    ask(producer, "REMOVEALL", ACTION_END_TIME=now_ms() + HOUR)

    assert texts(browse_jobs(consumer)) == ["x" * 100_000]


def test_removeall_stops_jobs_that_are_always_on_the_move_through_a_kill(
    rig, doomed, connect, subscriber, topic
):
    reader = subscriber(topic)
    rig.connect(doomed).send_all(topic, "ab", {"AMQ_SCHEDULED_PERIOD": 5, "AMQ_SCHEDULED_REPEAT": 5000})
    reader.messages(20)
    doomed.kill()

    ask(connect(), "REMOVEALL")

    assert browse_jobs(connect()) == []
    connect().send(topic, "end")
    reader.until("end")
    assert len(reader.gather()) <= 2  # Another node's relay may still have been on its way.


@pytest.mark.parametrize(
    ("headers", "complaint"),
    [
        ({"AMQ_SCHEDULER_ACTION": "BROWSE"}, "needs a reply-to"),
        ({"AMQ_SCHEDULER_ACTION": "REMOVE"}, "needs the header 'scheduledJobId'"),
        ({"AMQ_SCHEDULER_ACTION": "PURGE"}, "must be BROWSE, REMOVE or REMOVEALL"),
        ({"AMQ_SCHEDULER_ACTION": "REMOVEALL", "ACTION_END_TIME": "soon"}, "ACTION_END_TIME must be"),
    ],
)
def test_a_request_that_cannot_be_carried_out_says_why(producer, headers, complaint):
    assert complaint in str(producer.refused("SEND", {"destination": TOPIC, **headers}))
