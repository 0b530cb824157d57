"""`hoofbeat send` and `hoofbeat receive`, run as a shell would against a real broker."""

import contextlib
import itertools
import json
import os
import pty
import select
import signal
import socket
import subprocess
import sys
import uuid
from subprocess import PIPE

import pytest

from frames import Frame, Parser, encode
from tests.support.calls import Api
from tests.support.layouts import Layout, runs_on
from tests.support.servers import HOOFBEAT, Broker, free_port


class Shell:
    """Runs the commands against one port, on a queue of its own."""

    def __init__(self, port, cleanup):
        self.port = port
        self.queue = f"/queue/{uuid.uuid4().hex}"
        self._cleanup = cleanup

    def start(self, command, *arguments, stdout=PIPE, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HOOFBEAT_")}
        process = subprocess.Popen(
            [*HOOFBEAT, command, self.queue, *arguments],
            env={**inherited, "HOOFBEAT_PORT": str(self.port), **variables},
            stdin=PIPE,
            stdout=stdout,
            stderr=PIPE,
            bufsize=0,
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process

    def run(self, *arguments, stdin=b"", **options):
        return output_of(self.start(*arguments, **options), stdin)

    def fill(self, *bodies):
        sends = [Frame("SEND", {"destination": self.queue}, body) for body in bodies]
        assert next(self._answers(*sends, Frame("DISCONNECT", {"receipt": "0"}))).command == "RECEIPT"

    def remaining(self):
        """Take every message that is in the queue."""
        marker = Frame("SEND", {"destination": self.queue}, b"END")
        messages = self._answers(marker, Frame("SUBSCRIBE", {"destination": self.queue, "id": "0"}))
        return list(itertools.takewhile(lambda message: message.body != marker.body, messages))

    def _answers(self, *frames):
        parser = Parser()
        with socket.create_connection(("127.0.0.1", self.port), 20) as link:
            link.sendall(b"".join(map(encode, [Frame("CONNECT", {"accept-version": "1.2"}), *frames])))
            while data := link.recv(2**16):
                yield from (frame for frame in parser.feed(data) if frame.command != "CONNECTED")
        raise AssertionError("the broker closed the connection")


def output_of(process, stdin=b""):
    """Wait for a quiet success."""
    output, errors = process.communicate(stdin, timeout=30)
    assert (process.returncode, errors) == (0, b"")
    return output


def complaint_of(process, stdin=b""):
    """Wait for a failure that is explained in one line."""
    _, errors = process.communicate(stdin, timeout=30)
    assert process.returncode == 1
    (line,) = errors.decode().splitlines()
    return line


def bodies(messages):
    return [message.body for message in messages]


layout = runs_on(Layout("shell", nodes=1, redis="private", settings={"max_body_size": "1MiB"}))


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def shell(broker, cleanup):
    return Shell(broker.port, cleanup)


@pytest.fixture
def listener():
    """A port where the test itself plays the broker's part, to withhold what a broker would give."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(20)
        yield listener


def test_a_body_and_headers_arrive_as_given(shell):
    assert shell.run("send", b"h\xe9y", "-H", "url:http://a\\b", "-H", "rider: Zoë") == b""
    (message,) = shell.remaining()
    assert (message.body, message.headers["url"], message.headers["rider"]) == (
        b"h\xe9y",
        "http://a\\b",
        "Zoë",
    )


def test_any_bytes_go_from_stdin_to_stdout(shell):
    body = bytes(range(256)) * 4000 + b"\r\n"
    shell.run("send", stdin=body)
    assert shell.run("receive", "-n", "1") == body + b"\n"


def test_an_empty_argument_is_an_empty_message(shell):
    shell.run("send", "", stdin=b"ignored")
    assert bodies(shell.remaining()) == [b""]


def test_each_line_is_a_message_in_order(shell):
    numbers = [b"%d" % number for number in range(3000)]
    shell.run("send", "--lines", stdin=b"\n".join(numbers) + b"\ncrlf\r\n\na\rb\0\nlast")
    assert bodies(shell.remaining()) == [*numbers, b"crlf", b"", b"a\rb\0", b"last"]


def test_a_byte_order_mark_is_no_part_of_a_line_but_a_whole_body_keeps_it(shell):
    saved = "\ufeffone\r\ntwo\r\n".encode()
    shell.run("send", "--lines", stdin=saved)
    shell.run("send", "--lines", stdin=saved[:3])
    shell.run("send", stdin=saved)
    shell.run("send", stdin="wide".encode("utf-16"))
    assert bodies(shell.remaining()) == [b"one", b"two", saved, "wide".encode("utf-16")]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_lines_in_utf_16_are_refused_by_name(shell, encoding):
    assert "UTF-16" in complaint_of(shell.start("send", "--lines"), "\ufeffone\r\ntwo".encode(encoding))
    assert shell.remaining() == []


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_lines_stream_through_until_the_receiver_is_stopped(shell, stop):
    sender, receiver = shell.start("send", "--lines"), shell.start("receive")
    for line in b"one\n", b"two\n":
        sender.stdin.write(line)
        assert receiver.stdout.readline() == line
    receiver.send_signal(stop)
    assert output_of(receiver) == output_of(sender) == b""
    assert shell.remaining() == []


@pytest.mark.parametrize("count", [1, 3])
def test_a_count_leaves_the_other_messages_untouched(shell, count):
    sent = [b"a", b"b", b"c", b"d", b"e"]
    shell.fill(*sent)
    assert shell.run("receive", "-n", str(count)).splitlines() == sent[:count]
    rest = shell.remaining()
    assert bodies(rest) == sent[count:]
    assert all(message.headers.get("redelivered") != "true" for message in rest)


def test_a_closed_pipe_ends_receive_and_loses_nothing(shell):
    receiver = shell.start("receive")
    shell.fill(b"read")
    assert receiver.stdout.readline() == b"read\n"
    receiver.stdout.close()
    shell.fill(b"unread", b"too")
    assert (receiver.wait(30), receiver.stderr.read()) == (0, b"")
    assert bodies(shell.remaining()) == [b"unread", b"too"]


def test_ctrl_c_ends_a_blocked_write_and_keeps_the_message(shell):
    body = b"x" * 2**20
    shell.fill(body)
    receiver = shell.start("receive")
    receiver.stdout.read(1)
    receiver.send_signal(signal.SIGINT)
    assert (receiver.wait(30), receiver.stderr.read()) == (0, b"")
    assert bodies(shell.remaining()) == [body]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_keeps_the_message(shell):
    shell.fill(b"bale")
    with open("/dev/full", "wb") as full:
        assert "No space left" in complaint_of(shell.start("receive", stdout=full))
    assert bodies(shell.remaining()) == [b"bale"]


def test_a_terminal_is_shown_control_characters_as_text(shell, cleanup):
    shell.fill("\x1b[2J\r\x9b\té".encode() + b"\xff")
    screen, terminal = pty.openpty()
    for descriptor in screen, terminal:
        cleanup.callback(os.close, descriptor)
    shell.run("receive", "-n", "1", stdout=terminal, PYTHONIOENCODING="utf-8")
    assert select.select([screen], [], [], 10)[0]
    assert os.read(screen, 100).decode().rstrip() == "\\x1b[2J\\r\\x9b\té\\xff"


def test_a_refused_message_fails_send(shell):
    assert "over the limit" in complaint_of(shell.start("send"), stdin=b"x" * 2**24)


def test_a_refused_subscription_fails_receive(shell):
    assert "prefetch-count" in complaint_of(shell.start("receive", "-H", "prefetch-count:plenty"))


def test_a_lost_broker_is_one_line(tmp_path, cleanup):
    with Broker(tmp_path) as broker:
        shell = Shell(broker.port, cleanup)
        sender, receiver = shell.start("send", "--lines"), shell.start("receive")
        sender.stdin.write(b"bale\n")
        assert receiver.stdout.readline() == b"bale\n"
        broker.kill()
        for process in sender, receiver:
            assert complaint_of(process) == f"Error: lost the connection to 127.0.0.1:{broker.port}"


@pytest.mark.parametrize("command", ["send", "receive"])
def test_an_unreachable_broker_is_one_line(cleanup, command):
    port = free_port()
    complaint = complaint_of(Shell(port, cleanup).start(command))
    assert complaint == f"Error: cannot reach a broker at 127.0.0.1:{port}: Connection refused"


def test_send_logs_in_and_fails_without_a_receipt(listener, cleanup):
    shell = Shell(listener.getsockname()[1], cleanup)
    sender = shell.start("send", "a\nb", "--lines", "--login", "ed", HOOFBEAT_PASSCODE="oats:1")
    parser, frames = Parser(), []
    with listener.accept()[0] as link:
        link.sendall(encode(Frame("CONNECTED", {"version": "1.2"})))
        while len(frames) < 4 and (data := link.recv(1024)):
            frames += parser.feed(data)
    assert [frame.command for frame in frames] == ["CONNECT", "SEND", "SEND", "DISCONNECT"]
    assert (frames[0].headers["login"], frames[0].headers["passcode"]) == ("ed", "oats:1")
    assert "lost the connection" in complaint_of(sender)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["send", "-H", "colonless"], "write NAME:VALUE"),
        (["send", "-H", "a\nb:c"], "one line of UTF-8"),
        (["receive", "-H", "ack:auto"], "sets ack itself"),
        (["receive", "-n", "2", "-H", "prefetch-count:9"], "-n sets the prefetch"),
    ],
)
def test_a_bad_header_is_a_usage_error(cleanup, arguments, advice):
    process = Shell(free_port(), cleanup).start(*arguments)
    assert advice in process.communicate(timeout=30)[1].decode()
    assert process.returncode == 2


def test_the_command_line_loads_without_stomp_py():
    check = "import sys, broker.cli.send_receive; sys.exit('stomp' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_broker_that_has_had_no_dead_letter_lists_none(rig):
    api = Api(rig.broker(http_port=free_port()))

    assert json.loads(api.output("dead-letters", "--json")) == []
