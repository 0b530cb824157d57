"""The `[[users]]` tables."""

import re
from typing import Any, Self

from pydantic import Field, SecretStr, field_validator

from broker.config.table import Patterns, Table

_ARGON2 = re.compile(r"\$argon2(?:id|i|d)\$v=\d+\$m=\d+,t=\d+,p=\d+\$[A-Za-z0-9+/]{11,}\$[A-Za-z0-9+/]{6,}")


class UserTable(Table):
    name: str = Field(pattern=r"^[^:\x00-\x1f]+$", max_length=256)  # HTTP cannot carry a colon in it
    password_hash: SecretStr
    read: Patterns = ()
    write: Patterns = ()
    admin: bool = False
    monitor: bool = False  # sees every figure, and no message that `read` does not grant

    @classmethod
    def without_password(cls, name: str, **grants: Any) -> Self:
        """A user who is not in the file."""
        return cls.model_construct(name=name, password_hash=SecretStr(""), **grants)

    @field_validator("password_hash")
    @classmethod
    def _check_hash(cls, secret: SecretStr) -> SecretStr:
        if not _ARGON2.fullmatch(text := secret.get_secret_value().strip()):
            raise ValueError("it must be the whole line that `hoofbeat passwd` prints, not a password")
        return SecretStr(text)
