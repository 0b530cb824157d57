"""Gathers settings from a TOML file, the environment and flags."""

import tomllib
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from broker.config.mistakes import explain, explain_syntax
from broker.config.settings import Settings
from broker.model.errors import StartupError

ENV_PREFIX = "HOOFBEAT_"
# Variables that the command line reads for itself.
_NOT_SETTINGS = frozenset({"HOOFBEAT_CONFIG", "HOOFBEAT_LOGIN", "HOOFBEAT_PASSCODE", "HOOFBEAT_URL"})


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
        raise StartupError("; ".join(explain(error, origins) for error in invalid.errors())) from None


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
