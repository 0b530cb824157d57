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
    if isinstance(body, str):
        content, has_length = body.encode(), "\0" in body
    elif isinstance(body, bytes):
        content, has_length = body, True  # Brokers tell bytes from text by the content-length.
    else:
        raise TypeError(f"a body must be str or bytes, not {type(body).__name__}")
    lines = [command]
    for name, value in {**headers, "content-length": len(content) if has_length else None}.items():
        if value is None:
            continue
        text = str(value).lower() if isinstance(value, bool) else str(value)
        line = f"{name}:{text}"
        if "\0" in line or (command == "CONNECT" and ("\n" in line or "\r" in line)):
            raise ValueError(f"the header {name!r} has a character that STOMP cannot carry")
        if command != "CONNECT" and (line.count(":") > 1 or "\\" in line or not line.isprintable()):
            line = f"{name.translate(_ESCAPES)}:{text.translate(_ESCAPES)}"
        lines.append(line)
    return b"%b\n\n%b\0" % ("\n".join(lines).encode(), content)
