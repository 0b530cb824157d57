"""A change to many messages takes what the screen names, and says how many that is before and after."""

import re

import pytest
from playwright.sync_api import expect

from tests.console.gestures import agree, move_to_new, press, stalled
from tests.support.wire import DLQ, texts

LATER = {"AMQ_SCHEDULED_DELAY": 600_000}


@pytest.fixture
def regions(visit, producer, queue, name):
    """The queue's page, searched for its one "eu" message. It also has two "us", and a delayed one."""
    for region in ("eu", "us", "us"):
        producer.send(queue, region, {"region": region})
    producer.send(queue, "later", {"region": "us", **LATER})
    page = visit(f"queues/{name}")
    page.get_by_label("Selector").fill("region = 'eu'")
    page.keyboard.press("Enter")
    expect(page.locator("summary code")).to_have_text(["eu"])
    return page


def test_a_selector_counts_without_enter(regions, drain, queue, name):
    regions.get_by_label("Selector").fill("region = 'us'")
    press(regions, "Delete matching")
    agree(regions, f"2 ready messages in {name} matching region = 'us'", "Delete")

    expect(regions.get_by_text("Deleted 2 messages")).to_be_visible()
    assert texts(drain(queue)) == ["eu"]
    regions.get_by_role("radio", name="Delayed").check()
    expect(regions.locator("summary code")).to_have_text(["later"])
    press(regions, "Delete matching")
    agree(regions, "1 delayed message in", "Delete")
    expect(regions.get_by_text("Deleted 1 message")).to_be_visible()


def test_an_emptied_selector_changes_the_buttons_at_once(regions):
    regions.get_by_label("Selector").fill("")

    expect(regions.get_by_role("button", name="Delete matching")).to_have_count(0)
    press(regions, "Move all")
    expect(regions.get_by_role("dialog")).to_contain_text("3 ready messages")


def test_nothing_can_be_agreed_to_without_a_count(regions):
    delete = regions.get_by_role("dialog").get_by_role("button", name="Delete")
    regions.get_by_label("Selector").fill("region = ")
    with stalled(regions, re.compile("/count")):
        press(regions, "Delete matching")
        expect(delete).to_be_disabled()

    expect(regions.get_by_role("dialog")).to_contain_text("selector")
    expect(delete).to_be_disabled()


@pytest.mark.parametrize("label", ["Purge", "Delete queue"])
def test_emptying_a_queue_gives_the_count(regions, label):
    press(regions, label)
    expect(regions.get_by_role("dialog")).to_contain_text("4 messages")


def test_a_move_that_stops_says_how_many_moved(regions, name):
    regions.get_by_label("Selector").fill("")
    regions.keyboard.press("Enter")
    press(regions, "Move all")
    move_to_new(regions, f"{name}.short")

    expect(regions.locator("dialog .problem")).to_contain_text(re.compile("Moved 2 messages, .*full"))


def test_one_copy_of_a_dead_letter_is_retried_or_deleted_alone(visit, producer, subscriber, drain, queue):
    drain(DLQ)
    producer.send(",".join(f"{queue}.{each}" for each in "abcd"), "poison")
    for each in "abcd":
        worker = subscriber(f"{queue}.{each}", "client-individual")
        worker.nack(worker.message(), {"requeue": "false"})
        worker.disconnect()
    producer.send(DLQ, "never died")
    page = visit("dead-letters")
    origins = page.locator(".cause a")

    press(page.get_by_role("listitem").nth(1), "Retry")
    expect(origins).to_have_text([re.compile(f"[.]{each}$") for each in "acd"])
    press(page.get_by_role("listitem").nth(1), "Delete")
    press(page.get_by_role("dialog"), "Delete")
    expect(origins).to_have_text([re.compile(f"[.]{each}$") for each in "ad"])
    press(page, "Retry all")
    agree(page, "2 dead letters", "Retry")

    expect(page.get_by_text("Retried 2 messages")).to_be_visible()
    assert [len(drain(f"{queue}.{each}")) for each in "abcd"] == [1, 1, 0, 1]
    assert texts(drain(DLQ)) == ["never died"]


@pytest.mark.parametrize("kind", ["queue", "topic"])
def test_short_pages_are_followed(visit, page, producer, name, kind):
    producer.send_all(f"/{kind}/{name}", [f"{name} {n}" for n in range(5)], LATER if kind == "topic" else {})
    page.route(
        re.compile(r"/(messages|scheduled)\?"),
        lambda route: route.continue_(url=re.sub(r"limit=\d+", "limit=2", route.request.url)),
    )

    visit(f"queues/{name}" if kind == "queue" else f"scheduled?filter={name}")

    expect(page.locator("summary code", has_text=name)).to_have_count(5)
