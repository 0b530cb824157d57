"""A Spring Boot application that relays its browsers to Hoofbeat, as docs/migrating.rst says to."""

import contextlib
import json
import textwrap
import time
from pathlib import Path

import pytest

from broker.net import descriptors
from tests.peers.conftest import HAS_PEERS
from tests.peers.java import JavaServer
from tests.support.calls import Api
from tests.support.recipes import BLOCK
from tests.support.servers import eventually, free_port
from tests.support.sockets import WebSocket
from tests.support.users import password_of, user_table
from tests.support.wire import Client, Silence
from tests.transports.test_stompjs import STOMPJS

pytestmark = pytest.mark.skipif(not HAS_PEERS, reason="make test-peers installs Spring")

PAGE = Path(__file__).parents[2] / "docs" / "migrating.rst"
RECIPE = {name: textwrap.dedent(code) for code, name in BLOCK.findall(PAGE.read_text())}
REPLIES = "/user/queue/replies"
PATIENCE = 60  # seconds, since a JVM is slow until it has warmed up


@pytest.fixture(scope="module")
def broker(servers):
    config = RECIPE["hoofbeat.toml"].replace('"1m"', '"2s"')
    users = user_table("spring", read=["/queue/>", "/topic/>"], write=["/queue/>", "/topic/>"])
    users += user_table("guest", "guest", admin=True)
    return servers.broker(config=config + users, http_port=free_port())


@pytest.fixture(scope="module")
def start_application(servers, broker, tmp_path_factory):
    def start_application():
        folder = tmp_path_factory.mktemp("spring")
        (relay := folder / "Relay.java").write_text(RECIPE["Relay.java"])
        properties = {"host": "127.0.0.1", "port": broker.port, "passcode": password_of("spring")}
        arguments = [f"--hoofbeat.{name}={value}" for name, value in properties.items()]
        return JavaServer(folder, "spring", *arguments, sources=[relay])

    descriptors.raise_limit()
    return start_application


def await_relay(application, times=1):
    eventually(lambda: application.log.count("broker available: true") >= times, timeout=PATIENCE)
    return application


@pytest.fixture(scope="module")
def application(servers, start_application):
    return await_relay(servers.enter_context(start_application()))


@pytest.fixture
def visit(rig, application):
    """visit(user) is a browser's STOMP connection to the application."""

    def visit(user, headers=None, at=application):
        client = Client(at.port, PATIENCE)
        rig.callback(client.close)
        client.socket = WebSocket(client.socket)
        assert client.socket.shake_hands(f"/as?{user}", {"Sec-WebSocket-Protocol": "v12.stomp"})[0] == 101
        return client.connect(headers=headers)

    return visit


def listed(broker, path):
    return Api(broker, "guest", "guest").items(path, limit=500)


def test_a_topic_reaches_browsers_from_the_application_and_from_other_clients(rig, broker, visit, name):
    ann, bob = visit("ann"), visit("bob")
    for browser in ann, bob:
        browser.subscribe(f"/topic/{name}")

    ann.post("SEND", {"destination": f"/app/say/{name}"}, "héllo")
    for browser in ann, bob:
        message = browser.message()
        assert json.loads(message.body) == {"from": "ann", "text": "héllo"}
        assert message["content-type"] == "application/json"

    rig.connect(broker).send(f"/topic/{name}", "from outside")
    assert ann.message().text == bob.message().text == "from outside"


def test_a_user_destination_reaches_that_user_s_tabs_alone(visit, name):
    first, second, other = visit(name), visit(name), visit("other")
    for browser in first, second, other:
        browser.subscribe(REPLIES)

    first.post("SEND", {"destination": "/app/echo"}, "this tab")
    message = first.message()
    assert (message.text, message["destination"]) == ("this tab", REPLIES)

    other.post("SEND", {"destination": f"/app/tell/{name}"}, "every tab")
    assert first.message().text == second.message().text == "every tab"
    other.post("SEND", {"destination": "/app/echo"}, "end")
    assert other.until("end") == []


def test_a_user_is_found_at_another_instance_of_the_application(start_application, visit, name):
    with start_application() as second:
        far, near = visit(name, at=await_relay(second)), visit("near")
        far.subscribe(REPLIES)

        near.post("SEND", {"destination": f"/app/tell/{name}"}, "found")
        assert far.message().text == "found"

        def is_known():  # The instances tell each other of their users every 10 s.
            near.post("SUBSCRIBE", {"id": "knows", "destination": f"/app/knows/{name}"})
            answer = near.message().text
            near.unsubscribe("knows")  # The broker is sent this, and never saw the SUBSCRIBE.
            return answer == "true"

        eventually(is_known, timeout=PATIENCE)


def test_the_queue_of_a_tab_that_has_closed_goes_with_what_it_held(broker, visit, name):
    def queues():
        return [each for each in listed(broker, "queues") if each["name"].startswith(f"{name}-user")]

    browser = visit(name)
    browser.subscribe(f"/user/queue/{name}", "client")
    browser.send(f"/user/{name}/queue/{name}", "never acknowledged")
    browser.message()
    assert len(queues()) == 1

    browser.close()

    eventually(lambda: not queues(), timeout=PATIENCE)


def test_heart_beats_pass_through_both_ways(application, visit, name):
    outages = application.log.count("broker available: false")
    beating, silent = (visit(user, {"heart-beat": "2000,2000"}) for user in ("beating", "silent"))
    assert beating.connected["heart-beat"] == "2000,2000"

    # Spring gives up on its own connection after three of its 10 s intervals with no beat.
    deadline = time.monotonic() + 35
    while time.monotonic() < deadline:
        beating.write(b"\n")
        with contextlib.suppress(Silence):
            pytest.fail(f"expected only heart-beats, got {beating.read(0.5)}")

    assert beating.eols >= 17
    assert "missed heart-beats" in silent.until_closed()[0]["message"]
    assert application.log.count("broker available: false") == outages
    beating.subscribe(f"/topic/{name}")


def test_500_browsers(rig, broker, visit, name):
    browsers = [visit(f"{name}-{number}") for number in range(500)]
    for browser in browsers:
        browser.subscribe(f"/topic/{name}")
        browser.subscribe(REPLIES)

    (producer := rig.connect(broker)).send_all(f"/topic/{name}", "0123456789")
    producer.disconnect()
    for browser in browsers:
        assert [each.text for each in browser.messages(10)] == list("0123456789")
    for number, browser in enumerate(browsers):
        browser.post("SEND", {"destination": "/app/echo"}, str(number))
    assert [browser.message().text for browser in browsers] == list(map(str, range(500)))

    assert len(listed(broker, "connections")) == 500  # This is a full page.
    for browser in browsers:
        browser.close()
    eventually(lambda: len(listed(broker, "connections")) == 1, timeout=PATIENCE)


@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_the_relay_and_stompjs_come_back_after_the_broker_restarts(page, broker, application, name, stop):
    page.goto(f"http://127.0.0.1:{application.port}/", wait_until="commit")  # Spring checks the origin.
    page.evaluate(STOMPJS.read_text())
    page.evaluate(
        """([url, queue]) => {
          window.got = [];
          window.client = new StompJs.Client({brokerURL: url, reconnectDelay: 500});
          client.onConnect = () => client.subscribe(queue, each => got.push(each.body), {ack: "client"});
          client.activate();
        }""",
        [f"ws://127.0.0.1:{application.port}/ws", f"/queue/{name}"],
    )
    page.wait_for_function("client.connected")
    page.evaluate("queue => client.publish({destination: queue, body: 'held'})", f"/queue/{name}")
    page.wait_for_function("got.length == 1")
    times = application.log.count("broker available: true")

    getattr(broker, stop)()
    page.wait_for_function("!client.connected")
    broker.start()

    await_relay(application, times + 1)
    page.wait_for_function("got.length == 2", timeout=1000 * PATIENCE)
    assert page.evaluate("got") == ["held", "held"]
