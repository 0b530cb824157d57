"""The console's charts, and what its front page says of a backlog that lasts."""

import re
from datetime import datetime

import pytest
from playwright.sync_api import expect

from tests.console.gestures import address, log_in, row
from tests.trend.conftest import ROOT

expect.set_options(timeout=20_000)  # ms


@pytest.fixture
def visit(page, shared):
    def visit(place=""):
        page.goto(address(shared.node, place))
        log_in(page, "root")

    return visit


def chart(page, title):
    return page.get_by_role("figure", name=title)


def test_charts_are_full_at_once_and_have_a_time_axis_and_a_choice_of_span(
    page, visit, watcher, client, queue, name
):
    client.send_all(queue, ["hay"] * 900)
    watcher.tick()
    last_night = datetime.fromtimestamp(watcher.clock.now - 10)
    watcher.api.do("POST", f"queues/{name}/purge")
    watcher.tick(12 * 3600 - 600)
    client.send_all(queue, ["hay"] * 40)
    watcher.tick(600)
    watcher.api.do("POST", f"queues/{name}/purge")
    client.send(queue, "hay")
    watcher.tick()

    visit(f"queues/{name}")
    depth = chart(page, "Depth")
    expect(depth).to_contain_text("peak 40")
    expect(depth.locator("strong")).to_have_text(["1", "0"])
    marks = [datetime.fromtimestamp(watcher.clock.now - ago) for ago in (610, 310)]
    expect(depth.locator(".axis text")).to_have_text([f"{mark:%H:%M}" for mark in marks])

    page.get_by_label("24 h").check()
    expect(depth).to_contain_text("peak 900")
    page.reload()
    expect(chart(page, "Rates")).to_contain_text("peak 90")
    expect(depth.locator(".axis text").first).to_have_text(re.compile(r"\w+,? \d\d:00"))

    box = depth.bounding_box()
    depth.hover(position={"x": box["width"] / 2, "y": box["height"] / 2}, force=True)
    expect(depth.locator("strong")).to_have_text(["900", "0"])
    expect(page.get_by_text(f"At {last_night:%Y-%m-%d %H:%M:%S}")).to_be_visible()


def test_the_front_page_says_since_when_and_the_list_has_the_past(page, visit, rig, watcher, client, name):
    began = datetime.fromtimestamp(watcher.clock.now + 10)
    for ending, prefetch in ("climbing", 1), ("hoarded", 1000):
        worker = rig.connect(watcher.node, headers=ROOT)
        worker.subscribe(f"/queue/{name}.{ending}", "client", {"activemq.prefetchSize": prefetch})
    client.send_all(f"/queue/{name}.hoarded", ["hay"] * 300)
    for _ in range(7):
        client.send_all(f"/queue/{name}.climbing", ["hay"] * 200)
        watcher.tick()

    visit()
    expect(row(page, "climbing")).to_contain_text(f"has been growing since {began:%Y-%m-%d %H:%M:%S}.")
    expect(row(page, "hoarded")).to_contain_text(
        re.compile(f"prefetched.*prefetch since {began:%Y-%m-%d %H:%M}")
    )
    expect(chart(page, "Rates")).to_contain_text(re.compile(r"peak \d"))

    page.goto(address(watcher.node, f"queues?filter={name}"))
    row(page, "climbing").wait_for()
    page.route("**/api/v1/queues?*", lambda route: None)  # No second poll is answered.
    # What this tab has seen of the queue is flat, so only the trend can make its line climb.
    line = row(page, "climbing").locator(".chart .ready polyline")
    expect(line).to_have_attribute("points", re.compile(r",100\.0 .*,87\.\d .*,48\.\d .*,9\.1$"))
    expect(row(page, "climbing")).to_contain_text("growing")
    page.get_by_role("link", name=f"{name}.hoarded").click()
    expect(page.locator(".problem")).to_contain_text(f"prefetch since {began:%Y-%m-%d %H:%M:%S}.")
