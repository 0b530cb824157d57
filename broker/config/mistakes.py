"""Says what is wrong with a setting or a file, and how to mend it, without echoing a password."""

import difflib
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Mapping

from pydantic_core import ErrorDetails

from broker.config.first_admin import ADMIN_VARIABLES
from broker.config.settings import Settings
from broker.config.shape import SECRETS, TABLES
from broker.model.errors import quoted
from broker.model.text import is_pem
from broker.model.variables import FILE_SUFFIX, PREFIX


def explain(error: ErrorDetails, origins: Mapping[str, str]) -> str:
    """`origins` says where each top-level setting came from, and any key of a table that came alone."""
    problem = error["msg"].removeprefix("Value error, ")
    if not (place := error["loc"]):
        return problem
    top, name = str(place[0]), str(place[-1])
    path = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in place)[1:]
    origin = origins.get(path, origins[top])
    setting = f"{quoted(path)} {origin}"
    table, heading = TABLES.get(top, (Settings, ""))
    match error["type"]:
        case "extra_forbidden":
            advice = _admin_variable(name) or _rightful_place(name) or _suggestion(name, table.model_fields)
            return f"unknown setting {setting}{advice}"
        case "missing":
            return f"setting {setting} is missing"
        case "literal_error":
            problem += _suggestion(error["input"], re.findall(r"'([^']+)'", error["ctx"]["expected"]))
        case "tuple_type" | "model_type" if heading and len(place) == 1:
            problem = f"write it in the file as {heading}"
    value = error["input"]
    if problem.startswith(repr(value)):
        problem = "it" + problem.removeprefix(repr(value))
    may_be_secret = "://" in str(value) or is_pem(str(value)) or (heading and len(place) == 1)
    is_secret = not SECRETS.isdisjoint(place) or origin.endswith(FILE_SUFFIX) or may_be_secret
    shown = f" {quoted(str(value))}" if isinstance(value, str | int | float) and not is_secret else ""
    return f"bad value{shown} for {setting}: {problem[0].lower()}{problem[1:]}"


def explain_syntax(error: tomllib.TOMLDecodeError, text: str) -> str:
    """Text pasted from a web page brings spaces and quotes that look like TOML's and are not."""
    if place := re.search(r"line (\d+), column (\d+)", str(error)):
        character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not character.isascii():
            return f"{error}, where there is a {unicodedata.name(character, 'stray character').lower()}"
    return str(error)


def _admin_variable(name: str) -> str:
    known = [variable.removeprefix(PREFIX).lower() for variable in ADMIN_VARIABLES]
    nearest = difflib.get_close_matches(name, known, n=1) if name.startswith("admin_") else []
    return f" (did you mean the variable {PREFIX}{nearest[0].upper()}?)" if nearest else ""


def _rightful_place(name: str) -> str:
    """In TOML, a line added at the end of a file lands in the last table."""
    if name in Settings.model_fields:
        return " (it belongs above the first table)"
    headings = [heading for table, heading in TABLES.values() if name in table.model_fields]
    return f" (it belongs in {' or '.join(headings)})" if headings else ""


def _suggestion(word: object, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(str(word).lower(), list(known), n=1, cutoff=0.5)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""
