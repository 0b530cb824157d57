"""A RECEIPT gives the message's id if its SEND asks."""

import pytest

from tests.support.layouts import JOBS, runs_on
from tests.support.talk import numbers
from tests.support.wire import encode

pytestmark = pytest.mark.cluster
layout = runs_on(JOBS)

ASK = {"receipt-message-id": "true"}


@pytest.mark.parametrize("more", [{}, {"JMSType": "rare"}, {"x-delay": 1}], ids=["plain", "rare", "delayed"])
def test_each_of_a_run_gets_the_id_that_its_consumer_sees(jobs, producer, more):
    jobs = jobs()
    worker, headers = jobs.worker(), {"destination": jobs.destination, **ASK, **more}
    producer.write(b"".join(encode("SEND", {**headers, "receipt": n}, n) for n in numbers(9)))

    given = {receipt["receipt-id"]: receipt["message-id"] for receipt in (producer.reply() for _ in range(9))}

    messages = worker.messages(9)
    # A job sends a copy, which names it.
    assert {each.text: each.get("scheduledJobId", each["message-id"]) for each in messages} == given
    assert not any("receipt-message-id" in each for each in messages)


def test_it_is_given_only_if_asked_for_and_never_to_a_repeat(producer, queue):
    asks = [{}, ASK, {"receipt-message-id": "false"}, *[{**ASK, "dedupe-id": "d"}] * 3]
    producer.write(b"".join(encode("SEND", {"destination": queue, "receipt": "r", **each}) for each in asks))

    assert ["message-id" in producer.reply() for _ in asks] == [False, True, False, True, False, False]


def test_a_commit_lists_those_of_its_transaction(producer, queue, drain):
    transaction = producer.begin()
    producer.send_all(queue, "abc", {**ASK, **transaction})
    producer.send(queue, "d", transaction)

    ids = producer.request("COMMIT", transaction)["message-id"].split(",")

    assert ids == [each["message-id"] for each in drain(queue)[:3]]


def test_the_http_send_gives_it(api, queue, drain):
    request = {"destination": queue, "headers": {"dedupe-id": "d"}}
    first, second = (api.do("POST", "send", request) for _ in range(2))

    assert (first["id"], second["id"]) == (drain(queue)[0]["message-id"], None)
