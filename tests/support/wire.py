"""A small blocking STOMP 1.0, 1.1 and 1.2 client on a raw socket. It shares no code with the broker."""

import itertools
import json
import re
import socket
import time
from dataclasses import dataclass
from xml.etree import ElementTree

TIMEOUT = 5  # seconds to wait for a frame that must come
QUIET = 0.25  # how long to listen for a frame that must not come, where no sentinel can prove it
VERSIONS = ("1.0", "1.1", "1.2")
DLQ = "/queue/ActiveMQ.DLQ"

_ESCAPES = {
    "1.0": {},
    "1.1": {"\\": r"\\", "\n": r"\n", ":": r"\c"},
    "1.2": {"\\": r"\\", "\n": r"\n", ":": r"\c", "\r": r"\r"},
}
_END_OF_HEADERS = re.compile(rb"\r?\n\r?\n")


class Closed(AssertionError):
    """The broker closed the connection while a frame was expected."""


class Silence(AssertionError):
    """The broker sent no frame in time."""


def credentials():
    return {"host": "/", "login": "guest", "passcode": "guest"}


def now_ms():
    return int(time.time() * 1000)


def texts(frames):
    return [frame.text for frame in frames]


def encode(command, headers=None, body=b"", version="1.2"):
    """Serialise one frame. Nothing is added: not even content-length."""
    table = str.maketrans(_ESCAPES["1.0" if command in ("CONNECT", "STOMP") else version])
    lines = [command]
    for name, value in (headers or {}).items():
        lines.append(f"{name.translate(table)}:{str(value).translate(table)}")
    if isinstance(body, str):
        body = body.encode()
    return "\n".join(lines).encode() + b"\n\n" + body + b"\0"


def _unescape(text, version):
    plain = {escape: char for char, escape in _ESCAPES[version].items()}
    return re.sub(r"\\.", lambda match: plain.get(match[0], match[0]), text)


@dataclass(repr=False)
class Frame:
    command: str
    headers: dict  # unescaped; the first of a repeated header wins
    lines: list  # the header lines exactly as they were on the wire
    body: bytes = b""

    @property
    def text(self):
        return self.body.decode()

    def __getitem__(self, name):
        assert name in self.headers, f"no {name!r} header in {self!r}"
        return self.headers[name]

    def __contains__(self, name):
        return name in self.headers

    def get(self, name, default=None):
        return self.headers.get(name, default)

    def __repr__(self):
        return f"<{self.command} {self.headers} {self.body[:100]!r}>"


class Client:
    """One connection. Methods named after a STOMP command wait for its RECEIPT."""

    def __init__(self, port, timeout=TIMEOUT):
        self.timeout = timeout
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=TIMEOUT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.version = "1.0"
        self.connected = None  # the CONNECTED frame
        self.eols = 0  # line ends seen between frames: heart-beats, or padding after a frame
        self._buffer = bytearray()
        self._inbox = []  # MESSAGE frames that arrived ahead of an awaited reply
        self._ids = itertools.count(1)

    # Bytes and frames

    def write(self, data):
        self.socket.settimeout(TIMEOUT)
        self.socket.sendall(data)

    def post(self, command, headers=None, body=b""):
        """Write a frame and wait for nothing."""
        self.write(encode(command, headers, body, self.version))

    def read(self, timeout=None):
        """The next frame on the wire, whatever it is."""
        timeout = timeout or self.timeout
        deadline = time.monotonic() + timeout
        while (frame := self._parse()) is None:
            self.socket.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                data = self.socket.recv(1 << 16)
            except TimeoutError:
                raise Silence(f"no frame within {timeout} s") from None
            except ConnectionError:
                data = b""
            if not data:
                raise Closed("the broker closed the connection")
            self._buffer += data
        return frame

    def _parse(self):
        buffer = self._buffer
        while buffer[:1] in (b"\n", b"\r"):
            self.eols += buffer[:1] == b"\n"
            del buffer[0]
        blank = _END_OF_HEADERS.search(buffer)
        if not blank:
            return None
        head = buffer[: blank.start()].decode()
        command, *lines = re.split(r"\r?\n" if self.version == "1.2" else r"\n", head)
        headers = {}
        for line in lines:
            name, colon, value = line.partition(":")
            assert colon, f"header line without a colon: {line!r}"
            headers.setdefault(_unescape(name, self.version), _unescape(value, self.version))
        start = blank.end()
        if "content-length" in headers:
            end = start + int(headers["content-length"])
        else:
            end = buffer.find(b"\0", start)
        if not 0 <= end < len(buffer):
            return None
        assert buffer[end] == 0, f"no NUL after content-length bytes: {headers}"
        frame = Frame(command, headers, lines, bytes(buffer[start:end]))
        del buffer[: end + 1]
        return frame

    def reply(self):
        """The next frame that is not a MESSAGE. Messages are kept for message()."""
        while (frame := self.read()).command == "MESSAGE":
            self._inbox.append(frame)
        return frame

    def request(self, command, headers=None, body=b""):
        """Write a frame that asks for a receipt; return the answer, RECEIPT or ERROR."""
        receipt = f"r{next(self._ids)}"
        self.post(command, {**(headers or {}), "receipt": receipt}, body)
        answer = self.reply()
        assert answer.command == "ERROR" or answer["receipt-id"] == receipt, answer
        return answer

    def call(self, command, headers=None, body=b""):
        """Like request(), and the broker must accept the frame."""
        answer = self.request(command, headers, body)
        assert answer.command == "RECEIPT", f"{command} was refused: {answer!r}"

    def refused(self, command, headers=None, body=b""):
        """Like request(), and the broker must answer ERROR, which is returned."""
        answer = self.request(command, headers, body)
        assert answer.command == "ERROR", f"{command} was accepted"
        return answer

    # Commands

    def connect(self, version="1.2", headers=None):
        offer = {} if version == "1.0" else {"accept-version": version}
        self.post("CONNECT", {**offer, **credentials(), **(headers or {})})
        self.expect_connected()
        assert self.version == version, self.connected
        return self

    def expect_connected(self):
        frame = self.read()
        assert frame.command == "CONNECTED", frame
        self.connected = frame
        self.version = frame.get("version", "1.0")
        return frame

    def send(self, destination, body="", headers=None):
        self.call("SEND", {"destination": destination, **(headers or {})}, body)

    def send_all(self, destination, bodies, headers=None):
        """Pipeline the bodies in order; wait for a receipt on the last only."""
        *first, last = bodies
        for body in first:
            self.post("SEND", {"destination": destination, **(headers or {})}, body)
        self.send(destination, last, headers)

    def subscribe(self, destination, ack="auto", headers=None):
        """Subscribe and return the subscription's id."""
        headers = {"id": f"s{next(self._ids)}", "destination": destination, "ack": ack, **(headers or {})}
        self.call("SUBSCRIBE", headers)
        return headers["id"]

    def unsubscribe(self, subscription, headers=None):
        self.call("UNSUBSCRIBE", {"id": subscription, **(headers or {})})

    def naming(self, message):
        """The headers by which ACK and NACK name a message in this connection's version."""
        if self.version == "1.2":
            return {"id": message["ack"]}
        if self.version == "1.1":
            return {"message-id": message["message-id"], "subscription": message["subscription"]}
        return {"message-id": message["message-id"]}

    def ack(self, message, headers=None):
        self.call("ACK", {**self.naming(message), **(headers or {})})

    def nack(self, message, headers=None):
        self.call("NACK", {**self.naming(message), **(headers or {})})

    def begin(self, name="tx"):
        """Begin a transaction and return the header that puts a frame in it."""
        transaction = {"transaction": name}
        self.call("BEGIN", transaction)
        return transaction

    def commit(self, transaction):
        self.call("COMMIT", transaction)

    def abort(self, transaction):
        self.call("ABORT", transaction)

    def disconnect(self):
        self.call("DISCONNECT")
        self.close()

    def close(self):
        self.socket.close()

    def drop(self):
        """End the connection with no DISCONNECT, like a process that died.

        Returns once the broker has closed its side and has had a moment to clean up.
        """
        self.socket.shutdown(socket.SHUT_WR)
        self.until_closed()
        self.close()
        time.sleep(0.1)

    # Expectations

    def message(self, timeout=None):
        frame = self._inbox.pop(0) if self._inbox else self.read(timeout)
        assert frame.command == "MESSAGE", frame
        return frame

    def messages(self, count):
        return [self.message() for _ in range(count)]

    def until(self, text):
        """The messages that come before the one whose body is `text`."""
        before = []
        while (frame := self.message()).body != text.encode():
            before.append(frame)
        return before

    def gather(self, quiet=QUIET):
        """Every message that arrives until the broker has been silent for `quiet` seconds."""
        frames = []
        try:
            while True:
                frames.append(self.message(quiet))
        except Silence:
            return frames

    def expect_silence(self, quiet=QUIET):
        frames = self.gather(quiet)
        assert not frames, f"expected nothing, got {frames}"

    def until_closed(self, timeout=None):
        """The frames that come before the broker closes the connection, as it must."""
        frames = []
        try:
            while True:
                frames.append(self.read(timeout))
        except Closed:
            return frames


def map_entries(message):
    """The body of a jms-map-json or jms-map-xml message, as a dict of strings."""
    if message.body.lstrip().startswith(b"<"):
        return {key.text: value.text or "" for key, value in ElementTree.fromstring(message.body)}
    entries = {}
    for entry in json.loads(message.body)["map"]["entry"]:
        key = entry.pop("string")  # {"string": [key, text]} or {"string": key, "long": number}
        key, value = key if isinstance(key, list) else (key, *entry.values())
        entries[key] = str(value)
    return entries
