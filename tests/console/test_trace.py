"""The page of a message's trace, the links to it, the live view, and the charts of topics and streams."""

import re

import pytest
from playwright.sync_api import expect

from tests.console.gestures import agree, bodies, press, row, search, stalled
from tests.support.calls import at
from tests.support.talk import EACH, numbers

BOX = "Message id, correlation id or key"
MARKUP = "<img src=x onerror=alert(1)> &#?"


def sentences(page):
    return page.locator(".story li p")


def test_a_search_tells_a_story_in_text_and_ends_with_where_it_is(visit, connect, queue, name):
    connect().send(queue, "", {"correlation-id": name + MARKUP})
    (worker := connect(headers={"client-id": name + MARKUP})).subscribe(queue, EACH)
    message = worker.message()
    page = visit()

    page.get_by_role("navigation").get_by_role("link", name="Trace").click()
    search(page, BOX, name + MARKUP)

    holder = name + MARKUP
    expect(sentences(page)).to_contain_text(["Sent by", f"Delivered to {holder}", f"It is with {holder}"])
    expect(page.get_by_text("The trace reaches back to 20")).to_be_visible()
    expect(page.locator("main img")).to_have_count(0)
    worker.ack(message)
    press(page, "Search")
    expect(sentences(page).last).to_have_text("It has left: it was acknowledged.")
    page.set_viewport_size({"width": 390, "height": 800})
    page.reload()
    expect(sentences(page)).to_have_count(4)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_gaps_are_named_and_finding_nothing_says_what_to_try(visit, api, producer, queue, name):
    producer.send(queue, "", {"correlation-id": name})
    producer.send_all(queue, numbers(30_000))
    api.do("DELETE", at(queue))
    page = visit(f"trace?id={name}")
    expect(sentences(page).last).to_contain_text("the trace does not say how it left")
    expect(page.get_by_text(f"{queue} was sampled between")).to_be_visible()

    search(page, BOX, f"no-{name}")

    expect(page.locator(".advice")).to_contain_text(
        re.compile("has no message.*never sent.*Search the bodies")
    )
    expect(page.get_by_text(f"{queue} was sampled between")).to_be_visible()


@pytest.mark.parametrize(
    ("place", "ending"),
    [
        ("dead-letters", "waiting in the queue"),
        ("streams/{}", "kept in the stream"),
        ("scheduled?filter={}", "is a job"),
    ],
)
def test_a_listed_message_links_to_its_trace(visit, producer, kill, queue, topic, name, place, ending):
    kill(queue, ["hay"])
    producer.send(f"/stream/{name}", "hay")
    producer.send(topic, "hay", {"AMQ_SCHEDULED_DELAY": 3_600_000, "replace-id": name})
    page = visit(place.format(name))

    page.locator(".message").get_by_role("link", name="Trace").click()

    expect(sentences(page).last).to_contain_text(ending)
    producer.send(topic, "", {"cancel-id": name})


def test_a_message_that_was_just_sent_links_to_its_trace(visit, queue):
    press(page := visit(f"send?destination={queue}"), "Send")
    page.get_by_role("link", name="Trace it").click()
    expect(sentences(page)).to_contain_text(["Sent", "It is waiting"])


def watch(page, selector=""):
    search(page, "Watch only", selector)
    expect(page.get_by_text("Waiting for messages")).to_be_visible()
    return page.locator(".live")


@pytest.mark.parametrize("kind", ["queue", "topic", "stream"])
def test_the_live_view_shows_what_a_selector_chooses_and_links_to_its_trace(visit, producer, name, kind):
    producer.send(destination := f"/{kind}/{name}", "before", {"region": "eu"})
    live = watch(page := visit(f"{kind}s/{name}"), "region = 'eu'")

    for body, region in ("first", "eu"), ("other", "us"), (MARKUP, "eu"):
        producer.send(destination, body, {"region": region})

    expect(bodies(live)).to_have_text([MARKUP, "first"])
    live.get_by_role("link", name="Trace").first.click()
    expect(sentences(page).first).to_contain_text("Sent by")


def test_the_live_view_pauses_on_request_and_when_a_message_is_opened(visit, producer, topic, name):
    live = watch(page := visit(f"topics/{name}"))
    press(live, "Pause watching")
    producer.send(topic, "unseen")
    press(live, "Resume watching")
    expect(live.get_by_text("Waiting for messages")).to_be_visible()
    producer.send(topic, "x" * 5000)
    expect(bodies(live)).to_have_text(["x" * 200])

    bodies(live).click()

    expect(live.get_by_text("Paused, so")).to_be_visible()
    expect(live.locator(".cut")).to_have_text("The start of 4.9 KiB.")
    search(page, "Watch only", "region =")
    expect(live.get_by_role("alert").first).to_contain_text(re.compile("selector", re.IGNORECASE))
    expect(live.get_by_role("button", name="Resume watching")).to_be_visible()


def test_the_live_view_keeps_only_the_latest_and_says_when_it_is_sampled(visit, producer, topic, name):
    live = watch(page := visit(f"topics/{name}"))

    with stalled(page, "**/tail?*"), page.expect_request("**/tail?*"):
        producer.send_all(topic, numbers(2000))

    expect(bodies(live)).to_have_text(numbers(2000)[:-101:-1])
    expect(live.get_by_text("Sampled")).to_be_visible()
    producer.send_all(topic, ["calm"] * 100)
    expect(live.get_by_text("Sampled")).to_be_hidden()


def test_a_queue_s_page_shows_its_trace_rule_and_changes_it(visit, api, producer, queue, name):
    producer.send(queue, "", {"correlation-id": name})
    rule = row((page := visit(f"queues/{name}")).locator(".rules"), "trace")
    expect(rule).to_contain_text("sampledDefault")

    press(rule, "Change")
    page.get_by_label("Value").fill("off")
    agree(page, "every node", "Save")

    expect(rule).to_contain_text("offStored policy")
    producer.send(queue, "", {"correlation-id": name})
    assert len(api.do("GET", "trace", id=name)["stories"]) == 1
    press(rule, "Lift")
    expect(rule).to_contain_text("sampledDefault")


def test_streams_and_topics_have_charts_of_their_own_figures(visit, producer, name):
    producer.send_all(f"/stream/{name}", "abc")
    page = visit(f"streams/{name}")
    expect(page.get_by_role("figure").locator(".key")).to_have_text(["Length", "In / s"])
    expect(page.get_by_role("figure", name="Length").locator("strong")).to_have_text("3")

    with page.expect_response(f"**/queues/%2Ftopic%2F{name}/trend?*") as trend:
        visit(f"topics/{name}")

    assert trend.value.ok
    expect(page.get_by_role("figure").locator(".key")).to_have_text(["In / s"])
    expect(page.locator(".axis text").first).to_have_text(re.compile(r"\d\d:\d\d"))
    visit(f"topics/{name}.*")
    expect(page.get_by_text("Copies made")).to_be_visible()
    expect(page.get_by_role("figure")).to_have_count(0)
