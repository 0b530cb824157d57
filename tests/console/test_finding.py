"""Finding what is wrong: what needs attention, sorting, searching, and keeping one's place."""

import re

import pytest
from playwright.sync_api import expect

from tests.console.gestures import address, agree, bodies, figure, press, row, search, stalled
from tests.support.backlog import FORCED
from tests.support.servers import free_port


@pytest.mark.slow
def test_it_opens_on_what_needs_attention_and_warns_of_memory(page, rig):
    redis = rig.redis()
    node = rig.broker(redis=redis.url, http_port=free_port())
    page.goto(address(node).removesuffix("#/"))
    expect(page.get_by_text("Nothing needs attention")).to_be_visible()

    producer = rig.connect(node)
    rig.subscriber(node, "/queue/fine")
    rig.subscriber(node, "/stream/log", "auto", {"group": "g"}).disconnect()
    worker, (poison,) = rig.holder(node, "/queue/risky", ["poison"])
    worker.nack(poison, {"requeue": "false"})
    producer.send("/queue/unread,/queue/fine,/stream/log")
    redis.client.config_set("maxmemory", int(redis.client.info("memory")["used_memory"] / 0.75))

    expect(page.locator(".problem")).to_contain_text("Redis is over 60% full")
    expect(page.locator("td .name")).to_have_text(["ActiveMQ.DLQ", "unread", "/group/log/g"])
    expect(row(page, "unread")).to_contain_text("no consumers")
    expect(figure(page, "Redis")).to_contain_text("%")
    page.get_by_role("link", name="ActiveMQ.DLQ").click()
    expect(bodies(page)).to_have_text(["poison"])
    expect(page.locator(".problem")).to_contain_text("Redis is over 60% full")
    producer.send("/queue/fine")  # nothing is refused yet
    redis.client.config_set("maxmemory", 0)
    expect(page.locator(".problem")).to_have_count(0)


def test_a_long_hold_leads_to_the_pending_messages(visit, page, producer, subscriber, queue, name):
    """Nobody can wait five minutes, so the broker's real answer is made to say that they have passed."""

    def age(route):
        (held,) = route.fetch(url=route.request.url.replace("attention?", f"queues?glob={name}&")).json()[
            "items"
        ]
        held |= {"attention": ["held_too_long"], "oldest_pending": 600}
        route.fulfill(json={"warnings": [], "items": [held], "total": 1})

    producer.send(queue, "stuck")
    subscriber(queue, "client-individual").message()
    page.route(re.compile("/attention"), age)

    expect(row(visit(), name)).to_contain_text("A consumer has held a message for 10 min")
    page.get_by_role("link", name=name).click()

    expect(bodies(page)).to_have_text(["stuck"])


def test_the_deepest_of_many_queues_comes_first_and_the_place_is_kept(
    visit, producer, subscriber, queue, name
):
    for hundred in range(3):
        producer.send(",".join(f"{queue}.{hundred}{number:02}" for number in range(100)))
    producer.send_all(f"{queue}.287", "x" * 9)
    subscriber(f"{queue}.150", "client-individual").message()
    page = visit("queues")
    names = page.locator("td .name")

    page.get_by_label("Filter queues").fill(name)
    expect(figure(page, "Queues")).to_have_text("300")
    expect(figure(page, "Ready")).to_have_text("308")
    expect(names.first).to_have_text(f"{name}.287")
    press(page, "Pending")
    expect(names.first).to_have_text(f"{name}.150")
    page.get_by_label("Only those that need attention").check()
    expect(figure(page, "Queues")).to_have_text("299")
    press(page, "Next")
    page.get_by_role("link", name=f"{name}.099").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{name}.099")

    for come_back in (page.go_back, page.reload):
        come_back()
        expect(names.first).to_have_text(f"{name}.050")
        expect(names.last).to_be_in_viewport()
        expect(page.get_by_label("Filter queues")).to_have_value(name)
        expect(page.get_by_role("columnheader", name="Pending")).to_have_attribute("aria-sort", "descending")


def test_the_place_is_kept_through_a_slow_answer_and_a_hasty_reload(visit, page, producer, queue, name):
    producer.send(",".join(f"{queue}.{number:02}" for number in range(50)))
    page.set_viewport_size({"width": 1280, "height": 150})  # So even a page with no rows scrolls.
    visit("queues").get_by_label("Filter queues").fill(name)
    expect(figure(page, "Queues")).to_have_text("50")
    last = page.get_by_role("link", name=f"{name}.49")
    last.click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{name}.49")

    with stalled(page, re.compile(r"/queues\?")):
        page.go_back()
        page.wait_for_timeout(500)
        page.reload()
        expect(page.get_by_label("Filter queues")).to_have_value(name)
    expect(last).to_be_in_viewport()

    with page.expect_navigation():
        page.get_by_role("link", name=f"{name}.20").evaluate("e => { e.scrollIntoView(); location.reload() }")
    expect(page.get_by_role("link", name=f"{name}.20")).to_be_in_viewport()


def test_bodies_are_searched_counted_and_browsed_to_the_end(visit, producer, queue, name):
    producer.send_all(queue, [f"order {number}" for number in range(460)])
    page = visit(f"queues/{name}")

    for first in range(0, 450, 50):
        expect(bodies(page).first).to_have_text(f"order {first}")
        press(page, "Next")
    page.reload()
    expect(bodies(page)).to_have_text([f"order {number}" for number in range(450, 460)])
    search(page, "Search bodies", "order 4")
    expect(page.get_by_text("71 ready messages match")).to_be_visible()
    page.reload()
    expect(bodies(page).first).to_have_text("order 4")
    press(page, "Delete matching")
    agree(page, f"71 ready messages in {name} containing “order 4”", "Delete")

    expect(page.get_by_text("Deleted 71 messages")).to_be_visible()


def test_a_click_on_a_header_filters_by_it_and_a_wrong_selector_is_explained(visit, producer, queue, name):
    producer.send(queue, "wanted", {"order-id": 4711, "order": 4711, "in": "O'Neil"})
    producer.send(queue, "alike", {"order-id": 4711})
    producer.send(queue, "other", {"order-id": 1})
    page = visit(f"queues/{name}")

    for header, left in (("order-id", ["wanted", "alike"]), ("in", ["wanted"])):
        bodies(page).first.click()
        press(page, header)
        expect(bodies(page)).to_have_text(left)
    expect(page.get_by_label("Selector")).to_have_value("\"order-id\" = '4711' AND \"in\" = 'O''Neil'")
    for selector, hint in (("order-id = 4711", 'write "order-id"'), ('order = "4711"', "write '4711'")):
        search(page, "Selector", selector)
        expect(page.get_by_text(hint)).to_be_visible()


def test_a_topic_lists_every_kind_of_subscriber(visit, connect, producer, subscriber, durable, name):
    short = f"VirtualTopic.{name}"
    connect(headers={"client-id": f"live-{name}"}).subscribe(f"/topic/*.{name}")
    durable(f"/topic/{short}").disconnect()
    subscriber(f"/queue/Consumer.a.{short}").disconnect()
    producer.send(f"/topic/{short}", "news")
    page = visit(f"topics?filter={short}")

    page.get_by_role("link", name=short).click()

    expect(figure(page, "Copies made")).to_have_text("3")
    expect(figure(page, "Waiting")).to_have_text("2")
    expect(page.locator("td .name")).to_have_text([f"live-{name}", f"feed of {name}", f"Consumer.a.{short}"])
    page.get_by_role("link", name="feed of").click()
    expect(bodies(page)).to_have_text(["news"])


def test_jobs_are_paged_searched_explained_and_cancelled(visit, producer, topic, name):
    producer.send_all(topic, ["tick"] * 55, {"AMQ_SCHEDULED_DELAY": 3_600_000})
    producer.send(f"{topic}.yearly", "report", {"AMQ_SCHEDULED_CRON": "0 3 29 2 *"})
    page = visit(f"scheduled?filter={name}")

    press(page, "Next")
    expect(bodies(page)).to_have_count(6)
    page.get_by_label("Filter jobs").fill(f"{name}.YEARLY")
    expect(bodies(page)).to_have_text(["report"])
    expect(page.get_by_role("listitem")).to_contain_text([re.compile(rf"To {topic}.yearly.*0 3 29 2 \*")])
    press(page, "Cancel job")
    agree(page, f"{topic}.yearly", "Cancel job")

    expect(page.get_by_text("No jobs match")).to_be_visible()


def test_a_delayed_message_is_listed_with_its_key_and_cancelled(visit, api, producer, queue, name):
    producer.send(queue, "reminder", {"x-delay": 3_600_000, "replace-id": "parcel-7"})
    page = visit(f"scheduled?filter={name}")

    expect(page.get_by_role("listitem").filter(has_text="reminder")).to_contain_text("Key parcel-7")
    press(page, "Cancel message")
    agree(page, queue, "Cancel message")

    expect(page.get_by_text("No jobs match")).to_be_visible()
    assert api.depths(name) == (0, 0, 0)


def test_a_job_is_told_in_plain_units_with_time_zones_and_no_internals(visit, producer, topic, name):
    terms = {
        "AMQ_SCHEDULED_CRON": "0 3 29 2 *",
        "AMQ_SCHEDULED_PERIOD": 129_600_000,
        "AMQ_SCHEDULED_REPEAT": 2,
    }
    producer.send(topic, "report", terms)
    page = visit(f"scheduled?filter={name}")
    bodies(page).click()

    job = page.locator(".message")
    expect(job).to_contain_text(re.compile(r"scheduledJobId.*0 3 29 2 \* in UTC.*Every 1 d 12 h"))
    expect(job).not_to_contain_text("hoofbeat-job")
    expect(page.get_by_text("Times are in your time zone, ")).to_be_visible()


def test_connections_are_paged_and_searched(visit, connect, name):
    for number in range(53):
        connect(headers={"client-id": f"{name}-{number:02}"})
    page = visit(f"connections?filter={name}")

    press(page, "Next")
    expect(page.locator("td .name")).to_have_count(3)
    page.get_by_label("Filter connections").fill(f"{name}-07")

    expect(page.locator("td .name")).to_have_text([f"{name}-07"])


def test_a_queue_says_that_it_is_held_to_its_rate(visit, producer, subscriber, queue, name):
    producer.send_all(f"{queue}.paced", "abcde")
    subscriber(f"{queue}.paced").message()

    page = visit(f"queues?filter={name}")
    expect(row(page, name)).to_contain_text("held to max_rate")
    page.get_by_role("link", name=name).click()

    expect(page.get_by_text("it is held to its max_rate")).to_be_visible()


def test_a_growing_queue_says_how_much_of_it_is_paged(page, rig):
    node = rig.broker(http_port=free_port(), **FORCED)
    rig.connect(node).send_all("/queue/deep", [f"{number:0100}" for number in range(500)])

    page.goto(address(node))
    expect(row(page, "deep")).to_contain_text(re.compile(r"growing.*\d+ paged out"))
    page.get_by_role("link", name="deep").click()

    expect(figure(page, "Paged out")).to_have_text(re.compile(r"[1-9]\d* [1-9]\d%"))


@pytest.mark.parametrize(
    "place", ["queues", "queues/{name}", "queues/{name}?state=pending", "streams/{name}"]
)
def test_a_phone_needs_no_scrolling_sideways(visit, page, producer, subscriber, queue, name, place):
    long_name = f"{name}.{'long' * 20}"
    producer.send_all(f"{queue},/stream/{name},/queue/{long_name}", [long_name] * 2)
    subscriber(queue, "client-individual", {"activemq.prefetchSize": 1}).message()
    subscriber(f"/stream/{name}", "auto", {"group": long_name})
    page.set_viewport_size({"width": 360, "height": 640})

    visit(place.format(name=name) if "/" in place else f"{place}?filter={name}")

    expect(page.get_by_text(long_name).first).to_be_visible()
    overflow = "(all) => all.filter((each) => each.scrollWidth > each.clientWidth).length"
    assert page.locator("html, .scrolls").evaluate_all(overflow) == 0


def test_a_phone_shows_a_rows_name_and_its_action_together(visit, page, connect, kill, queue, name):
    connect(headers={"client-id": name}).subscribe(f"/topic/{name}")
    kill(queue, ["dead"])
    page.set_viewport_size({"width": 360, "height": 640})

    for place, action in (("connections", "Close"), ("topics", "Send"), ("dead-letters", "Delete group")):
        line = row(visit(f"{place}?filter={name}"), name)
        line.evaluate("(line) => line.scrollIntoView({block: 'center'})")
        expect(line.get_by_text(action, exact=True)).to_be_in_viewport(ratio=0.99)
        expect(line.locator(".name")).to_be_in_viewport(ratio=0.99)
