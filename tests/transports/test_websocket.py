import time

import pytest

from tests.support.wire import encode
from tests.transports.sockets import BINARY, CLOSE, MORE, PING, PONG, TEXT, WebSocket, ws_frame


@pytest.fixture
def client(clients):
    return clients.connect("ws")


@pytest.fixture
def shake_hands(clients):
    return lambda path="/", headers=None: WebSocket(clients.bare("ws").socket).shake_hands(path, headers)


@pytest.mark.parametrize(
    ("path", "offer", "choice"),
    [
        ("/", None, None),
        ("/ws", "v10.stomp, v11.stomp", "v11.stomp"),
        ("/stomp?a=b", "v10.stomp, mqtt, v12.stomp", "v12.stomp"),
        ("/any/path", "mqtt", None),
    ],
)
def test_any_path_is_served_with_the_best_subprotocol_offered(shake_hands, path, offer, choice):
    status, headers = shake_hands(path, offer and {"Sec-WebSocket-Protocol": offer})
    assert (status, headers.get("sec-websocket-protocol")) == (101, choice)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://localhost:3000"}, 101),
        ({"Origin": "https://app.example"}, 101),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "https://other.example", "Sec-WebSocket-Version": 8}, 400),
        ({"Upgrade": "h2c"}, 400),
        ({"Cookie": "x" * 2**18}, 431),
    ],
)
def test_the_handshake_is_checked(shake_hands, headers, status):
    assert shake_hands(headers=headers)[0] == status


def test_each_frame_is_one_message_that_ends_at_its_nul_and_is_text_if_it_can_be(clients, client, queue):
    bodies = [b"plain", "ünï".encode(), b"\xff\xfe"]
    clients.connect().send_all(queue, bodies)
    client.post("SUBSCRIBE", {"id": 1, "destination": queue})
    for body, expected in zip(bodies, [TEXT, TEXT, BINARY], strict=True):
        opcode, payload = client.socket.read_frame()
        assert opcode == expected
        assert payload.startswith(b"MESSAGE\n")
        assert payload.endswith(b"\n\n" + body + b"\0")


def test_input_is_a_stream_however_it_is_cut(client, queue):
    client.subscribe(queue)
    frame = encode("SEND", {"destination": queue}, "é" * 10)
    pieces = [
        ws_frame(TEXT, frame[:-4]),  # ends within a character
        ws_frame(BINARY, frame[-4:]),
        ws_frame(TEXT, b"\n"),
        ws_frame(TEXT, frame + frame[:9], final=False),
        ws_frame(PING),
        ws_frame(MORE, frame[9:]),
    ]
    client.socket.raw.sendall(b"".join(pieces))
    assert [message.text for message in client.messages(3)] == ["é" * 10] * 3


def test_a_huge_message_is_judged_as_it_arrives(client):
    client.socket.raw.sendall(ws_frame(BINARY, b"SEND\nlong:" + b"x" * 2**17, length=2**40))
    assert client.until_closed()[0].command == "ERROR"


def test_bad_framing_is_explained_and_closed_as_a_protocol_error(client):
    client.socket.raw.sendall(b"\x81\x01\n")  # not masked
    assert "bad WebSocket frame" in client.until_closed()[0]["message"]
    assert client.socket.close_code == 1002


def test_a_close_is_answered_and_frames_before_it_take_effect(clients, client, queue):
    before, after = (ws_frame(TEXT, encode("SEND", {"destination": queue}, body)) for body in "ab")
    client.socket.raw.sendall(before + ws_frame(CLOSE, b"\x03\xe8") + after)
    assert client.until_closed() == []
    assert client.socket.close_code == 1000
    reader = clients.connect()
    reader.send(queue, "end")
    reader.subscribe(queue)
    assert [message.text for message in reader.until("end")] == ["a"]


def test_pings_are_answered_but_a_flood_of_them_is_not(client):
    client.socket.raw.sendall(ws_frame(PING, b"hello"))
    assert client.socket.read_frame() == (PONG, b"hello")
    client.socket.raw.sendall(ws_frame(PING) * 5000)
    client.post("DISCONNECT")
    assert len(list(iter(lambda: client.socket.read_frame()[0], CLOSE))) < 5000


def test_a_heart_beat_is_a_message_of_its_own(clients):
    assert clients.connect("ws", {"heart-beat": "0,100"}).socket.read_frame() == (TEXT, b"\n")


def test_pongs_stand_in_for_heart_beats(clients, queue):
    deaf, hidden = (clients.connect("ws", {"heart-beat": "500,0"}) for _ in range(2))
    deaf.socket.answers_pings = False
    deadline = time.monotonic() + 2.5
    while time.monotonic() < deadline:
        opcode, payload = hidden.socket.read_frame()
        assert opcode == PING
        hidden.socket.raw.sendall(ws_frame(PONG, payload))
    hidden.send(queue, "still here")
    assert "missed heart-beats" in deaf.until_closed()[0]["message"]
