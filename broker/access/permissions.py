"""What one user may read and write."""

from functools import lru_cache

from broker.config.users import UserTable
from broker.model.destination import STATISTICS_PREFIX, Destination, Kind, virtual_topic_of
from broker.model.errors import Forbidden, quoted
from broker.model.pattern import GlobPattern

_OF_DESTINATIONS = f"{STATISTICS_PREFIX}Destination."


class Permissions:
    def __init__(self, user: UserTable | None) -> None:
        """With no user, everything is allowed."""
        self.user = user
        self.name = user.name if user else ""
        self.admin = not user or user.admin
        self._readable = [GlobPattern.parse(text) for text in user.read] if user else []
        self._writable = [GlobPattern.parse(text) for text in user.write] if user else []
        self.may_write = lru_cache(maxsize=1024)(self._may_write)

    def may_read(self, destination: Destination) -> bool:
        """A wildcard must lie wholly within one grant. A temporary name is itself the permission."""
        if self.admin or destination.kind.is_temporary:
            return True
        # Otherwise a consumer queue would be a way to read any virtual topic.
        if (topic := virtual_topic_of(destination)) and not self.may_read(topic):
            return False
        return any(grant.covers(destination) for grant in self._readable)

    def _may_write(self, destination: Destination) -> bool:
        if self.admin or destination.kind.is_temporary:
            return True
        if destination.kind is Kind.STATISTICS:
            return self._may_ask(destination)
        return any(grant.covers(destination) for grant in self._writable)

    def _may_ask(self, statistics: Destination) -> bool:
        if any(grant.covers(statistics) for grant in (*self._readable, *self._writable)):
            return True
        subject = statistics.name.removeprefix(_OF_DESTINATIONS)
        return subject != statistics.name and self.may_read(Destination(Kind.QUEUE, subject))

    def check_read(self, destination: Destination) -> None:
        if not self.may_read(destination):
            topic = virtual_topic_of(destination)
            denied = topic if topic and not self.may_read(topic) else destination
            raise Forbidden(f"user {quoted(self.name)} may not read {quoted(str(denied))}")

    def check_write(self, destination: Destination) -> None:
        if not self.may_write(destination):
            raise Forbidden(f"user {quoted(self.name)} may not write to {quoted(str(destination))}")

    def check_admin(self) -> None:
        if not self.admin:
            raise Forbidden(f"user {quoted(self.name)} is not an admin")


ANYONE = Permissions(None)
