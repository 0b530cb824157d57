"""The console when the user is quick, or the broker is slow or failing."""

import re

import pytest
from playwright.sync_api import expect

from tests.console.gestures import between_two_clicks, press, stalled
from tests.support.wire import DLQ, texts


@pytest.fixture
def dead_letters(producer, subscriber, drain, queue):
    """The dead-letter queue holds "one", "two" and "three" from `queue`, and nothing else."""
    drain(DLQ)
    producer.send_all(queue, ["one", "two", "three"])
    worker = subscriber(queue, "client-individual")
    for message in worker.messages(3):
        worker.nack(message, {"requeue": "false"})
    worker.disconnect()
    yield
    drain(DLQ)


def test_a_double_click_sends_once(visit, drain, queue):
    page = visit(f"send?destination={queue}")
    page.get_by_label("Body").fill("once")

    with between_two_clicks(page.get_by_role("button", name="Send")):
        expect(page.get_by_text("Sent to")).to_be_visible()
    page.get_by_label("Destination").fill(f"{queue}.later")
    press(page, "Send")

    expect(page.get_by_role("link", name=".later")).to_be_visible()
    assert texts(drain(queue)) == ["once"]


def test_a_double_click_does_not_retry_the_message_that_moves_up(visit, dead_letters, drain, queue):
    page = visit("dead-letters")

    with between_two_clicks(page.get_by_role("button", name="Retry", exact=True).first):
        expect(page.locator("summary code")).to_have_text(["two", "three"])
    press(page.get_by_role("listitem").filter(has_text="three"), "Retry")

    expect(page.locator("summary code")).to_have_text(["two"])
    assert texts(drain(queue)) == ["one", "three"]


def test_a_button_waits_for_its_change(visit, dead_letters):
    page = visit("dead-letters")
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request))

    with stalled(page, "**/retry", "POST"):
        page.get_by_role("button", name="Retry", exact=True).first.focus()
        page.keyboard.press("Enter")
        page.keyboard.press("Enter")

    expect(page.get_by_text("Retried 1 message")).to_be_visible()
    assert len(posts) == 1


def test_a_question_goes_with_its_page(visit, producer, drain, queue, name):
    producer.send(queue, "kept")
    visit("nodes")
    page = visit(f"queues/{name}")
    press(page, "Purge")

    page.go_back()

    expect(page.get_by_role("heading", level=1)).to_have_text("Nodes")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert texts(drain(queue)) == ["kept"]


def test_a_slow_deletion_does_not_pull_the_user_back(visit, producer, queue, name):
    producer.send(queue)
    page = visit(f"queues/{name}")

    with stalled(page, f"**/queues/{name}", "DELETE"):
        press(page, "Delete queue")
        press(page.get_by_role("dialog"), "Delete")
        page.get_by_role("link", name="Nodes").click()

    expect(page.get_by_text(f"Deleted {name}")).to_be_visible()
    assert page.evaluate("location.hash") == "#/nodes"


def test_a_slow_creation_does_not_pull_the_user_back(visit, name):
    page = visit()

    with stalled(page, f"**/queues/{name}", "PUT"):
        press(page, "New queue")
        page.get_by_role("dialog").get_by_label("Name").fill(name)
        press(page, "Create")
        page.get_by_role("link", name="Nodes").click()

    expect(page.get_by_text(f"Created {name}")).to_be_visible()
    assert page.evaluate("location.hash") == "#/nodes"


def test_the_buttons_of_one_search_do_not_act_on_the_next(visit, producer, queue, name):
    producer.send(queue, "eu", {"region": "eu"})
    page = visit(f"queues/{name}")
    page.get_by_label("Selector").fill("region = 'eu'")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Delete matching")).to_be_visible()

    with stalled(page, re.compile("/messages")):
        page.get_by_label("Selector").fill("")
        page.keyboard.press("Enter")
        expect(page.get_by_role("button", name="Delete matching")).to_have_count(0)

    expect(page.get_by_role("button", name="Move all")).to_be_visible()


def test_a_late_count_of_dead_letters_does_not_replace_a_newer_one(visit, dead_letters):
    page = visit("dead-letters")
    expect(page.locator("summary code")).to_have_count(3)
    page.wait_for_load_state("networkidle")
    late = []
    page.route("**/queues/ActiveMQ.DLQ", lambda route: late.append(route), times=1)

    for left in (2, 1):
        page.get_by_role("button", name="Retry", exact=True).first.click()
        expect(page.locator("summary code")).to_have_count(left)
    expect(page.locator("h2 .badge")).to_have_text("1 message")
    late[0].fulfill(json={"ready": 2})
    page.evaluate("fetch('healthz').then(() => {})")

    assert page.locator("h2 .badge").text_content() == "1 message"


def test_a_failing_overview_is_reported(visit, page):
    page.route("**/overview", lambda route: route.fulfill(status=503, json={"error": "Redis is unavailable"}))

    expect(visit().get_by_text("Redis is unavailable")).to_be_visible()


@pytest.mark.parametrize(
    ("label", "wanted"),
    [
        ("Replay", {"id": "second", "since": "1700000005000"}),
        ("Replay all", {"since": "1700000000000", "until": "1700000009000"}),
    ],
)
def test_a_replay_reaches_what_is_shown_after_the_last_hour_has_moved_on(visit, page, queue, label, wanted):
    found = [
        {"id": body, "body": body, "enqueued": time, "size": 1, "headers": {}, "encoding": "text"}
        for body, time in [("first", 1_700_000_000_000), ("second", 1_700_000_005_000)]
    ]
    page.route(re.compile("/v1/history"), lambda route: route.fulfill(json={"items": found, "next": None}))
    span = {"count": 2, "since": "1700000000000", "until": "1700000009000"}
    page.route(re.compile("/history/count.*since=1700000000000"), lambda route: route.fulfill(json=span))
    visit(f"history?destination={queue}&since=1h")

    page.get_by_role("button", name=label, exact=True).last.click()
    with page.expect_request("**/replay") as replay:
        press(page.get_by_role("dialog"), "Replay")

    assert replay.value.post_data_json == {"destination": queue, **wanted}
