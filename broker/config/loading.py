"""Gathers settings from a TOML file, the environment and flags, and explains bad ones."""

import difflib
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from broker.config.settings import Settings
from broker.model.errors import StartupError, quoted

ENV_PREFIX = "HOOFBEAT_"
# Variables that the command line reads for itself.
_NOT_SETTINGS = frozenset({"HOOFBEAT_CONFIG", "HOOFBEAT_LOGIN", "HOOFBEAT_PASSCODE", "HOOFBEAT_URL"})
_SECRETS = frozenset({"redis", "url", "users"})


def load_settings(file: Path | None, environment: Mapping[str, str], flags: Mapping[str, object]) -> Settings:
    """Flags beat variables, which beat the file. A flag that is None was not given."""
    values: dict[str, object] = {}
    origins: dict[str, str] = {}
    for name, value in (_read_toml(file) if file else {}).items():
        values[name], origins[name] = value, f"in {file}"
    for variable, text in environment.items():
        if variable.startswith(ENV_PREFIX) and variable not in _NOT_SETTINGS:
            name = variable.removeprefix(ENV_PREFIX).lower()
            values[name], origins[name] = text, f"from {variable}"
    for name, value in flags.items():
        if value is not None:
            values[name], origins[name] = value, f"from --{name.replace('_', '-')}"
    try:
        return Settings.model_validate(values)
    except ValidationError as invalid:
        raise StartupError("; ".join(_explain(error, origins) for error in invalid.errors())) from None


def _read_toml(file: Path) -> dict[str, object]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"{file} must be saved as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"{file} is not valid TOML: {error}") from None


def _explain(error: ErrorDetails, origins: Mapping[str, str]) -> str:
    problem = error["msg"].removeprefix("Value error, ")
    place = error["loc"]
    if not place:
        return problem
    path = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in place)[1:]
    setting = f"{quoted(path)} {origins[str(place[0])]}"
    table = _table_at(place[:-1])
    if error["type"] == "extra_forbidden":
        return f"unknown setting {setting}{_suggestion(place[-1], table.model_fields)}"
    if error["type"] == "missing":
        return f"setting {setting} is missing"
    if error["type"] == "literal_error":
        problem += _suggestion(error["input"], get_args(table.model_fields[str(place[-1])].annotation))
    shown = isinstance(error["input"], str | int | float) and _SECRETS.isdisjoint(place)
    value = f" {quoted(str(error['input']))}" if shown else ""
    return f"bad value{value} for {setting}: {problem[0].lower()}{problem[1:]}"


def _table_at(place: tuple[int | str, ...]) -> type[BaseModel]:
    """The model for a place such as ("queues", 0)."""
    table: type[BaseModel] = Settings
    for name in place:
        if isinstance(name, str):
            members = get_args(table.model_fields[name].annotation)
            table = next((m for m in members if isinstance(m, type) and issubclass(m, BaseModel)), table)
    return table


def _suggestion(word: object, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(str(word).lower(), list(known), n=1, cutoff=0.5)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""
