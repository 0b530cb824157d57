"""The `[archive]` table."""

from typing import Annotated, Literal, NamedTuple, Self
from urllib.parse import parse_qsl, unquote, urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from broker.config.table import AnyCase, Patterns, Table
from broker.model.units import Count, Duration

_DAY = 86400
_MOST_DAYS = 8000  # MySQL allows a table 8,192 partitions
_URL_FORM = "write it as mysql://user:password@host:port/database, with any / ? # in the password %-encoded"


class Address(NamedTuple):
    host: str
    port: int
    user: str
    password: SecretStr
    database: str
    ssl_ca: str | None  # if set, TLS is required, with a certificate for `host` that this signed

    def __str__(self) -> str:
        return f"{self.host}:{self.port}/{self.database}"

    @staticmethod
    def parse(url: str) -> "Address":
        """Raises ValueError, which quotes nothing, since any part might be a misplaced password."""
        try:
            parts = urlsplit(url)
            port, options = parts.port or 3306, dict(parse_qsl(parts.query, keep_blank_values=True))
        except ValueError:
            raise ValueError(_URL_FORM) from None
        database = parts.path.removeprefix("/")
        is_whole = parts.scheme in ("mysql", "mariadb") and parts.username and database
        if not (is_whole and parts.hostname) or parts.fragment or "@" in database or "/" in database:
            raise ValueError(_URL_FORM)
        ssl_ca = options.pop("ssl_ca", None)
        if options or ssl_ca == "":
            raise ValueError("its only option is ?ssl_ca=FILE")
        user, password = unquote(parts.username or ""), SecretStr(unquote(parts.password or ""))
        return Address(parts.hostname, port, user, password, unquote(database), ssl_ca)


class ArchiveTable(Table):
    url: SecretStr
    match: Annotated[Patterns, Field(min_length=1)]
    keep: Annotated[Duration, Field(gt=0)] = 14 * _DAY
    partition: Annotated[Literal["day", "week"], AnyCase] = "day"
    max_backlog: Annotated[Count, Field(gt=0)] = 1_000_000  # messages that wait in Redis for MySQL
    overflow: Annotated[Literal["reject", "drop"], AnyCase] = "reject"

    @property
    def address(self) -> Address:
        return Address.parse(self.url.get_secret_value())

    @field_validator("url")
    @classmethod
    def _check_url(cls, secret: SecretStr) -> SecretStr:
        Address.parse(url := secret.get_secret_value().strip())
        return SecretStr(url)

    @model_validator(mode="after")
    def _check_partition_count(self) -> Self:
        if self.partition == "day" and self.keep > _MOST_DAYS * _DAY:
            raise ValueError(f'to keep more than {_MOST_DAYS} days, set partition = "week"')
        return self
