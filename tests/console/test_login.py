"""Logging in and out, and what each kind of user is shown."""

import base64

import pytest
from playwright.sync_api import expect

from tests.console.gestures import bodies, figure, log_in, press
from tests.console.users import USERS
from tests.support.layouts import Layout, runs_on
from tests.support.wire import DLQ, Client

layout = runs_on(Layout("login", nodes=1, redis="private", config=USERS, http=True))


@pytest.fixture(scope="module")
def broker(nodes):
    client = Client(nodes[0].port).connect()
    client.send(f"/queue/..,/queue/pay,/stream/pay,/topic/pay,{DLQ}", "salary")
    client.send("/queue/clerk.in", "memo")
    client.disconnect()
    return nodes[0]


def test_a_link_survives_the_login_and_the_next_user_sees_only_their_own(visit):
    page = visit("queues/..")
    log_in(page, "root", "wrong")
    expect(page.locator(".problem")).to_be_visible()
    expect(page.get_by_role("navigation")).to_be_hidden()
    log_in(page, " root ")
    expect(bodies(page)).to_have_text(["salary"])
    page.reload()
    expect(page.get_by_text("Signed in as root")).to_be_visible()

    press(page, "Sign out")
    expect(page.get_by_role("heading", level=1)).to_have_text("Log in")
    assert page.evaluate("fetch('api/v1/queues').then((answer) => answer.status)") == 401
    log_in(page, "clerk")

    expect(page.get_by_text("Signed in as clerk (not an admin)")).to_be_visible()
    expect(visit("queues").locator("td .name")).to_have_text(["clerk.in"])


def test_a_limited_user_is_told_so_and_finds_every_change_disabled(visit):
    page = visit("queues/clerk.in")
    log_in(page, "clerk")

    expect(bodies(page)).to_have_text(["memo"])
    expect(page.get_by_role("link", name="Export")).to_be_visible()
    expect(page.get_by_role("button", disabled=False)).to_have_text(
        ["Sign out", "Show the defaults, which all apply", "Watch", "Search"]
    )
    for section in ("topics", "streams", "durables", "dead-letters"):
        expect(visit(section).locator(".empty")).to_contain_text("that you may read")
    expect(visit("scheduled").get_by_text("Only an admin or a manager")).to_be_visible()


def test_a_monitor_sees_figures_and_no_message(visit):
    page = visit("queues")
    log_in(page, "watcher")
    expect(figure(page, "Ready")).to_have_text("4")

    for place in ("queues/pay", "streams/pay", "dead-letters"):
        expect(visit(place).get_by_text("You may not read these messages")).to_be_visible()
        expect(page.get_by_role("link", name="Export")).to_have_count(0)
        assert "salary" not in page.content()
    expect(page.locator("h2 .badge")).to_have_text("1 message")


def test_a_session_that_ends_takes_the_messages_off_the_screen(visit):
    page = visit("queues/pay")
    log_in(page, "root")
    expect(bodies(page)).to_have_text(["salary"])

    page.evaluate("fetch('api/v1/session', {method: 'DELETE'}).then(() => {})")  # as another tab would

    expect(page.get_by_text("Your session has ended")).to_be_visible()
    assert "salary" not in page.content()


def test_a_user_known_by_basic_auth_can_switch(visit, page):
    page.set_extra_http_headers({"Authorization": f"Basic {base64.b64encode(b'clerk:secret').decode()}"})

    press(visit(), "Switch user")
    log_in(page, "root")

    expect(page.get_by_text("Signed in as root")).to_be_visible()
