"""What a node knows of, and has told, the other nodes that consume a queue. See lua/demand.lua."""

import asyncio
from collections.abc import Callable

from broker.delivery.rota import Rota
from broker.store.claims import Standing, Want

_PATIENCE = 0.1  # seconds that messages are left for them


class Rivals:
    def __init__(self, rota: Rota, claim_again: Callable[[], None]) -> None:
        self.are_present = False
        self._rota = rota
        self._claim_again = claim_again
        self._posted: Want | None = None
        self._insist_at = -1
        self._insistence: asyncio.TimerHandle | None = None

    @property
    def need_news(self) -> bool:
        """The node's consumers are no longer as it last described them."""
        if self._posted is None:
            return True
        if not (self.are_present or self._posted.exclusive):
            return False
        want, posted = self._rota.want(), self._posted
        return bool(want.weight) != bool(posted.weight) or want[1:3] != posted[1:3]

    def post(self) -> Want:
        want = self._posted = self._rota.want()
        return want if self._insist_at < 0 else want._replace(insist_at=self._insist_at)

    def doubt_post(self) -> None:
        self._posted = None

    def leave_their_share(self, standing: Standing) -> None:
        """If nobody has taken anything a moment later, the node insists on having it."""

        def insist() -> None:
            self._insistence, self._insist_at = None, standing.dispatched
            self._claim_again()

        if not self._insistence:
            self._insistence = asyncio.get_running_loop().call_later(_PATIENCE, insist)

    def stop_insisting(self) -> None:
        self._insist_at = -1
