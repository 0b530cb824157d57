import pytest

from tests.peers.conftest import HAS_PEERS
from tests.peers.django import run_django_stomp
from tests.peers.slips import *  # noqa: F403
from tests.support.wire import texts


@pytest.fixture(params=["hoofbeat", "activemq", "activemq6"] if HAS_PEERS else ["hoofbeat"])
def nodes(request, ours, real):
    return [ours("activemq") if request.param == "hoofbeat" else real(request.param)]


def test_jms_names_set_the_usual_headers(producer, subscriber, queue):
    jms = {"Type": "order", "CorrelationID": "c", "Priority": 7, "Expiration": 4102444800000, "Timestamp": 5}
    jms |= {"ReplyTo": "queue://r", "DeliveryMode": "PERSISTENT"}
    producer.send(queue, "other", {"type": "refund"})
    producer.send(queue, "a", {"type": "loses", **{f"JMS{name}": value for name, value in jms.items()}})

    message = subscriber(queue, headers={"selector": "JMSType = 'order'"}).message()

    expected = {"type": "order", "correlation-id": "c", "priority": "7", "expires": "4102444800000"}
    expected |= {"timestamp": "5", "reply-to": "/queue/r", "persistent": "true"}
    assert message.headers.items() >= expected.items()
    assert not [name for name in message.headers if name.startswith("JMS")]


def test_an_application_s_own_headers_are_data(producer, subscriber, queue):
    own = {"broadcast": "all", "expiration": "2027-01-31", "user-id": "7", "destination-type": "port"}
    producer.send(queue, "a", {**own, "priority": -1, "expires": -1})

    assert subscriber(queue).message().headers.items() >= {**own, "priority": "0"}.items()


def test_options_are_not_part_of_a_name(producer, subscriber, queue):
    producer.send(f"{queue}?x=1", "a")
    producer.send(f"{queue}?what", "b")

    assert texts(subscriber(f"{queue}?y=2").messages(2)) == ["a", "b"]


@pytest.mark.parametrize("entry", ["0 12 * * ?", "0 12 ? * 1"])
def test_a_question_mark_in_a_cron_entry_is_any(producer, queue, entry):
    assert producer.request("SEND", {"destination": queue, "AMQ_SCHEDULED_CRON": entry}).command == "RECEIPT"


def test_connected_echoes_a_request_id(connect):
    assert connect(headers={"request-id": "7"}).connected["response-id"] == "7"


def test_a_subscription_needs_an_id(consumer, queue):
    assert "id" in consumer.refused("SUBSCRIBE", {"destination": queue})["message"]


def test_each_django_listener_gets_all_of_a_topic(nodes, topic):
    assert run_django_stomp(nodes[0], topic, topic) == [[0, 1, 2, 3]] * 2


def test_django_listeners_share_a_virtual_topic_s_queue(nodes, name):
    shares = run_django_stomp(
        nodes[0], f"/queue/Consumer.A.VirtualTopic.{name}", f"/topic/VirtualTopic.{name}"
    )

    assert sorted(shares[0] + shares[1]) == [0, 1, 2, 3]
