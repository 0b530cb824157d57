"""The History page, on a real archive."""

import re

import pytest
from playwright.sync_api import expect

from broker.archive.schema import TABLE
from tests.console.gestures import address, agree, bodies, press, search
from tests.support.archive import Site
from tests.support.mariadb import MariaDB
from tests.support.servers import Redis
from tests.support.wire import texts


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    with (
        MariaDB(folder("mariadb")) as mariadb,
        Redis(folder("redis")) as redis,
        Site(folder("site"), mariadb, redis) as site,
    ):
        yield site


@pytest.fixture(scope="module")
def nodes(site):
    return [site.node('[[queues]]\nmatch = "/queue/*.capped"\nmax_length = 600')]


def test_a_replay_takes_the_form_as_it_stands(visit, site, producer, subscriber, topic):
    producer.send_all(topic, ["bulk"] * 120)
    producer.send(topic, "wanted", {"correlation-id": "one"})
    site.wait_for(topic, 121)
    listener = subscriber(topic)
    page = visit(f"history?destination={topic}")

    press(page, "Replay all")
    agree(page, "121 messages", "Cancel")
    page.get_by_label("Correlation id").fill("one")
    press(page, "Replay all")
    agree(page, re.compile(r"(?<!\d)1 message\b"), "Replay")

    expect(page.get_by_text("Replayed 1 message")).to_be_visible()
    expect(bodies(page).first).to_have_text("wanted")
    assert texts(listener.gather()) == ["wanted"]


def test_a_replay_that_stopped_is_finished(visit, site, producer, subscriber, queue, name):
    sent = list(map(str, range(700)))
    producer.send_all(queue, sent)
    site.wait_for(queue, 700)
    page = visit(f"history?destination={queue}")

    press(page, "Replay all to…")
    page.get_by_label("To the destination").fill(f"{name}.capped")
    agree(page, "is a new queue", "Replay")
    expect(page.get_by_text("Replayed 500 messages, and then stopped")).to_be_visible()
    reader = subscriber(f"{queue}.capped")
    first = texts(reader.messages(500))
    press(page, "Cancel")
    press(page, "Replay all to…")
    page.get_by_label("To the destination").fill(f"{name}.capped")
    press(page.get_by_role("dialog"), "Replay")

    expect(page.get_by_text("Replayed 200 messages")).to_be_visible()
    assert first + texts(reader.messages(200)) == sent


@pytest.mark.parametrize("zone", ["Asia/Kolkata", "America/St_Johns"])
def test_a_wildcard_finds_messages_by_the_times_that_are_shown(
    browser, site, broker, producer, drain, queue, name, zone
):
    for region in ("eu", "us"):
        producer.send(f"{queue}.{region}", region)
        site.wait_for(f"{queue}.{region}", 1)
    with browser.new_context(timezone_id=zone) as context:
        page = context.new_page()
        page.goto(address(broker, "history"))

        search(page, "Destination", f"{name}.*")
        expect(bodies(page)).to_have_text(["eu", "us"])
        shown = page.locator(".cause span").nth(1).inner_text()
        search(page, "Until", shown)
        expect(page.get_by_text("Nothing was found")).to_be_visible()
        page.go_back()
        expect(page.get_by_label("Until")).to_have_value("")
        search(page, "Since", shown)
        expect(bodies(page)).to_have_text(["eu", "us"])
        press(page.get_by_role("listitem").last, "Replay")
        agree(page, f"Replay to {queue}.us?", "Replay")
        expect(page.get_by_text("Replayed 1 message")).to_be_visible()

    assert [texts(drain(f"{queue}.{region}")) for region in ("eu", "us")] == [["eu"], ["us", "us"]]


def test_a_topics_bare_name_leads_to_its_messages_in_full(visit, api, site, producer, topic, name):
    producer.send(topic, "x" * 40_000 + "the end")
    site.wait_for(topic, 1)
    page = visit(f"history?destination={name}")

    press(page, f"Search {topic}")
    bodies(page).click()
    press(page, "Show whole body")

    expect(page.locator(".body")).to_contain_text("the end")
    assert f"messages under {topic}." in api.command("history", name).stderr.decode()


def test_a_message_links_to_its_trace(visit, site, producer, drain, queue):
    producer.send(queue, "hay")
    drain(queue)
    site.wait_for(queue, 2)
    page = visit(f"history?destination={queue}")

    page.locator(".message", has_text="hay").get_by_role("link", name="Trace").click()

    expect(page.locator(".story .now")).to_contain_text("it was acknowledged")


def test_copies_that_wait_for_mysql_are_mentioned(visit, api, site, producer, queue):
    producer.send(f"{queue}.first", "so that the table exists")
    site.wait_for(f"{queue}.first", 1)
    with site.mariadb.connect(site.name) as connection, connection.cursor() as cursor:
        cursor.execute(f"LOCK TABLES {TABLE} READ")
        producer.send(queue, "late")
        page = visit(f"history?destination={queue}")

        expect(page.get_by_text("have yet to reach MySQL")).to_be_visible()
        expect(page.get_by_text("Nothing was found")).to_be_hidden()
        assert b"have yet to reach MySQL" in api.command("history", queue).stderr
    site.wait_for(queue, 1)
    press(page, "Search again")

    expect(bodies(page)).to_have_text(["late"])


def test_a_replay_that_would_reach_nobody_is_warned_of(visit, api, site, producer, subscriber, topic, name):
    producer.send(topic, "news")
    site.wait_for(topic, 1)
    page = visit(f"history?destination={topic}")

    for label in "Replay", "Replay all":
        press(page, label)
        agree(page, f"{topic} has no subscribers", "Cancel")
    press(page, "Replay all to…")
    for target, warning in (f"{name}.*", "is a wildcard"), (f"{topic}.b", "has no subscribers"):
        page.get_by_label("To the destination").fill(target)
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_contain_text(warning)
    press(page, "Cancel")
    with api.asking("replay", topic, "--since", "1h", replies=b"n\n") as talk:
        pass

    assert "has no subscribers" in talk.question
    subscriber("/topic/*")
    assert api.do("GET", "history/count", destination=topic)["warnings"] == []
