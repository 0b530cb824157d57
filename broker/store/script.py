"""The Lua sources."""

import hashlib
from importlib.resources import files
from typing import NamedTuple

# Each file may use what those before it define.
_LIBRARIES = (
    "batch",
    "post",
    "units",
    "envelope",
    "queue",
    "limits",
    "streams",
    "demand",
    "locks",
    "bindings",
)
_STEPS = (
    "publish",
    "holders",
    "claim",
    "choose",
    "settle",
    "streams",
    "tend",
    "names",
    "inspect",
    "manage",
    "leases",
    "archive",
    "letters",
    "crossing",
)


class Script(NamedTuple):
    source: str
    sha: str


def _read(name: str) -> str:
    return (files(__package__) / "lua" / f"{name}.lua").read_text(encoding="utf-8")


def _script(source: str) -> Script:
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())


_COMMIT = "\n".join(
    [*map(_read, _LIBRARIES), *(f"do\n{_read(f'steps/{name}')}\nend" for name in _STEPS), _read("commit")]
)

# A full Redis refuses the first of these before it starts, and always runs the second.
COMMIT_IF_ROOM = _script(f"#!lua\n{_COMMIT}")
COMMIT = _script(f"#!lua flags=allow-oom\n{_COMMIT}")
TAKE_LEASE = _script(_read("lease"))
