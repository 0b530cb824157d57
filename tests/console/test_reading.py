"""Searching and reading messages, with a pointer or a keyboard."""

import json
from urllib.parse import quote

from playwright.sync_api import expect

from tests.console.gestures import address, agree, bodies, press, row, search
from tests.support.calls import Api, at
from tests.support.servers import free_port
from tests.support.wire import DLQ


def test_text_copied_from_an_indented_body_is_found_and_deleted(visit, api, producer, queue, name):
    producer.send_all(queue, ['{"order":4711,"items":["hay"]}', '{"order":4712,"items":["hay"]}'])
    page = visit(f"queues/{name}")
    bodies(page).first.click()
    copied = " ".join(page.locator(".body").inner_text().splitlines()[1:4])
    assert '": 4711' in copied

    search(page, "Search bodies", copied)

    expect(page.get_by_text("1 ready message matches")).to_be_visible()
    press(page, "Delete matching")
    agree(page, "1 ready message", "Delete")
    expect(page.get_by_text("Deleted 1 message")).to_be_visible()
    assert api.bodies(name) == ['{"order":4712,"items":["hay"]}']


def test_matches_under_another_tab_are_offered(visit, producer, queue, name):
    producer.send(queue, "hay")
    producer.send(queue, "order 4711", {"x-delay": 3_600_000})
    page = visit(f"queues/{name}?contains=4711")

    press(page, "1 delayed message matches")

    expect(bodies(page)).to_have_text(["order 4711"])
    expect(page.get_by_role("radio", name="Delayed")).to_be_checked()


def test_a_link_to_a_connection_lists_no_other(rig, page):
    broker = rig.broker(http_port=free_port())
    for number in range(31):
        rig.connect(broker, headers={"client-id": f"client-{number}"})
    ids = [each["id"] for each in Api(broker).items("connections")]
    short = next(each for each in ids if any(other != each and other.startswith(each) for other in ids))

    page.goto(address(broker, f"connections?filter={short}"))

    expect(row(page, "client-")).to_have_count(1)


def test_a_long_body_is_shown_whole_and_downloaded(visit, producer, queue, name):
    body = "é" * 40_000 + "the end"
    producer.send_all(queue, ["x" * 80_007, body])
    page = visit(f"queues/{name}")
    bodies(page).last.click()
    expect(page.locator(".body")).not_to_contain_text("the end")

    press(page, "Show whole body")
    expect(page.locator(".body")).to_have_text(body)
    with page.expect_download() as saving:
        press(page, "Download")

    assert saving.value.path().read_bytes() == body.encode()


def test_a_jobs_long_body_is_shown_whole(visit, api, producer, topic, name):
    producer.send(topic, "x" * 40_000 + "the end", {"x-delay": 3_600_000})
    page = visit(f"scheduled?filter={name}")
    bodies(page).click()

    press(page, "Show whole body")

    expect(page.locator(".body")).to_contain_text("the end")


def test_a_stream_is_read_newest_first_and_from_a_place(visit, api, producer, name):
    producer.send_all(f"/stream/{name}", [*map(str, range(55))])
    offset = api.items(at(f"/stream/{name}", "/messages"))[2]["headers"]["offset"]
    page = visit(f"streams/{name}")

    page.get_by_label("Order").select_option("Newest first")
    expect(bodies(page).first).to_have_text("54")
    press(page, "Next")
    expect(bodies(page)).to_have_text(list("43210"))
    search(page, "From", offset)
    expect(bodies(page)).to_have_text(list("210"))
    page.reload()
    expect(bodies(page)).to_have_text(list("210"))
    search(page, "From", "2020-01-01 09:30")
    expect(page.get_by_text("none from there on")).to_be_visible()


def test_a_durables_page_has_its_plain_names_topic_and_selector(visit, api, topic, name):
    terms = {"client_id": f"café/{name}", "name": "prices & more", "topic": topic, "selector": "eur > 5"}
    made = api.do("POST", "durables", terms)

    page = visit(f"durables/{quote(made['name'], safe='')}")

    expect(page.get_by_role("heading", level=1)).to_have_text(f"prices & more of café/{name}")
    expect(page.locator(".heading p")).to_contain_text(f"A durable subscription to {topic} where eur > 5")


def test_one_queues_dead_letters_are_retried_together_and_the_rest_deleted(visit, api, kill, queue, name):
    kill(queue, ["nacked"])
    kill(f"{queue}.other", ["foreign"])
    headers = {"original-destination": queue, "dlqDeliveryFailureCause": "expired"}
    api.do("POST", at(DLQ, "/import"), json.dumps({"body": "expired", "headers": headers}).encode())
    page = visit("dead-letters")

    press(row(page, "Expired"), "Retry all from this queue")
    agree(page, "2 dead letters", "Retry")
    expect(bodies(page)).to_have_text(["foreign"])
    press(page, "Delete all")
    agree(page, "1 ready message", "Delete")

    expect(page.get_by_text("Deleted 1 message")).to_be_visible()
    assert (api.bodies(name), api.bodies(DLQ)) == (["nacked", "expired"], [])


def test_the_focus_stays_with_a_row_that_moves_or_changes(visit, api, producer, queue, name):
    producer.send_all(f"{queue}.a", "12")
    producer.send(f"{queue}.b", "1")
    page = visit(f"queues?filter={name}")
    link = page.get_by_role("link", name=f"{name}.b")
    link.focus()

    producer.send_all(f"{queue}.b", "23")
    api.do("POST", at(f"{queue}.b", "/pause"))

    expect(row(page, name).first).to_contain_text("paused")
    expect(link).to_be_focused()


def test_the_focus_goes_to_the_next_line_when_its_own_has_gone(visit, producer, queue, name):
    producer.send_all(queue, "abc")
    page = visit(f"queues/{name}")

    press(page.locator(".message").nth(1), "Delete")
    agree(page, "gone for good", "Delete")

    expect(bodies(page)).to_have_text(["a", "c"])
    expect(page.locator(".message").last).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.locator(".message summary").last).to_be_focused()
