"""@stomp/stompjs in a real browser."""

import sys
import time
import tomllib
from pathlib import Path

import jwt
import pytest

from tests.support.calls import Api
from tests.support.recipes import PROGRAMS
from tests.support.servers import eventually, free_port
from tests.support.users import as_user, password_of, user_table

STOMPJS = Path(sys.prefix, "stompjs/node_modules/@stomp/stompjs/bundles/stomp.umd.js")

ROUND_TRIP = """
([url, queue, text]) => new Promise((resolve, reject) => {
  const client = new StompJs.Client({brokerURL: url, reconnectDelay: 0, splitLargeFrames: true});
  const received = [];
  setTimeout(() => reject(new Error("no answer")), 20000);
  client.onStompError = frame => reject(new Error(frame.headers.message));
  client.onWebSocketClose = event => resolve({received, code: event.code});
  client.onConnect = () => {
    client.subscribe(queue, message => {
      received.push(received.length ? Array.from(message.binaryBody) : message.body);
      if (received.length == 2) client.watchForReceipt("ack2", () => client.deactivate());
      message.ack({receipt: "ack" + received.length});
    }, {ack: "client-individual"});
    client.publish({destination: queue, body: text});
    client.publish({destination: queue, binaryBody: new Uint8Array([0, 255, 10, 0, 128])});
  };
  client.activate();
})
"""

# React Native's WebSocket ends each text message at its first NUL, in both directions.
LOSE_NULS = """
() => {
  const cut = data => (typeof data == "string" ? data.split("\\0")[0] : data);
  window.WebSocket = class extends WebSocket {
    send(data) { super.send(cut(data)); }
    set onmessage(handler) { super.onmessage = event => handler({data: cut(event.data)}); }
  };
}
"""


@pytest.mark.parametrize(("transport", "loses_nuls"), [("ws", False), ("wss", False), ("ws", True)])
@pytest.mark.slow
def test_stompjs_sends_receives_and_acknowledges_text_and_binary(
    page, broker, clients, transport, loses_nuls, queue
):
    assert STOMPJS.exists(), "run `make browser`"
    page.goto(f"http://127.0.0.1:{broker.settings['http_port']}/healthz")  # for a loopback origin
    page.evaluate(STOMPJS.read_text())
    if loses_nuls:
        page.evaluate(LOSE_NULS)
    url, text = f"{transport}://127.0.0.1:{clients.port(transport)}/ws", "héllo " * 5000

    outcome = page.evaluate(ROUND_TRIP, [url, queue, text])

    assert outcome == {"received": [text, [0, 255, 10, 0, 128]], "code": 1000}
    reader = clients.connect()
    reader.send(queue, "end")
    reader.subscribe(queue)
    assert reader.until("end") == []


class Application:
    """The site of the recipe for notifications, with tokens that last four seconds."""

    def __init__(self, rig):
        config = PROGRAMS["tokens.toml"]
        self.secret, self.tokens = tomllib.loads(config)["tokens"]["secret"], 0
        users = user_table("shop", write=[">"]) + user_table("root", admin=True)
        self.broker = rig.broker(config=f"{config}\n{users}", ws_port=free_port(), http_port=free_port())
        self.shop = rig.connect(self.broker, headers=as_user("shop"))
        self.admin = Api(self.broker, "root", password_of("root"))

    def _issue(self, route):
        self.tokens += 1
        now = int(time.time())
        route.fulfill(body=jwt.encode({"sub": "ann", "iat": now, "exp": now + 4}, self.secret))

    def open(self, tab):
        tab.route("**/token", self._issue)
        tab.goto(f"http://127.0.0.1:{self.broker.settings['http_port']}/healthz")
        tab.evaluate(STOMPJS.read_text())
        script = PROGRAMS["notify.js"]
        call = f"notify('ws://127.0.0.1:{self.broker.settings['ws_port']}', 'ann', text => shown.push(text))"
        tab.evaluate(f"() => {{ window.shown = []; {script} {call} }}")
        return tab

    def notify(self, text):
        self.shop.send("/stream/users.bob", "private")
        self.shop.send("/stream/users.ann", text)

    def connections(self):
        return [each["id"] for each in self.admin.items("connections") if each["user"] == "ann"]


@pytest.mark.slow
def test_the_recipe_for_notifications_shows_each_once_in_every_tab_as_tokens_expire(page, rig):
    site, sent = Application(rig), ["while away"]
    site.notify(sent[0])
    tabs = site.open(page), site.open(page.context.browser.new_page())

    def all_are_shown():
        return [tab.evaluate("shown") for tab in tabs] == [sent, sent]

    eventually(all_are_shown)
    while site.tokens < 8:  # Each tab's first token has expired by the time of its fourth.
        sent.append(str(len(sent)))
        site.notify(sent[-1])
        page.wait_for_timeout(100)
    eventually(all_are_shown)

    for connection in site.connections():
        site.admin.do("DELETE", f"connections/{connection}")
    sent.append("while reconnecting")
    site.notify(sent[-1])
    eventually(all_are_shown)

    sent.append("after a reload")
    site.open(page)
    site.notify(sent[-1])
    eventually(lambda: page.evaluate("shown") == sent[-1:])
    tabs[1].close()
