"""Which settings are tables and which are secrets, as their types say."""

from typing import get_args, get_origin

from pydantic import SecretStr

from broker.config.settings import Settings
from broker.config.table import Table

# By the setting that holds them, with their headings in the file.
TABLES: dict[str, tuple[type[Table], str]] = {
    name: (kind, f"[[{name}]]" if get_origin(field.annotation) is tuple else f"[{name}]")
    for name, field in Settings.model_fields.items()
    for kind in (field.annotation, *get_args(field.annotation))
    if isinstance(kind, type) and issubclass(kind, Table)
}
# The tables that there is one of, so that a variable can name a key, as HOOFBEAT_ARCHIVE_URL does.
SINGLE_TABLES = frozenset(name for name, (_, heading) in TABLES.items() if heading == f"[{name}]")
# Any part of a user counts, since people put passwords in the wrong key.
SECRETS = frozenset({"users"}).union(
    name
    for table in [table for table, _ in TABLES.values()] + [Settings]
    for name, field in table.model_fields.items()
    if SecretStr in (field.annotation, *get_args(field.annotation))
)
