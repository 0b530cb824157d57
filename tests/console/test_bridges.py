import pytest
from playwright.sync_api import expect

from tests.console.gestures import address
from tests.support.bridges import bridged


@pytest.mark.slow
def test_the_nodes_page_shows_each_flow_and_what_holds_it_up(rig, page):
    there = rig.broker(config='[[queues]]\nmatch = "/queue/<b>full"\nmax_message_size = 1\n')
    here = bridged(rig, there, name="old", inbound=["orders"], outbound=["<b>full", "/topic/prices"])
    rig.connect(here).send_all("/queue/<b>full", ["too large"] * 3)

    page.goto(address(here, "nodes"))

    rows = page.get_by_role("region", name="Bridges").get_by_role("row")
    stuck = rows.filter(has_text="/queue/<b>full")
    expect(rows.filter(has_text="/queue/orders")).to_contain_text(f"from 127.0.0.1:{there.port}running")
    expect(stuck).to_contain_text("max_message_size")
    expect(stuck.locator("[data-title=Waiting]")).to_have_text("3")
    for width in 1360, 390:
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
