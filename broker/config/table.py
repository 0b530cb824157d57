"""What the tables of the config file have in common."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

from broker.model.pattern import THE_REST, GlobPattern


def _split(value: object) -> object:
    return [each.strip() for each in value.split(",") if each.strip()] if isinstance(value, str) else value


def _check_patterns(texts: tuple[str, ...]) -> tuple[str, ...]:
    """`>` alone is every queue, topic, stream and exchange."""
    everything = tuple(f"/{kind}/{THE_REST}" for kind in ("queue", "topic", "stream", "exchange"))
    patterns = tuple(each for text in texts for each in (everything if text == THE_REST else (text,)))
    for pattern in patterns:
        GlobPattern.parse(pattern)
    return patterns


AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
CommaSeparated = BeforeValidator(_split)
Patterns = Annotated[tuple[str, ...], CommaSeparated, AfterValidator(_check_patterns)]


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)
