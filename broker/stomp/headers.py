"""Reads typed values from a frame's headers.

Spaces around a value do not count, and an empty one is absent.
"""

from collections.abc import Mapping
from datetime import UTC, datetime

from broker.model.errors import ClientError, quoted
from broker.model.message import LATEST_TIME, REPLACE_HEADER
from frames import Frame

Headers = dict[str, str]

REPLACE_HEADERS = (REPLACE_HEADER, "_AMQ_LVQ_NAME")  # A SEND may give its key under either name.


def required(frame: Frame, name: str) -> str:
    value = frame.headers.get(name, "").strip()
    if not value:
        raise ClientError(f"{frame.command} needs the header {name!r}")
    return value


def optional(headers: Mapping[str, str], name: str) -> str | None:
    return headers.get(name, "").strip() or None


def first_of(headers: Mapping[str, str], *names: str) -> str | None:
    """Returns the value of the first of these headers that is present."""
    return next(filter(None, (optional(headers, name) for name in names)), None)


def flag(headers: Mapping[str, str], name: str, default: bool = False) -> bool:
    text = headers.get(name, "").strip().lower()
    if text not in ("", "true", "false", "1", "0"):
        raise ClientError(f"{name} must be true or false, not {quoted(text)}")
    return text in ("true", "1") if text else default


def number(headers: Mapping[str, str], name: str, least: int = 0) -> int | None:
    """Reads a whole number, or returns None if the header is absent. One too large to matter is capped."""
    text = headers.get(name, "").strip()
    if not text:
        return None
    digits = text.removeprefix("-").removesuffix(".0")
    if not (digits.isascii() and digits.isdigit() and len(digits) <= 20):
        raise ClientError(f"{name} must be a whole number, not {quoted(text)}")
    value = min(int(digits), LATEST_TIME) * (-1 if text[0] == "-" else 1)
    if value < least:
        raise ClientError(f"{name} must be at least {least}, not {value}")
    return value


def moment(headers: Mapping[str, str], name: str) -> int | None:
    """Reads a time as ms since 1970, from that number or from an ISO time, which is UTC unless it says."""
    text = headers.get(name, "").strip()
    if not text or text.isdigit():
        return number(headers, name)
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise ClientError(f"{name} must be ms since 1970 or an ISO time, not {quoted(text)}") from None
    return max(0, round(time.replace(tzinfo=time.tzinfo or UTC).timestamp() * 1000))
