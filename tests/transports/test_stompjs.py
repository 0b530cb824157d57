"""@stomp/stompjs in a real browser."""

import sys
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("transport", ["ws", "wss"])
def test_stompjs_sends_receives_and_acknowledges_text_and_binary(page, broker, clients, transport, queue):
    assert STOMPJS.exists(), "run `make browser`"
    page.goto(f"http://127.0.0.1:{broker.settings['http_port']}/healthz")  # for a loopback origin
    page.evaluate(STOMPJS.read_text())
    url, text = f"{transport}://127.0.0.1:{clients.port(transport)}/ws", "héllo " * 5000

    outcome = page.evaluate(ROUND_TRIP, [url, queue, text])

    assert outcome == {"received": [text, [0, 255, 10, 0, 128]], "code": 1000}
    reader = clients.connect()
    reader.send(queue, "end")
    reader.subscribe(queue)
    assert reader.until("end") == []
