"""Forms that warn before a slip, and keep what was typed after a refusal."""

import re

import pytest
from playwright.sync_api import expect

from tests.console.gestures import agree, bodies, move_to_new, press
from tests.support.calls import at
from tests.support.wire import DLQ


@pytest.fixture
def stream(producer, subscriber, name):
    """A stream with three entries, which its group "g" has yet to read."""
    subscriber(f"/stream/{name}", "client-individual", {"group": "g"}).disconnect()
    producer.send_all(f"/stream/{name}", "abc")
    return f"/stream/{name}"


def refusal(page):
    return page.get_by_role("dialog").get_by_role("alert")


def test_a_refused_name_or_target_can_be_mended(visit, api, producer, queue, name):
    producer.send(queue, "too large")
    page = visit("queues")
    press(page, "New queue")
    page.get_by_label("Name").fill(f"/queues/{name}")
    agree(page, "stays", "Create")
    expect(refusal(page)).to_contain_text("looks mistyped")
    expect(page.get_by_label("Name")).to_have_value(f"/queues/{name}")

    visit(f"queues/{name}")
    press(page, "Move all")
    move_to_new(page, f"{name}.small")
    expect(refusal(page)).to_contain_text("max_message_size")
    expect(page.get_by_label("To the queue")).to_have_value(f"{name}.small")
    move_to_new(page, f"{name}.large")

    expect(page.get_by_role("dialog")).to_be_hidden()
    assert api.bodies(f"{name}.large") == ["too large"]


def test_a_bad_time_is_kept_and_a_future_one_is_warned_of(visit, api, stream, name):
    page = visit(f"streams/{name}")
    press(page, "Rewind")
    box = page.get_by_label("To", exact=True)
    box.fill("yesterday")
    agree(page, "in your time zone", "Rewind")
    expect(refusal(page)).to_contain_text("is not a time")
    expect(refusal(page)).not_to_contain_text("UTC")
    expect(box).to_have_value("yesterday")

    box.fill("2999-01-01 09:30")
    box.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("in the future, so the group will skip")
    assert api.depths(f"/group/{name}/g")[0] == 3
    box.press("Enter")
    expect(page.get_by_text("0 messages to read")).to_be_visible()

    press(page, "Trim")
    page.get_by_label("Rule").select_option("before")
    page.get_by_role("textbox", name="Before").fill("2999-01-01")
    agree(page, "3 messages", "Trim")
    agree(page, "in the future, so every entry", "Cancel")
    assert api.depths(stream)[0] == 3


def test_now_is_a_time(visit, stream, name):
    page = visit(f"streams/{name}")
    press(page, "Rewind")

    page.get_by_label("To", exact=True).fill("now")
    page.keyboard.press("Enter")

    expect(page.get_by_text("0 messages to read")).to_be_visible()


@pytest.mark.parametrize("kind", ["queue", "stream"])
def test_what_is_in_use_is_refused_before_the_question(visit, subscriber, name, kind):
    subscriber(f"/{kind}/{name}", "client-individual", {"group": "g"} if kind == "stream" else {})
    page = visit(f"{kind}s/{name}")

    press(page, f"Delete {kind}")

    expect(refusal(page)).to_contain_text("It has consumers")
    expect(page.get_by_role("dialog").get_by_role("button", name="Delete")).to_be_disabled()


def test_invalid_json_is_sent_only_after_a_warning(visit, api, queue, name):
    api.do("PUT", at(queue))
    page = visit(f"send?destination={queue}")
    page.get_by_label("Headers").fill("content-type: application/json; charset=utf-8")
    page.get_by_label("Body").fill('{"order": 4711,}')

    press(page, "Send")
    expect(page.get_by_text("The content-type is JSON, and the body is not")).to_be_visible()
    assert api.bodies(name) == []
    press(page, "Send")

    expect(page.get_by_text("Sent to")).to_be_visible()
    assert api.bodies(name) == ['{"order": 4711,}']


def test_a_dead_letter_is_corrected_and_sent_back(visit, api, kill, queue, name):
    long = "x" * 40_000
    kill(queue, [f"tpyo\r\n{long}"])
    page = visit("dead-letters")
    press(page, "Correct")
    body, headers = (page.get_by_role("textbox", name=each) for each in ("Body", "Headers"))
    expect(body).to_have_value(f"tpyo\n{long}")

    body.fill(f"typo\n{long}")
    headers.fill("priority:high\nfixed:yes")
    agree(page, name, "Send back")
    expect(refusal(page)).to_contain_text("Priority must be")
    headers.fill("priority:7\nfixed:yes")
    agree(page, name, "Send back")

    expect(page.get_by_text(f"sent it back to {name}")).to_be_visible()
    expect(bodies(page)).to_have_count(0)
    (back,) = api.items(at(queue, "/messages"))
    assert back["body"] == f"typo\r\n{long}"
    assert (back["headers"]["priority"], back["headers"]["fixed"]) == ("7", "yes")


def test_a_correction_leaves_alone_what_the_form_cannot_hold(visit, api, kill, queue):
    awkward = {"lines": "a\nb", "padded": " c ", "a:b": "d"}
    headers = {"original-destination": queue, "dlqDeliveryFailureCause": "x", **awkward}
    api.do("POST", at(DLQ, "/import"), {"body": "a\rb\n", "headers": headers})
    page = visit("dead-letters")
    press(page, "Correct")

    box = page.get_by_role("textbox", name="Headers")
    box.fill(box.input_value() + "\nfixed:yes")
    press(page, "Send back")

    expect(page.get_by_text("Corrected the message")).to_be_visible()
    (back,) = api.items(at(queue, "/messages"))
    assert back["body"] == "a\rb\n"
    assert back["headers"].items() >= {**awkward, "fixed": "yes"}.items()


def test_a_dead_letter_that_is_moved_back_is_not_shown_as_dead(visit, kill, queue, name):
    kill(queue, ["hay"])
    page = visit("dead-letters")
    press(page, "Move")
    page.get_by_label("To the queue").fill(name)
    press(page.get_by_role("dialog"), "Move")
    expect(page.get_by_text("Moved 1 message")).to_be_visible()

    visit(f"queues/{name}")

    expect(bodies(page)).to_have_text(["hay"])
    expect(page.locator(".message")).not_to_contain_text(re.compile("Retry|Died"))
