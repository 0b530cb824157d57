"""What the tables of the config file have in common."""

from pydantic import BaseModel, BeforeValidator, ConfigDict

AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
CommaSeparated = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)
