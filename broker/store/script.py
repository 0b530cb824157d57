"""Links the files under lua/ into the scripts that Redis runs.

Redis takes a script as one text, so this module supplies `require`. It also replaces the names that Lua
shares with Python, such as `KEY.DUE`, `MEMORY.USABLE` and the records of records.py, so that they cost
nothing at run time.
"""

import hashlib
import re
from collections.abc import Iterable
from importlib.resources import files
from typing import NamedTuple

from broker.model import envelope
from broker.model.errors import ClientError, Code, Refused
from broker.model.events import What
from broker.model.job import TURN_HEADER
from broker.model.message import DEFAULT_PRIORITY, LATEST_TIME, USER_HEADER, Flag
from broker.store import memory, meta, records
from broker.store.keys import CommonKeys, QueueKeys


class Script(NamedTuple):
    source: bytes
    sha: bytes


_FOLDER = files(__package__) / "lua"
_SOURCES = {
    prefix + file.name.removesuffix(".lua"): file.read_text(encoding="utf-8")
    for prefix, folder in (("", _FOLDER), ("ops.", _FOLDER / "ops"))
    for file in sorted(folder.iterdir(), key=str)
    if file.is_file()
}

# These are the fields of a queue's policy that any script reads.
POLICY_FIELDS = frozenset(
    name for source in _SOURCES.values() for name in re.findall(r"policy\.(\w+)", source)
)
# A refusal is a code, this mark and a text. In Lua, `CODE.FULL` and the like stand for the first two.
_CODE_END = "|"
# A refusal that begins with this is the only kind after which some of the unit may have been done.
FAILED_PARTWAY = f"{Code.INTERNAL}{_CODE_END}Redis failed part of the way: "

_CONSTANT = re.compile(r"\b(?:CODE|WHAT|KEY|QUEUE_KEY|ENVELOPE|MEMORY|META|OPS|TEXT)\.[A-Z_]+")
_CONSTRUCTOR = re.compile(r"\b(RECORD|EVENT)\.(\w+)\{")
_BRACKET_COMMA_OR_STRING = re.compile(r"""[][(){},]|'[^'\n]*'""")
_META_FIELD = re.compile(r"(?:\b(?:queue|self):(?:get|set|count)\('|\bnumbers\.)(\w+:?)")


def spell_refusal(error: ClientError) -> str:
    """Returns the reason with which a script is to refuse some work, so that its lane gets this error."""
    return f"{error.code}{_CODE_END}{error}"


def read_refusal(reason: str) -> Refused:
    """Returns the error for a reason that a script has given for refusing some work."""
    code, _, text = reason.partition(_CODE_END)
    return Refused(text, Code(code))


def _lua_list(texts: Iterable[str]) -> str:
    return "{" + ", ".join(map(repr, texts)) + "}"


def _constants() -> dict[str, object]:
    """Returns the Lua that stands in for each shared name."""
    fields = envelope.FIELDS.items()
    layout = "".join(f"c{size}" if name in ("signature", "id") else f"I{size}" for name, size in fields)

    def only(*names: str) -> str:
        """Returns a layout that reads these fields, and all as numbers, since Lua would allocate a string."""
        return "'>" + "".join(f"I{size}" if name in names else "x" * size for name, size in fields) + "'"

    modules = (
        f"{op} = '{name}'"
        for name, source in _SOURCES.items()
        for op in re.findall(r"(?m)^ops\.(\w+) =", source)
    )
    return {
        **{f"CODE.{code.name}": repr(code + _CODE_END) for code in Code},
        **{f"WHAT.{what.name}": repr(what.value) for what in What},
        **{f"KEY.{name.upper()}": place for place, name in enumerate(CommonKeys._fields, 1)},
        **{f"QUEUE_KEY.{name.upper()}": offset for offset, name in enumerate(QueueKeys._fields)},
        **{f"ENVELOPE.{name.upper()}_AT": offset + 1 for name, offset in envelope.OFFSETS.items()},
        **{f"ENVELOPE.{name}": bit for name, bit in vars(Flag).items() if name.isupper()},
        "ENVELOPE.SIGNATURE": "'" + "".join(f"\\{byte:03}" for byte in envelope.SIGNATURE) + "'",
        "ENVELOPE.BLANK": r"'\137HOOF\0'",  # It stands in a ready list for a message that has gone.
        "ENVELOPE.SIGNATURE_AS_NUMBER": int.from_bytes(envelope.SIGNATURE),
        "ENVELOPE.LAYOUT": f"'>{layout}'",
        "ENVELOPE.OUTLINE": only("signature", "flags", "header_size", "body_size"),
        "ENVELOPE.MEASURES": only("signature", "flags", "priority", "expires", "header_size", "body_size"),
        "ENVELOPE.FIXED_SIZE": envelope.FIXED_SIZE,
        "ENVELOPE.DEFAULT_PRIORITY": DEFAULT_PRIORITY,
        "ENVELOPE.LATEST_TIME": LATEST_TIME,
        **{f"MEMORY.{name}": level for name, level in vars(memory).items() if name.isupper()},
        "META.PENDING_GAINS": _lua_list(meta.PENDING_GAINS),
        "META.PENDING_LOSSES": _lua_list(meta.PENDING_LOSSES),
        "META.TOTALS": _lua_list(meta.TOTALS),
        "TEXT.USER_LABEL": repr(f"{USER_HEADER}:"),
        "TEXT.TURN_HEADER": repr(TURN_HEADER),
        "TEXT.FAILED_PARTWAY": repr(FAILED_PARTWAY),
        "OPS.MODULES": "{" + ", ".join(modules) + "}",
    }


def _entries_of_table(code: str, start: int) -> tuple[list[str], int]:
    """Splits the table whose text begins at `start`, just after its brace. Returns also where it ends."""
    entries, depth = [], 0
    for mark in _BRACKET_COMMA_OR_STRING.finditer(code, start):
        if depth == 0 and mark[0] in ",}":
            entries.append(code[start : mark.start()].strip())
            start = mark.end()
            if mark[0] == "}":
                break
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
    return [entry for entry in entries if entry], start


def expand_records(code: str) -> str:
    """Replaces each use of a record's names with positions. Raises ValueError if a name is wrong."""
    # The last comes first, so that a record within another is expanded before that one is.
    for found in reversed([*_CONSTRUCTOR.finditer(code)]):
        kind, name = found.groups()
        entries, end = _entries_of_table(code, found.end())
        pairs = [entry.partition(" = ") for entry in entries]
        types = records.BY_NAME[name].__annotations__
        if [field for field, _, _ in pairs] != [*types]:
            raise ValueError(f"{kind}.{name} must name these fields, in order: {', '.join(types)}")
        values = [repr(name)] if kind == "EVENT" else []
        for field, _, value in pairs:
            # Redis would turn false into None, and a nil would cut the list short.
            values.append(f"({value}) and 1 or 0" if types[field] is bool else f"({value}) or false")
        code = code[: found.start()] + "{" + ", ".join(values) + "}" + code[end:]
    code = re.sub(r"#RECORD\.(\w+)", lambda found: str(len(records.BY_NAME[found[1]]._fields)), code)
    return re.sub(
        r"\bRECORD\.(\w+)\.(\w+)",
        lambda found: str(records.BY_NAME[found[1]]._fields.index(found[2]) + 1),
        code,
    )


def check_meta_fields(code: str) -> None:
    if unlisted := set(_META_FIELD.findall(code)) - meta.FIELDS.keys():
        raise ValueError(f"store/meta.py does not list these fields: {', '.join(sorted(unlisted))}")


def _translate(source: str) -> str:
    code, constants = re.sub(r"(?m)^ *--.*", "", source), _constants()
    check_meta_fields(code)
    return _CONSTANT.sub(lambda name: str(constants[name[0]]), expand_records(code))


def _link(main: str) -> str:
    """A script makes its functions anew in each run, so a module is run only when it is first required."""
    modules = (
        f"name == '{name}' then module = (function()\n{source}end)()"
        for name, source in _SOURCES.items()
        if name not in (main, "lease", "beat", "probe", "glance")
    )
    branches = "\nelseif ".join(modules)
    return _translate(
        "local loaded = {}\nlocal function require(name)\nlocal module = loaded[name]\n"
        f"if module then return module\nelseif {branches} end\nloaded[name] = module\nreturn module\nend\n"
        + _SOURCES[main]
    )


def _script(source: str) -> Script:
    return Script(source.encode(), hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest().encode())


_COMMIT = _link("commit")

# A full Redis refuses the first of these before it starts, and always runs the second.
COMMIT_IF_ROOM = _script(f"#!lua\n{_COMMIT}")
COMMIT = _script(f"#!lua flags=allow-oom\n{_COMMIT}")
TAKE_LEASE = _script(_SOURCES["lease"])
BEAT = _script(_SOURCES["beat"])
PROBE = _script(_SOURCES["probe"])
GLANCE = _script(f"#!lua flags=no-writes\n{_translate(_SOURCES['glance'])}")
