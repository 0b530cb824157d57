"""The `[[users]]` tables."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field, SecretStr, field_validator

from broker.config.table import CommaSeparated, Table
from broker.model.pattern import THE_REST, GlobPattern

_ARGON2 = re.compile(r"\$argon2(?:id|i|d)\$v=\d+\$m=\d+,t=\d+,p=\d+\$[A-Za-z0-9+/]{11,}\$[A-Za-z0-9+/]{6,}")


def _check_patterns(texts: tuple[str, ...]) -> tuple[str, ...]:
    """`>` alone is every queue, topic and stream."""
    everything = tuple(f"/{kind}/{THE_REST}" for kind in ("queue", "topic", "stream"))
    patterns = tuple(each for text in texts for each in (everything if text == THE_REST else (text,)))
    for pattern in patterns:
        GlobPattern.parse(pattern)
    return patterns


_Patterns = Annotated[tuple[str, ...], CommaSeparated, AfterValidator(_check_patterns)]


class UserTable(Table):
    name: str = Field(pattern=r"^[^:\x00-\x1f]+$", max_length=256)  # HTTP cannot carry a colon in it
    password_hash: SecretStr
    read: _Patterns = ()
    write: _Patterns = ()
    admin: bool = False

    @field_validator("password_hash")
    @classmethod
    def _check_hash(cls, secret: SecretStr) -> SecretStr:
        if not _ARGON2.fullmatch(text := secret.get_secret_value().strip()):
            raise ValueError("it must be the whole line that `hoofbeat passwd` prints, not a password")
        return SecretStr(text)
