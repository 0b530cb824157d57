"""The names that one connection has to itself across nodes: its client id, and its temporary token."""

import asyncio
import secrets
from functools import partial

from broker.model.errors import ClientError, quoted
from broker.store.commit import CommitLoop
from broker.store.lane import Lane
from broker.store.steps import Call, Unlock

# A client that reconnects may be here before its old connection has finished closing.
_ATTEMPTS, _PAUSE = 10, 0.05


class Names:
    def __init__(self, connection: str, lane: Lane, commits: CommitLoop) -> None:
        self.client_id = ""
        self.token = ""  # begins its temporary destinations' names; others must not be able to guess it
        self._connection = connection
        self._lane = lane
        self._commits = commits

    def take_client_id(self, client_id: str) -> None:
        self.client_id = client_id
        self._lane.wait_for(partial(self._lock_client_id, client_id))

    def take_token(self) -> str:
        if not self.token:
            self.token = secrets.token_hex(12)
            self._lock_token()
        return self.token

    def take_again(self) -> None:
        """Under a new lease."""
        if self.token:
            self._lock_token()
        if self.client_id:
            self.take_client_id(self.client_id)

    def give_back(self) -> None:
        for kind, name in (("client", self.client_id), ("temporary", self.token)):
            if name:
                self._lane.add(Unlock(f"{kind}/{name}", self._connection))

    def _lock_token(self) -> None:
        self._lane.add(Call("lock", name=f"temporary/{self.token}", connection=self._connection))

    async def _lock_client_id(self, client_id: str) -> None:
        for _ in range(_ATTEMPTS):
            if await self._commits.call("lock", name=f"client/{client_id}", connection=self._connection):
                return
            await asyncio.sleep(_PAUSE)
        raise ClientError(f"client-id {quoted(client_id)} is in use by another connection")
