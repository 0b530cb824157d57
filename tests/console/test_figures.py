"""Figures and words that must agree with what has happened."""

import re

from playwright.sync_api import expect

from tests.console.gestures import agree, bodies, figure, press, row
from tests.support.calls import at


def test_a_wildcard_row_has_the_traffic_of_its_topics(visit, producer, subscriber, topic, name):
    subscriber(f"{topic}.*")
    producer.send_all(f"{topic}.a", "abc")
    producer.send_all(f"{topic}.b", "de")
    page = visit(f"topics?filter={name}")

    expect(row(page, f"{name}.*").locator(".number")).to_have_text(["1", "5", "5", "0"])


def test_a_retry_keeps_the_time_of_sending(visit, api, queue, name):
    headers = {"timestamp": "1700049600000", "original-destination": queue, "dlqDeliveryFailureCause": "x"}
    api.do("POST", at(f"{queue}.dead", "/import"), {"body": "old", "headers": headers})
    api.do("POST", at(f"{queue}.dead", "/retry"))
    page = visit(f"queues/{name}")

    bodies(page).click()

    expect(page.locator(".contents")).to_contain_text(re.compile(r"Sent2023-11-1.*Enqueued20"))


def test_a_released_consumer_is_shown_as_stalled(visit, producer, subscriber, queue, name):
    producer.send(queue, "hay")
    worker = subscriber(queue, "client-individual")
    message = worker.message()
    page = visit(f"queues/{name}")

    press(page, "Release")
    agree(page, "1 message", "Release")

    expect(page.get_by_text("stalled", exact=True)).to_be_visible()
    expect(page.get_by_text("or only stalled ones")).to_be_visible()
    expect(page.get_by_text("nothing is subscribed")).to_be_hidden()
    worker.ack(message)
    expect(page.get_by_text("stalled", exact=True)).to_be_hidden()
    expect(figure(page, "Consumers")).to_have_text("1")


def test_a_queue_that_existed_is_not_said_to_be_created(visit, producer, queue, name):
    producer.send(queue, "hay")
    page = visit("queues")

    press(page, "New queue")
    page.get_by_label("Name").fill(name)
    page.keyboard.press("Enter")

    expect(page.locator(".toast.done")).to_contain_text(f"{name} existed already")


def test_expired_messages_that_were_kept_count_as_dead_lettered(visit, kill, producer, queue, name):
    kill(queue, ["refused"])
    for persistent in "true", "false":
        producer.send(queue, "late", {"expiration": 1, "persistent": persistent})
    page = visit(f"queues/{name}")

    expect(page.locator(".heading p")).to_contain_text("2 expired")
    expect(figure(page, "Dead-lettered")).to_have_text("2")
