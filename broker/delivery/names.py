"""The names that one connection has to itself across nodes: its client id, and its temporary token."""

import asyncio
import secrets
from functools import partial

from broker.model.destination import Destination, Kind
from broker.model.errors import ClientError, quoted
from broker.store.commits import Commits
from broker.store.lane import Lane
from broker.store.steps import Call, Unlock

# A client that reconnects may be here before its old connection has finished closing.
_ATTEMPTS, _PAUSE = 10, 0.05


class Names:
    def __init__(self, connection: str, lane: Lane, commits: Commits) -> None:
        self.client_id = ""
        self.token = ""  # begins its temporary destinations' names; others must not be able to guess it
        self._client_id_lease = self._token_lease = ""
        self._connection = connection
        self._lane = lane
        self._commits = commits

    def take_client_id(self, client_id: str) -> None:
        self.client_id, self._client_id_lease = client_id, self._commits.lease.id
        self._lane.wait_for(partial(self._lock_client_id, client_id))

    def take_token(self) -> str:
        if not self.token:
            self.token = secrets.token_hex(12)
            self._lock_token()
        return self.token

    @property
    def _token_place(self) -> Destination:
        return Destination(Kind.TEMP_QUEUE, self.token)

    def take_again(self) -> None:
        """Those whose lease has ended."""
        if self.token and self._token_lease != self._commits.lease_for(self._token_place).id:
            self._lock_token()
        if self.client_id and self._client_id_lease != self._commits.lease.id:
            self.take_client_id(self.client_id)

    def give_back(self) -> None:
        if self.client_id:
            self._lane.add(Unlock(f"client/{self.client_id}", self._connection, None))
        if self.token:
            self._lane.add(Unlock(f"temporary/{self.token}", self._connection, self._token_place))

    def _lock_token(self) -> None:
        place, name = self._token_place, f"temporary/{self.token}"
        self._token_lease = self._commits.lease_for(place).id
        self._lane.add(Call("lock", place=place, name=name, connection=self._connection))

    async def _lock_client_id(self, client_id: str) -> None:
        for _ in range(_ATTEMPTS):
            if await self._commits.call("lock", name=f"client/{client_id}", connection=self._connection):
                return
            await asyncio.sleep(_PAUSE)
        raise ClientError(f"client-id {quoted(client_id)} is in use by another connection")
