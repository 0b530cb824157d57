"""What handlers are given."""

import base64
import re
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import parse_qsl

from broker.access import Permissions
from broker.admin.operations.backend import Backend
from broker.admin.operations.changes import Changes
from broker.admin.operations.listings import Listings
from broker.admin.operations.local import LocalConnection
from broker.admin.web import guards
from broker.admin.web.failures import HttpError
from broker.model.errors import BadLogin, ClientError


@dataclass(frozen=True, slots=True)
class Head:
    method: str
    target: str  # the path and query, still percent-encoded
    headers: dict[str, str]  # by lower-case name
    address: str
    port: int


class Request:
    permissions: Permissions  # unless the route is public

    def __init__(self, backend: Backend, head: Head) -> None:
        self.backend = backend
        self.broker = backend.broker
        self.method = head.method
        self.path, _, self._query = head.target.partition("?")  # still percent-encoded
        self.headers = head.headers
        self.parts: dict[str, str] = {}  # those that the route's path names, decoded
        self.body = b""
        self._head = head

    async def admit(self, *, changes: bool) -> None:
        """The guards come before the login, so that a foreign page can neither guess nor prompt."""
        needs_login = self.broker.accounts.has_users
        guards.check_host(self.headers, self.broker.settings, has_users=needs_login)
        guards.check_reading(self.headers, self.path)
        if changes:
            guards.check_changing(self.headers, self.broker.settings)
        name, password = self._credentials() if needs_login else ("", "")
        self.permissions = await self.broker.accounts.log_in(name, (password,), self._head.address)

    def _credentials(self) -> tuple[str, str]:
        scheme, _, encoded = self.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "basic":
            raise BadLogin("a login and passcode are needed")
        try:
            name, _, password = base64.b64decode(encoded).decode().partition(":")
        except ValueError:
            raise BadLogin("the Authorization header is not Base64 of UTF-8") from None
        return name, password

    # What was asked

    @cached_property
    def query(self) -> dict[str, str]:
        try:
            return dict(parse_qsl(self._query, keep_blank_values=True, errors="strict"))
        except ValueError:
            raise ClientError("the query is not percent-encoded UTF-8") from None

    def number(self, name: str, default: int, least: int = 0, most: int = 2**53) -> int:
        """A whole number from the query."""
        if not (text := self.query.get(name)):
            return default
        if not (re.fullmatch(r"[0-9]{1,16}", text) and least <= int(text) <= most):
            raise ClientError(f"{name} must be a whole number from {least} to {most}")
        return int(text)

    def flag(self, name: str) -> bool:
        if (text := self.query.get(name) or "false") not in ("true", "false"):
            raise ClientError(f"{name} must be true or false")
        return text == "true"

    # What it may use

    @property
    def listings(self) -> Listings:
        self._check_available()
        return Listings(self.broker, self.backend.census, self.permissions)

    @property
    def changes(self) -> Changes:
        """Raises Forbidden for a user who is no admin, and for a foreign page, whatever the method."""
        guards.check_changing(self.headers, self.broker.settings)
        return Changes(self.listings)

    def connect(self) -> LocalConnection:
        """A STOMP connection as this user, which the caller must close. It is guarded as a change is."""
        guards.check_changing(self.headers, self.broker.settings)
        self._check_available()
        peer = f"{self._head.address}:{self._head.port}"
        return LocalConnection(self.broker, self.backend.sessions, self.permissions, peer)

    def _check_available(self) -> None:
        if self.broker.store.outage is not None:
            raise HttpError(503, "Redis is unavailable")
        if self.backend.is_draining():
            raise HttpError(503, "the node is stopping")
