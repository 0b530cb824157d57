"""Decides what one user may read, write and manage."""

import fnmatch
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from broker.config.tables import CLIENT_ID_PREFIX, TokensTable, UserTable
from broker.model.destination import (
    STATISTICS_PREFIX,
    VIRTUAL_TOPIC,
    Destination,
    Kind,
    virtual_lead,
    virtual_topic_of,
)
from broker.model.errors import Forbidden, quoted
from broker.model.pattern import ANY_SEGMENT, THE_REST, GlobPattern, segments

_OF_DESTINATIONS = f"{STATISTICS_PREFIX}Destination"


def _topics_behind(queues: Destination) -> Destination | None:
    """Returns the virtual topics whose messages may be in this queue, or in this wildcard's queues."""
    if queues.kind is not Kind.QUEUE:
        return None
    if topic := virtual_topic_of(queues):
        return topic
    parts, lead = segments(queues.name), virtual_lead()
    if parts[-1] == THE_REST:
        parts[-1:] = [ANY_SEGMENT] * (len(lead) + 1 - len(parts)) + [THE_REST]
    if len(parts) <= len(lead):
        return None
    for found, wanted in zip(parts, lead, strict=False):
        if not found or (found != wanted and ANY_SEGMENT not in (found, wanted)):
            return None
    # `*` also matches a consumer queue with `>` in that place, which collects everything from there on.
    rest = ".".join(THE_REST if part == ANY_SEGMENT else part for part in parts[len(lead) :])
    return Destination(Kind.TOPIC, ".".join([VIRTUAL_TOPIC, *segments(rest)]))


class Token(NamedTuple):
    """A JSON Web Token that has been verified."""

    subject: str
    issued: float  # Both times are in seconds since 1970. This one is 0 if the token does not say.
    expires: float
    table: TokensTable  # It was verified under these settings.


class Permissions:
    """What one user may do. A *grant* is one of the patterns in one of the user's lists."""

    def __init__(self, user: UserTable | None, token: Token | None = None, password_hash: str = "") -> None:
        """Reads the user's grants. With no user, everything is allowed."""
        self.user = user
        self.token = token  # This is set if the user logged in with a token.
        self.password_hash = password_hash  # This is set if it did so with a password.
        self.name = user.name if user else ""
        self.admin = not user or user.admin
        self.monitor = not user or user.admin or user.monitor
        self._managed = [GlobPattern.parse(text) for text in user.manage] if user else []
        # A manager could move a message to where it may read that, so managing includes reading.
        self._readable = [*map(GlobPattern.parse, user.read), *self._managed] if user else []
        self.is_manager = self.admin or bool(self._managed)
        self._writable = [GlobPattern.parse(text) for text in user.write] if user else []
        self.may_write = lru_cache(maxsize=1024)(self._may_write)

    def may_read(self, destination: Destination) -> bool:
        """Whether the user may take or see the destination's messages.

        A wildcard must lie wholly within one grant. A temporary name is secret, so knowing it is the
        permission.
        """
        if self.admin or destination.kind.is_temporary:
            return True
        # A consumer queue needs a grant on its virtual topic too, or it would be a way to read any of them.
        if (topic := _topics_behind(destination)) and not self.may_read(topic):
            return False
        return any(grant.covers(destination) for grant in self._readable)

    def may_watch(self, destination: Destination) -> bool:
        """Whether the user may see the destination's figures."""
        return self.monitor or self.may_read(destination)

    def may_manage(self, destination: Destination) -> bool:
        """Whether the user may pause, purge, create or delete the destination, and move its messages."""
        is_granted = any(grant.covers(destination) for grant in self._managed)
        return self.admin or (is_granted and self.may_read(destination))

    def may_share(self, sources: Sequence[Destination]) -> bool:
        """Whether the user may use another's group or durable subscription that has these sources."""
        shared = [GlobPattern.parse(text) for text in self._shares if not text.startswith(CLIENT_ID_PREFIX)]

        def is_shared(source: Destination) -> bool:
            return self.may_manage(source) or any(grant.covers(source) for grant in shared)

        return self.admin or (bool(sources) and all(map(is_shared, sources)))

    def may_share_client_id(self, client_id: str) -> bool:
        grants = (text for text in self._shares if text.startswith(CLIENT_ID_PREFIX))
        return self.admin or any(fnmatch.fnmatchcase(CLIENT_ID_PREFIX + client_id, text) for text in grants)

    @property
    def _shares(self) -> tuple[str, ...]:
        return self.user.share if self.user else ()

    def _may_write(self, destination: Destination) -> bool:
        if self.admin or destination.kind.is_temporary:
            return True
        if destination.kind is Kind.STATISTICS:
            return self.monitor or self._may_ask(destination)
        return any(grant.covers(destination) for grant in self._writable)

    def _may_ask(self, statistics: Destination) -> bool:
        """Whether the user may ask for these statistics: by a grant on them, or by reading their queue."""
        if statistics.name.startswith(_OF_DESTINATIONS):
            # The dot after the prefix is optional.
            subject = statistics.name.removeprefix(_OF_DESTINATIONS).removeprefix(".")
            if self.may_read(Destination(Kind.QUEUE, subject)):
                return True
            statistics = Destination(Kind.STATISTICS, f"{_OF_DESTINATIONS}.{subject}")
        return any(grant.covers(statistics) for grant in (*self._readable, *self._writable))

    def check_read(self, destination: Destination) -> None:
        """Raises Forbidden unless the user may read it. The error names the virtual topic, if that is why."""
        if not self.may_read(destination):
            topic = _topics_behind(destination)
            denied = topic if topic and not self.may_read(topic) else destination
            raise Forbidden(f"user {quoted(self.name)} may not read {quoted(str(denied))}")

    def check_write(self, destination: Destination) -> None:
        if not self.may_write(destination):
            raise Forbidden(f"user {quoted(self.name)} may not write to {quoted(str(destination))}")

    def check_manage(self, destination: Destination) -> None:
        if not self.may_manage(destination):
            if any(grant.covers(destination) for grant in self._managed):
                self.check_read(destination)  # Its virtual topic is what the user lacks.
            raise Forbidden(f"user {quoted(self.name)} may not manage {quoted(str(destination))}")

    def check_manager(self) -> None:
        if not self.is_manager:
            raise Forbidden(f"user {quoted(self.name)} is not an admin, and has no manage grant")

    def check_admin(self) -> None:
        if not self.admin:
            raise Forbidden(f"user {quoted(self.name)} is not an admin")


ANYONE = Permissions(None)
