import time

import pytest

from tests.support.servers import free_port
from tests.support.sockets import (
    BINARY,
    CLOSE,
    MORE,
    PING,
    PONG,
    TEXT,
    Dialler,
    WebSocket,
    upgrade_request,
    ws_frame,
)
from tests.support.wire import encode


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
        ("/", "stomp", "stomp"),
        ("/", "stomp, v10.stomp", "v10.stomp"),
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


def test_react_native_may_strip_the_nul_from_each_text_message(clients, queue):
    client = clients.dial("ws")
    raw = client.socket.raw
    raw.sendall(ws_frame(TEXT, encode("CONNECT", {"accept-version": "1.2"})[:-1]))
    opcode, answer = client.socket.read_frame()  # It would strip the NUL from our text too.
    assert (opcode, answer[:10], answer[-1:]) == (BINARY, b"CONNECTED\n", b"\0")

    plain = encode("SEND", {"destination": queue}, "plain\n")[:-1]
    long = encode("SEND", {"destination": queue, "content-length": 20_000}, "é" * 10_000)[:-1]
    pieces = [
        ws_frame(TEXT, encode("SUBSCRIBE", {"id": 1, "destination": queue})[:-1]),
        ws_frame(TEXT, b"\n"),
        ws_frame(TEXT, plain),
        ws_frame(TEXT, plain[:-3], final=False) + ws_frame(PING) + ws_frame(MORE, plain[-3:]),
        *(ws_frame(TEXT, long[start : start + 8192]) for start in range(0, len(long), 8192)),
        ws_frame(BINARY, encode("SEND", {"destination": queue, "content-length": 1}, b"\0")),
        ws_frame(TEXT, encode("SEND", {"destination": queue, "content-length": 0})[:-1]),
    ]
    raw.sendall(b"".join(pieces))
    assert [each.text for each in client.messages(5)] == ["plain\n", "plain\n", "é" * 10_000, "\0", ""]


@pytest.mark.parametrize("opcode", [TEXT, BINARY])
def test_a_client_that_sends_each_nul_by_itself_is_not_taken_for_react_native(clients, queue, opcode):
    client = clients.dial("ws")
    pieces = [
        encode("CONNECT")[:-1],
        b"\0",
        encode("SEND", {"destination": queue}, "one ")[:-1],
        b"body",
        b"\0",
    ]
    client.socket.raw.sendall(b"".join(ws_frame(opcode if each == b"\0" else TEXT, each) for each in pieces))
    client.expect_connected()
    client.subscribe(queue)
    assert client.message().text == "one body"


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


def test_a_text_message_need_not_be_utf8(client, queue):
    client.subscribe(queue)
    body = bytes(range(1, 256))
    frame = encode("SEND", {"destination": queue}, body)
    client.socket.raw.sendall(ws_frame(TEXT, frame[:-9], final=False) + ws_frame(MORE, frame[-9:]))
    assert client.message().body == body


@pytest.mark.parametrize(
    ("before", "opcode", "final"),
    [
        (b"", MORE, True),
        (ws_frame(TEXT, b"\n", final=False), TEXT, True),
        (b"", 3, True),
        (b"", 0x40 | TEXT, True),
        (b"", PING, False),
    ],
    ids=["stray continuation", "unfinished message", "unknown opcode", "reserved bit", "split ping"],
)
def test_only_what_comes_before_a_bad_frame_takes_effect(clients, client, queue, before, opcode, final):
    good, bad = (encode("SEND", {"destination": queue}, body) for body in "ab")
    client.socket.raw.sendall(ws_frame(TEXT, good) + before + ws_frame(opcode, bad, final))
    assert "bad WebSocket frame" in client.until_closed()[0]["message"]
    assert client.socket.close_code == 1002
    reader = clients.connect()
    reader.send(queue, "end")
    reader.subscribe(queue)
    assert [message.text for message in reader.until("end")] == ["a"]


def test_a_long_request_may_come_in_pieces_with_a_frame_right_behind_it(clients):
    client = clients.bare("ws")
    client.socket = WebSocket(client.socket)
    request = upgrade_request(headers={"Cookie": "x" * 50_000})
    for piece in request[:30_000], request[30_000:-1]:
        client.socket.raw.sendall(piece)
        time.sleep(0.05)
    client.socket.raw.sendall(request[-1:] + ws_frame(TEXT, encode("CONNECT", {"accept-version": "1.2"})))
    assert client.socket.read_response()[0] == 101
    assert client.read().command == "CONNECTED"


@pytest.mark.parametrize(
    "request_",
    [
        b"\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n",
        b"CONNECT\r\naccept-version:1.2\r\n\r\n\0",
        upgrade_request().replace(b"GET", b"POST"),
        upgrade_request().replace(b"Sec-WebSocket-Key", b"Other"),
        upgrade_request(headers={"Host": "xn--é:x"}),
        upgrade_request(headers={"Origin": "https://é.example"}),
        upgrade_request(headers={"Origin": "http://localhost", "origin": "https://other.example"}),
    ],
    ids=["empty", "plain HTTP", "plain STOMP", "POST", "no key", "bad host", "bad origin", "two origins"],
)
def test_a_bad_request_is_answered_and_closed(clients, request_):
    socket = WebSocket(clients.bare("ws").socket)
    socket.raw.sendall(request_)
    assert 400 <= socket.read_response()[0] < 500
    assert socket.raw.recv(1) == b""


@pytest.mark.parametrize("pause", [0, 0.2])
def test_a_session_that_is_refused_at_once_says_why_after_the_handshake(rig, pause):
    broker = rig.broker(ws_port=free_port(), max_connections=1)
    rig.connect(broker)
    client = Dialler(rig, broker, None).bare("ws")
    client.socket = WebSocket(client.socket)
    time.sleep(pause)
    assert client.socket.shake_hands()[0] == 101
    assert "max_connections" in client.until_closed()[0]["message"]
    assert client.socket.close_code == 1000
