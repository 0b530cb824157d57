"""Sizes and durations, written as people write them."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, GetPydanticSchema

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


def _seconds(value: object) -> float:
    """A bare number is refused, since STOMP headers count milliseconds and most settings seconds."""
    text = str(value).lower()
    if text.strip() == "0":
        return 0
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit not in _SECONDS_IN for _, unit in parts):
        raise ValueError('write a duration with its unit, such as "500ms", "30s", "1h30m" or "7d"')
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)


def _not_a_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


Duration = Annotated[float, BeforeValidator(_seconds), Field(le=100 * 365 * 86400)]  # in seconds
Count = Annotated[int, BeforeValidator(_not_a_boolean), Field(ge=0)]
Size = Annotated[  # in bytes
    int,
    GetPydanticSchema(lambda _, schema_of: schema_of(ByteSize)),
    BeforeValidator(_not_a_boolean),
    AfterValidator(int),
    Field(gt=0),
]
