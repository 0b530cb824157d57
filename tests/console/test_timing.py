"""The console when the user is quick, or the broker is slow or failing."""

import re
from unittest.mock import ANY

import pytest
from playwright.sync_api import expect

from tests.console.gestures import address, between_two_clicks, bodies, figure, press, row, stalled
from tests.support.servers import free_port
from tests.support.wire import texts


@pytest.fixture
def dead_letters(kill, queue):
    kill(queue, ["one", "two", "three"])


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

    with stalled(page, f"**/queues/{name}?*", "DELETE"):
        press(page, "Delete queue")
        press(page.get_by_role("dialog"), "Delete")
        page.get_by_role("link", name="Nodes").click()

    expect(page.get_by_text(f"Deleted {name}")).to_be_visible()
    assert page.evaluate("location.hash") == "#/nodes"


def test_a_slow_creation_does_not_pull_the_user_back(visit, name):
    page = visit("queues")

    with stalled(page, f"**/queues/{name}", "PUT"):
        press(page, "New queue")
        page.get_by_role("dialog").get_by_label("Name").fill(name)
        press(page, "Create")
        press(page, "Close")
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
    late = []
    page.route("**/queues/ActiveMQ.DLQ", lambda route: late.append(route), times=1)

    for body in ("one", "two"):
        with page.expect_request("**/queues/ActiveMQ.DLQ"):
            press(page.get_by_role("listitem").filter(has_text=body), "Retry")
    expect(page.locator("summary code")).to_have_text(["three"])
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
        ("Replay all", {"since": "1700000000000", "until": "1700000009000", "job": ANY, "again": True}),
    ],
)
def test_a_replay_reaches_what_is_shown_after_the_last_hour_has_moved_on(visit, page, queue, label, wanted):
    alike = {"destination": queue, "size": 1, "headers": {}, "encoding": "text"}
    found = [
        {"id": body, "body": body, "enqueued": time, **alike}
        for body, time in [("first", 1_700_000_000_000), ("second", 1_700_000_005_000)]
    ]
    findings = {"items": found, "next": None, "is_behind": False, "elsewhere": []}
    page.route(re.compile("/v1/history"), lambda route: route.fulfill(json=findings))
    span = {"count": 2, "since": "1700000000000", "until": "1700000009000", "warnings": []}
    page.route(re.compile(f"/history/count.*since={wanted['since']}"), lambda route: route.fulfill(json=span))
    visit(f"history?destination={queue}&since=1h")

    page.get_by_role("button", name=label, exact=True).last.click()
    with page.expect_request("**/replay") as replay:
        press(page.get_by_role("dialog"), "Replay")

    assert replay.value.post_data_json == {"destination": queue, **wanted}


def test_a_stall_is_announced_and_the_page_catches_up(visit, broker, producer, queue, name):
    producer.send(queue)
    page = visit(f"queues?filter={name}")
    expect(page.locator("#age")).to_contain_text("Updated")

    with broker.paused():
        producer.post("SEND", {"destination": queue})
        warning = re.compile(r"not answering\. These figures are \d+ s old")
        expect(page.locator("#stale")).to_contain_text(warning)

    # Resting in proportion to the stall would take far longer than these wait.
    expect(page.locator("#stale")).to_be_empty()
    producer.send(queue)
    expect(figure(page, "Ready")).to_have_text("3")


@pytest.mark.parametrize(
    "place",
    [
        *("overview", "queues", "queues/{name}", "dead-letters", "topics", "topics/{name}", "streams"),
        *("streams/{name}", "durables", "scheduled", "connections", "nodes"),
    ],
)
def test_every_page_gives_up_a_lost_request_and_asks_again(visit, page, name, place):
    page.clock.install()
    visit(place.format(name=name))
    expect(page.locator("#age")).to_contain_text("Updated")
    lost, is_losing = [], True
    own = re.compile("/api/v1/(?!session|warnings)")
    page.route(own, lambda route: lost.append(route) if is_losing else route.continue_())

    with page.expect_request(own):
        page.clock.fast_forward(60_000)
    with page.expect_event("requestfailed", lambda request: own.search(request.url)):
        page.clock.fast_forward(121_000)
    expect(page.locator("#stale")).to_contain_text(re.compile(r"These figures are \d min old"))
    is_losing = False
    page.clock.fast_forward(3000)

    expect(page.locator("#stale")).to_be_empty()


def test_a_broker_that_has_gone_is_reported(page, rig):
    node = rig.broker(http_port=free_port())
    page.goto(address(node, "send"))
    page.get_by_label("Destination").fill("lost")
    node.kill()

    press(page, "Send")

    expect(page.get_by_text("may or may not have been done")).to_be_visible()
    page.get_by_role("link", name="Nodes").click()
    expect(page.locator("#stale")).to_contain_text("The broker is not answering")


def test_send_shows_that_it_is_busy(visit, broker, drain, queue):
    page = visit(f"send?destination={queue}")
    page.get_by_label("Body").fill("once")

    with broker.paused():
        press(page, "Send")
        expect(page.get_by_role("button", name="Sending…")).to_be_disabled()
        page.keyboard.press("Enter")

    expect(page.get_by_text("Sent to")).to_be_visible()
    assert texts(drain(queue)) == ["once"]


def test_dead_letters_come_and_go_by_themselves(visit, kill, queue, name):
    page = visit("dead-letters")
    expect(page.get_by_text("No dead letters")).to_be_visible()

    kill(queue, ["one"])
    expect(bodies(page)).to_have_text(["one"])
    kill(queue, ["two"])

    expect(bodies(page)).to_have_text(["one", "two"])
    expect(page.locator("h2 .badge")).to_have_text("2 messages")
    expect(row(page, name).get_by_role("cell").nth(1)).to_have_text("2")


def test_a_list_follows_its_count_except_while_a_message_is_being_read(visit, producer, queue, name):
    producer.send(queue, "one")
    page = visit(f"queues/{name}")
    expect(bodies(page)).to_have_text(["one"])
    producer.send(queue, "two")
    expect(bodies(page)).to_have_text(["one", "two"])
    expect(page.get_by_text("2 ready messages")).to_be_visible()

    bodies(page).first.click()
    producer.send(queue, "three")
    expect(page.get_by_text("Changed since this list was read")).to_be_visible()
    expect(bodies(page)).to_have_count(2)
    press(page, "Update")

    expect(bodies(page)).to_have_count(3)
    expect(page.locator("pre")).to_have_text("one")
