"""Past times, as people and programs write them."""

import contextlib
import re
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

from pydantic import TypeAdapter

from broker.model.errors import ClientError, quoted
from broker.model.units import Duration

_DURATION: TypeAdapter[float] = TypeAdapter(Duration)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def zone_named(name: str) -> tzinfo:
    try:
        return ZoneInfo(name) if name else UTC
    except (KeyError, ValueError, OSError):
        raise ClientError(f"{quoted(name)} is not a time zone, such as Europe/Paris") from None


def past_time(text: str, now: int, zone: tzinfo = UTC) -> int:
    """Both `now` and the result are in µs since 1970. The result is never before 1970 or after `now`."""
    return min(max(0, _read(text.strip(), now, zone)), now)


def _read(text: str, now: int, zone: tzinfo) -> int:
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
        " in UTC unless it has an offset), or ms since 1970"
    )
