"""Reads sizes, durations, rates and past times as people write them."""

import contextlib
import re
from datetime import UTC, datetime, timedelta, tzinfo
from fractions import Fraction
from typing import Annotated
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, Field, TypeAdapter

from broker.model.errors import ClientError, quoted

_SECONDS_IN = {
    name: seconds
    for names, seconds in {
        "ms msec millisecond milliseconds": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 604800,
    }.items()
    for name in names.split()
}
_PART = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*([a-z]+)\s*")
_BYTES_IN = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in {"b": 1000, "ib": 1024, "i": 1024}.items()
}
_RATE = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,12})?)\s*(?:/|per\s)\s*([0-9a-z.\s]+)")
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*([a-z]*)")


def _seconds(value: object) -> float:
    """Reads a duration such as "1h30m" as seconds.

    A bare number other than 0 is refused, since STOMP headers count milliseconds and most settings seconds.
    """
    text = str(value).lower()
    if text.strip() == "0":
        return 0
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit not in _SECONDS_IN for _, unit in parts):
        raise ValueError('write a duration with its unit, such as "500ms", "30s", "1h30m" or "7d"')
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)


def _bytes(value: object) -> int:
    """Reads a size such as "64KiB" as bytes.

    pydantic's ByteSize will not do: it stops at what it cannot read, and so takes "1,5GB" for one byte.
    """
    size = _SIZE.fullmatch(str(value).strip().lower())
    if not size or size[2] not in _BYTES_IN:
        raise ValueError('write a size in bytes or with its unit, such as "64KiB", "500MB" or "1.5GiB"')
    return int(Fraction(size[1]) * _BYTES_IN[size[2]])


def _per_second(value: object) -> float:
    """Reads a rate such as "600/m" as a number per second. 0 means no limit."""
    text = str(value).strip().lower()
    if text == "0":
        return 0
    count, period = 0.0, 0.0
    if rate := _RATE.fullmatch(text):
        with contextlib.suppress(ValueError):
            count, period = float(rate[1]), _seconds(rate[2] if rate[2][0].isdigit() else f"1{rate[2]}")
    if not (count and period):
        raise ValueError('write a rate above nothing, such as "400/s", "600/m" or "5/10s", or 0 for no limit')
    if period / count > 365 * 86400:
        raise ValueError("the rate must be at least one a year")
    return count / period


def _not_a_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


Duration = Annotated[float, BeforeValidator(_seconds), Field(le=100 * 365 * 86400)]  # in seconds
Rate = Annotated[float, BeforeValidator(_per_second)]  # per second
Whole = Annotated[int, BeforeValidator(_not_a_boolean)]
Count = Annotated[Whole, Field(ge=0)]
Size = Annotated[int, BeforeValidator(_bytes), Field(gt=0, lt=2**63)]  # in bytes
SizeOrNothing = Annotated[int, BeforeValidator(_bytes), Field(lt=2**63)]  # It may be 0.


_DURATION: TypeAdapter[float] = TypeAdapter(Duration)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def zone_named(name: str) -> tzinfo:
    """Returns the time zone of this name, or UTC if the name is empty. Raises ClientError."""
    try:
        return ZoneInfo(name) if name else UTC
    except (KeyError, ValueError, OSError):
        raise ClientError(f"{quoted(name)} is not a time zone, such as Europe/Paris") from None


def past_time(text: str, now: int, zone: tzinfo = UTC) -> int:
    """Reads a time that is given as how long ago, as an ISO date and time, or as ms since 1970.

    Both `now` and the result are in µs since 1970. The result is never before 1970 or after `now`.
    """
    return min(max(0, _read_time(text.strip(), now, zone)), now)


def _read_time(text: str, now: int, zone: tzinfo) -> int:
    if text.lower() == "now":
        return now
    # Shorter numbers are more likely seconds, or a duration without its unit, than a time in 1970.
    if re.fullmatch(r"0|[0-9]{12,16}", text):
        return 1000 * int(text)
    if len(text) <= 64 and not text.isdigit():
        with contextlib.suppress(ValueError):
            return now - round(1_000_000 * _DURATION.validate_python(text))
        with contextlib.suppress(ValueError):
            time = datetime.fromisoformat(text)
            return (time.replace(tzinfo=time.tzinfo or zone) - _EPOCH) // timedelta(microseconds=1)
    raise ClientError(
        f"{quoted(text)} is not a time; write how long ago (2h), a date and time (2025-03-04T09:30,"
        " with an offset such as Z if you wish), or ms since 1970"
    )
