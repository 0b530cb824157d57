"""Checks passwords: cheaply for a client that reconnects, and slowly for one that guesses."""

import asyncio
import hmac
import secrets
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from broker.access.audit import Actor
from broker.access.passwords import is_password
from broker.access.permissions import ANYONE, Permissions
from broker.config.users import UserTable
from broker.model.errors import BadLogin

_REMEMBERED = 10_000
_FIRST_DELAY, _LONGEST_DELAY, _LONGEST_WAIT, _FORGIVEN_AFTER = 0.125, 4, 8, 600  # seconds
_MOST_WAITING = 32  # different attempts from one address
_WRONG = "the login or passcode is wrong"
_TOO_MANY = "there have been too many failed logins; try again later"

K = TypeVar("K")
V = TypeVar("V")


@dataclass(slots=True)
class _Failures:
    count: int = 0
    next_turn: float = 0  # by the event loop's clock


class _Queue:
    """One address's attempts are hashed one at a time, so that it cannot keep others waiting."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.length = 0


def _remember(memory: OrderedDict[K, V], key: K, value: V) -> V:
    memory[key] = value
    memory.move_to_end(key)
    if len(memory) > _REMEMBERED:
        memory.popitem(last=False)
    return value


class Accounts:
    def __init__(self, users: tuple[UserTable, ...]) -> None:
        self._users: dict[str, Permissions] = {}
        self._key = secrets.token_bytes(32)
        self._hasher = ThreadPoolExecutor(1, "passwords")  # each hash takes 64 MiB
        self._hashing = asyncio.Lock()
        self._proven: OrderedDict[tuple[bytes, str], None] = OrderedDict()  # with the address, or with ""
        self._failures: OrderedDict[tuple[str, str], _Failures] = OrderedDict()  # by address and name
        self._checks: dict[tuple[bytes, str], asyncio.Task[None]] = {}
        self._queues: weakref.WeakValueDictionary[str, _Queue] = weakref.WeakValueDictionary()
        self.replace(users)

    def replace(self, users: tuple[UserTable, ...]) -> None:
        self._users = {user.name: Permissions(user) for user in users}

    @property
    def has_users(self) -> bool:
        return bool(self._users)

    def name_among(self, readings: tuple[str, ...]) -> str:
        """The first that is a user's, or else the first."""
        return next((name for name in readings if name in self._users), readings[0])

    def current(self, earlier: Permissions) -> Permissions | None:
        """What someone who logged in earlier may do now, or None if they must log in again."""
        if not self._users:
            return ANYONE
        now = self._users.get(earlier.name)
        same = now and now.user and earlier.user and now.user.password_hash == earlier.user.password_hash
        return now if same else None

    def recognise(self, name: str, passwords: tuple[str, ...], address: str) -> Permissions | None:
        """At once, if there are no users or this address has already proved these credentials."""
        if not self._users:
            return ANYONE
        return self._users.get(name) if (self._digest(name, passwords), address) in self._proven else None

    async def log_in(
        self, name: str, passwords: tuple[str, ...], address: str, face: str = "stomp"
    ) -> Permissions:
        """`passwords` are the readings of what the client sent. Raises BadLogin."""
        try:
            return await self._log_in(name, passwords, address)
        except BadLogin as error:
            # A name that is nobody's may be a password in the wrong box.
            actor = Actor(name if name in self._users else "(unknown)", address, face)
            actor.record("login", outcome="failed", cause=str(error))
            raise

    def seal(self, name: str, token: str) -> str:
        """Ties a token to a user as they are now. Any node gives the same, until the user changes."""
        user = self.named(name).user if name in self._users else None
        facts = user and (user.model_dump_json(), user.password_hash.get_secret_value())
        return hmac.new(token.encode(), repr(facts).encode(), "sha256").hexdigest()

    def named(self, name: str) -> Permissions:
        return self._users[name]

    async def _log_in(self, name: str, passwords: tuple[str, ...], address: str) -> Permissions:
        if known := self.recognise(name, passwords, address):
            return known
        attempt = self._digest(name, passwords), address
        if attempt not in self._checks:  # a storm of equal attempts shares one check
            self._checks[attempt] = asyncio.create_task(self._check(name, passwords, address))
            self._checks[attempt].add_done_callback(lambda task: self._end_check(attempt, task))
        await asyncio.shield(self._checks[attempt])
        # Asked again, because the users may have been reloaded meanwhile.
        if permissions := self.recognise(name, passwords, address):
            return permissions
        raise BadLogin(_WRONG)

    def _end_check(self, attempt: tuple[bytes, str], task: asyncio.Task[None]) -> None:
        del self._checks[attempt]
        if not task.cancelled():
            task.exception()  # everyone who was waiting may have gone

    def _stored_hash(self, name: str) -> str:
        """For an unknown name, some user's, so that the time taken does not give names away."""
        user = (self._users.get(name) or next(iter(self._users.values()), ANYONE)).user
        return user.password_hash.get_secret_value() if user else ""

    def _digest(self, name: str, passwords: tuple[str, ...]) -> bytes:
        return hmac.digest(self._key, repr((name, self._stored_hash(name), passwords)).encode(), "sha256")

    async def _check(self, name: str, passwords: tuple[str, ...], address: str) -> None:
        """Right credentials are remembered as proven."""
        digest, stored_hash = self._digest(name, passwords), self._stored_hash(name)
        is_user = name in self._users
        queue = self._queues.setdefault(address, _Queue())
        if queue.length >= _MOST_WAITING + len(self._users):
            raise BadLogin(_TOO_MANY)
        queue.length += 1
        try:
            failures = await self._wait_for_turn(address, name[:256])
            async with queue.lock:
                right = (digest, "") in self._proven or await self._verify(digest, stored_hash, passwords)
        finally:
            queue.length -= 1
        if right and is_user:
            failures.count = max(0, failures.count - 1)
            for proof in ((digest, ""), (digest, address)):
                _remember(self._proven, proof, None)

    async def _verify(self, digest: bytes, stored_hash: str, passwords: tuple[str, ...]) -> bool:
        async with self._hashing:
            if (digest, "") in self._proven:  # by another address of the same storm, while this one waited
                return True
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._hasher, is_password, stored_hash, passwords)

    async def _wait_for_turn(self, address: str, name: str) -> _Failures:
        """Each attempt counts as a failure until it succeeds, so that parallel guesses are spaced too."""
        now = asyncio.get_running_loop().time()
        failures = self._failures.get((address, name))
        if not failures or now - failures.next_turn > _FORGIVEN_AFTER:
            failures = _remember(self._failures, (address, name), _Failures())
        turn = max(now, failures.next_turn)
        if turn - now > _LONGEST_WAIT:
            raise BadLogin(_TOO_MANY)
        failures.next_turn = turn + min(_FIRST_DELAY * 2 ** min(failures.count, 16), _LONGEST_DELAY)
        failures.count += 1
        await asyncio.sleep(turn - now)
        return failures
