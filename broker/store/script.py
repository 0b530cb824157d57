"""The Lua sources."""

import hashlib
import re
from importlib.resources import files
from typing import NamedTuple

# Each file may use what those before it define.
_LIBRARIES = (
    "batch",
    "post",
    "bindings",
    "units",
    "envelope",
    "arrivals",
    "queue",
    "ready",
    "fates",
    "limits",
    "streams",
    "demand",
    "locks",
)


class Script(NamedTuple):
    source: str
    sha: str


_FOLDER = files(__package__) / "lua"


def _read(name: str) -> str:
    return (_FOLDER / name).read_text(encoding="utf-8")


def _script(source: str) -> Script:
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())


def _define_step() -> str:
    """A script makes all its functions anew in each run, so a file of steps is run only if one is used."""
    sources = sorted(_read(f"steps/{file.name}") for file in (_FOLDER / "steps").iterdir())
    branches = []
    for source in sources:
        tests = (f"name == '{name}'" for name in re.findall(r"(?m)^steps\.(\w+) =", source))
        branches.append(f"if {' or '.join(tests)} then\n{source}\nend")
    body = "\n".join(branches)
    return f"setmetatable(steps, {{__index = function(_, name)\n{body}\nreturn rawget(steps, name) end}})"


_COMMIT = "\n".join([*(_read(f"{name}.lua") for name in _LIBRARIES), _define_step(), _read("commit.lua")])

# A full Redis refuses the first of these before it starts, and always runs the second.
COMMIT_IF_ROOM = _script(f"#!lua\n{_COMMIT}")
COMMIT = _script(f"#!lua flags=allow-oom\n{_COMMIT}")
TAKE_LEASE = _script(_read("lease.lua"))
