"""Messages as a handler gets them, and frames as they are written."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta

Body = str | bytes
Headers = Mapping[str, str | int | None]  # A header whose value is None is left out.

_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", "\r": r"\r", ":": r"\c"})
_LONGEST_WAIT = timedelta(days=36500).total_seconds()


@dataclass(frozen=True, slots=True, repr=False)
class Message:
    """A message that has been delivered. Its repr leaves out the body and headers, which may hold secrets."""

    headers: Mapping[str, str]
    body: bytes

    @property
    def text(self) -> str:
        return self.body.decode()

    @property
    def id(self) -> str:
        """The `message-id`, which is the same at each delivery."""
        return self.headers["message-id"]

    @property
    def destination(self) -> str:
        return self.headers["destination"]

    @property
    def delivery_count(self) -> int:
        """How often the message has been delivered, counting this time."""
        return int(self.headers.get("delivery-count", 2 if self.headers.get("redelivered") == "true" else 1))

    def __repr__(self) -> str:
        return f"<Message {self.id!r} from {self.destination!r}>"


def milliseconds(wait: float | timedelta) -> int:
    """Converts seconds for a header. A wait that is already over counts as none."""
    seconds = wait.total_seconds() if isinstance(wait, timedelta) else wait
    if not abs(seconds) <= _LONGEST_WAIT:
        raise ValueError(f"a wait must be a number of seconds within a hundred years, not {wait!r}")
    return max(0, round(seconds * 1000))


def encode(command: str, headers: Headers, body: Body = "") -> bytes:
    """Returns a frame's bytes.

    stomp.py's own encoder would let a NUL or a header's name end the frame early, and logs the passcode.
    """
    return with_body(encode_head(command, headers), body)


def encode_head(command: str, headers: Headers) -> bytes:
    """Returns the lines of a frame's command and headers, apart from its `content-length`."""
    lines = [command]
    for name, value in headers.items():
        if value is None or name == "content-length":
            continue
        text = str(value).lower() if isinstance(value, bool) else str(value)
        line = f"{name}:{text}"
        if "\0" in line or (command == "CONNECT" and ("\n" in line or "\r" in line)):
            raise ValueError(f"the header {name!r} has a character that STOMP cannot carry")
        if command != "CONNECT" and (line.count(":") > 1 or "\\" in line or not line.isprintable()):
            line = f"{name.translate(_ESCAPES)}:{text.translate(_ESCAPES)}"
        lines.append(line)
    return "\n".join(lines).encode() + b"\n"


def with_body(head: bytes, body: Body) -> bytes:
    """Completes a frame. Brokers tell text from bytes by its having no `content-length`."""
    if isinstance(body, str):
        if "\0" not in body:
            return b"%b\n%b\0" % (head, body.encode())
        body = body.encode()
    elif not isinstance(body, bytes):
        raise TypeError(f"a body must be str or bytes, not {type(body).__name__}")
    return b"%bcontent-length:%d\n\n%b\0" % (head, len(body), body)
