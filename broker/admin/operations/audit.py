"""Reads the audit log. An admin sees all of it, and a manager the entries about what it manages."""

import asyncio
import contextlib
import re
from dataclasses import dataclass, replace
from typing import Any

from broker.admin.operations.listings import Listings
from broker.admin.operations.names import stored_at
from broker.admin.operations.views import BAD_CURSOR, Page
from broker.model.destination import Destination, Kind, stream_and_group
from broker.model.errors import ClientError
from broker.model.pattern import GlobPattern

_ID = re.compile(r"[0-9]{16}-[0-9a-f-]{1,60}")
# The target of each of these actions is a destination, as is any `to` of a move, a correction or a replay.
_ON_DESTINATIONS = {
    *("create", "delete", "pause", "resume", "purge", "trim", "rewind", "release"),
    *("remove", "move", "retry", "correct", "import", "export", "replay"),
}
_ON_PATTERNS = {"set-policy", "remove-policy"}
_FIELDS = "action", "target", "user", "address", "face", "outcome"
_AT_ONCE = 250  # Other work gets a turn after so many entries.


@dataclass(frozen=True, slots=True)
class AuditEntry:
    """One thing that somebody did or tried."""

    id: str
    time: int  # ms since 1970
    action: str
    target: str
    user: str
    address: str  # A manager is shown only its own.
    face: str
    outcome: str
    details: dict[str, Any]  # These depend on the action, and may have a `count`, a `to` or a `cause`.

    def destinations(self) -> dict[str, Destination]:
        """Returns the destinations that it names, by the field that names each."""
        named = {"target": self.target} if self.action in _ON_DESTINATIONS else {}
        if self.action in ("move", "correct", "replay") and "to" in self.details:
            named["to"] = self.details["to"]
        return {field: place for field, text in named.items() if (place := _destination(text))}

    def is_about(self, place: Destination) -> bool:
        if self.action not in _ON_PATTERNS:
            return place in self.destinations().values()
        subject = stream_and_group(place)[0] if place.kind is Kind.GROUP else place
        with contextlib.suppress(ValueError):  # A long pattern is stored cut short.
            return GlobPattern.parse(self.target).matches(subject)
        return False


def _destination(text: str) -> Destination | None:
    if text.startswith("/topic/"):
        return Destination(Kind.TOPIC, text.removeprefix("/topic/"))
    with contextlib.suppress(ClientError):
        return stored_at(text)
    return None


def _as_seen_by_manager(
    entry: AuditEntry, listings: Listings, place: Destination | None
) -> AuditEntry | None:
    """Returns the entry without what lies beyond the manager's patterns, or None if all of it does."""
    if entry.user == listings.permissions.name:
        return entry
    named = entry.destinations()
    beyond = {field for field, each in named.items() if not listings.may_manage(each)}
    if not (place or len(beyond) < len(named)):
        return None
    hidden = {
        "cause",
        "origin",
        *beyond,
        *(("selector", "id", "reason", "headers", "sender") if "target" in beyond else ()),
    }
    details = {name: value for name, value in entry.details.items() if name not in hidden}
    return replace(entry, address="", target="" if "target" in beyond else entry.target, details=details)


async def entries(
    listings: Listings, *, about: str, user: str, action: str, since: int, after: str, limit: int
) -> Page[AuditEntry]:
    """Returns a page of the entries that fit every term that is given, the newest first.

    `about` names a destination, which need not exist any more.
    """
    listings.permissions.check_manager()
    if after and not _ID.fullmatch(after):
        raise ClientError(BAD_CURSOR)
    place = _destination(about) or stored_at(about) if about else None
    await listings.bindings()
    if place:
        await listings.check_manage(place)
    found, read = list[AuditEntry](), 0
    async for entry_id, stored in listings.broker.store.audit_log.before(after):
        if (time := int(entry_id[:16]) // 1000) < since:
            break
        if (read := read + 1) % _AT_ONCE == 0:
            await asyncio.sleep(0)
        entry = AuditEntry(entry_id, time, **{name: stored.pop(name) for name in _FIELDS}, details=stored)
        if (
            user not in ("", entry.user)
            or action not in ("", entry.action)
            or (place and not entry.is_about(place))
        ):
            continue
        if shown := entry if listings.permissions.admin else _as_seen_by_manager(entry, listings, place):
            if len(found) == limit:
                return Page(found, found[-1].id)
            found.append(shown)
    return Page(found)
