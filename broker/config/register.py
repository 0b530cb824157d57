"""The *register*, which has the users, policies and exchanges that operators have stored in Redis.

Every node keeps a copy, and adds it to what its config file says. Where both have a user or an exchange of
one name, or a table for one pattern, the file's wins and the stored one is *shadowed*.
docs/design/register.rst has the design.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import structlog
from pydantic import TypeAdapter

from broker.config.loading import read_table
from broker.config.policy_table import StoredPolicyTable
from broker.config.settings import Settings
from broker.config.tables import UserTable
from broker.model.errors import ClientError
from broker.model.exchange import Exchanges, ExchangeType

log = structlog.get_logger()

USER, POLICY, REVOCATION, EXCHANGE = "user", "policy", "revocation", "exchange"


class Key(NamedTuple):
    """Names an entry: by a user's or an exchange's name, a policy's pattern, or a revoked subject."""

    kind: str
    name: str


# Each key has the new JSON of its entry, or None if that is to be removed.
Amendments = Mapping[Key, str | None]


@dataclass(frozen=True, slots=True)
class Register:
    """One version of the register. An entry is JSON, with its values as the operator wrote them."""

    version: int = 0
    entries: Mapping[Key, str] = field(default_factory=dict)
    users: Mapping[str, UserTable] = field(default_factory=dict)
    policies: Mapping[str, StoredPolicyTable] = field(default_factory=dict)
    revocations: Mapping[str, float] = field(default_factory=dict)  # These are seconds since 1970.
    exchanges: Exchanges = field(default_factory=dict)

    @property
    def has_users(self) -> bool:
        """Whether it closes the broker. So does a user whose entry cannot be read."""
        return any(key.kind == USER for key in self.entries)

    def written(self, key: Key) -> dict[str, Any]:
        """Returns the settings of a user or policy as they were given, or none if it cannot be read."""
        is_sound = key.name in (self.users if key.kind == USER else self.policies)
        return json.loads(self.entries[key]) if is_sound else {}

    def followed_by(self, version: int, entries: Mapping[Key, str]) -> "Register":
        """Returns another version. Only the entries that differ from this one's are read again."""
        known: dict[str, Mapping[str, Any]] = {
            USER: self.users,
            POLICY: self.policies,
            REVOCATION: self.revocations,
            EXCHANGE: self.exchanges,
        }
        found: dict[str, dict[str, Any]] = {kind: {} for kind in known}
        for key, text in sorted(entries.items()):
            kind, name = key
            if self.entries.get(key) == text and name in known.get(kind, ()):
                found[kind][name] = known[kind][name]
                continue
            try:
                found[kind][name] = _read(key, text)
            except (ClientError, ValueError, TypeError, KeyError):
                log.error("ignored a stored entry that cannot be read", kind=kind, name=name)
        return Register(version, entries, found[USER], found[POLICY], found[REVOCATION], found[EXCHANGE])

    def amended(self, amendments: Amendments) -> "Register":
        """Returns the register as it would be after a change."""
        entries = {key: text for key, text in {**self.entries, **amendments}.items() if text is not None}
        return self.followed_by(self.version, entries)

    def added_to(self, file: Settings) -> Settings:
        """Returns the settings that are in force on a node with this config file."""
        names, patterns = {user.name for user in file.users}, {table.key for table in file.queues}
        users = (user for name, user in self.users.items() if name not in names)
        tables = (table for pattern, table in self.policies.items() if pattern not in patterns)
        merged = {"users": (*file.users, *users), "queues": (*file.queues, *tables)}
        return file.model_copy(update={**merged, "exchanges": {**self.exchanges, **file.exchanges}})


def _read(key: Key, text: str) -> object:
    if key.kind == USER:
        return read_table(UserTable, {**json.loads(text), "name": key.name})
    if key.kind == POLICY:
        return read_table(StoredPolicyTable, {**json.loads(text), "match": key.name})
    if key.kind == EXCHANGE:
        return TypeAdapter(ExchangeType).validate_python(json.loads(text)["type"])
    return float(text)
