"""Gathers settings from a TOML file, the environment and flags."""

import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import ValidationError

from broker.config.first_admin import ADMIN_VARIABLES, first_admin
from broker.config.mistakes import explain, explain_syntax
from broker.config.settings import Settings
from broker.config.shape import SINGLE_TABLES
from broker.model.errors import StartupError
from broker.model.variables import FILE_SUFFIX, PREFIX, is_link, read_variable

# Variables that the command line reads for itself.
_NOT_SETTINGS = frozenset({"HOOFBEAT_CONFIG", "HOOFBEAT_LOGIN", "HOOFBEAT_PASSCODE", "HOOFBEAT_URL"})
# These name files already, so their _FILE forms mean the same as they do.
_PATHS = frozenset({"HOOFBEAT_TLS_CERT", "HOOFBEAT_TLS_KEY", "HOOFBEAT_TLS_CLIENT_CA"})


def load_settings(file: Path | None, environment: Mapping[str, str], flags: Mapping[str, object]) -> Settings:
    """Flags beat variables, which beat the file. A flag that is None was not given."""
    values = _read_toml(file) if file else {}
    origins = dict.fromkeys(values, f"in {file}")
    for name, text, variable in _read_variables(environment):
        table, _, key = name.partition("_")
        if key and table in SINGLE_TABLES and name not in Settings.model_fields:
            if isinstance(keys := values.setdefault(table, {}), dict):
                keys[key], origins[f"{table}.{key}"] = text, f"from {variable}"
                origins.setdefault(table, f"from {PREFIX}{table.upper()}_*")
        else:
            values[name], origins[name] = text, f"from {variable}"
    for name, value in flags.items():
        if value is not None:
            values[name], origins[name] = value, f"from --{name.replace('_', '-')}"
    if (admin := first_admin(environment)) and isinstance(users := values.get("users", []), list):
        values["users"] = [*users, admin]
        origins["users"] = f"{origins['users']} and HOOFBEAT_ADMIN_*" if users else "from HOOFBEAT_ADMIN_*"
    return validate(values, origins)


def validate(values: Mapping[str, object], origins: Mapping[str, str]) -> Settings:
    """Raises StartupError, which uses `origins` to say where each bad value came from."""
    try:
        return Settings.model_validate(values)
    except ValidationError as invalid:
        raise StartupError("; ".join(explain(error, origins) for error in invalid.errors())) from None


def _read_variables(environment: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """Each setting's name and text, and the variable that gave it."""
    ours = {
        variable: text
        for variable, text in environment.items()
        if variable.startswith(PREFIX) and not is_link(variable, text)
    }
    for variable in sorted({each.removesuffix(FILE_SUFFIX) for each in ours}):
        name = variable.removeprefix(PREFIX).lower()
        if variable in _PATHS and ours.get(variable + FILE_SUFFIX):
            if ours.get(variable):
                raise StartupError(f"set {variable} or {variable}{FILE_SUFFIX}, not both")
            yield name, ours[variable + FILE_SUFFIX], variable + FILE_SUFFIX
        elif variable not in (*_NOT_SETTINGS, *ADMIN_VARIABLES) and (found := read_variable(ours, variable)):
            yield name, *found


def _read_toml(file: Path) -> dict[str, object]:
    try:
        text = file.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"{file} must be saved as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"{file} is not valid TOML: {explain_syntax(error, text)}") from None
