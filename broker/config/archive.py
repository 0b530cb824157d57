"""The `[archive]` table."""

from typing import Annotated, Literal

from pydantic import Field, SecretStr, field_validator

from broker.config.table import AnyCase, Patterns, Table
from broker.model.units import Count, Duration


class ArchiveTable(Table):
    url: SecretStr
    match: Annotated[Patterns, Field(min_length=1)]
    keep: Annotated[Duration, Field(gt=0)] = 14 * 86400
    partition: Annotated[Literal["day", "week"], AnyCase] = "day"
    max_backlog: Annotated[Count, Field(gt=0)] = 1_000_000  # messages that wait in Redis for MySQL
    overflow: Annotated[Literal["reject", "drop"], AnyCase] = "reject"

    @field_validator("url")
    @classmethod
    def _check_url(cls, secret: SecretStr) -> SecretStr:
        if not (url := secret.get_secret_value().strip()).startswith(("mysql://", "mariadb://")):
            raise ValueError("write it as mysql://user:password@host:port/database")
        return SecretStr(url)
