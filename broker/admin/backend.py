"""What a node gives its HTTP faces. Every node has one, since its peers ask it questions."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from twisted.internet.interfaces import IAddress
from twisted.internet.protocol import ServerFactory

from broker.admin.census import Census
from broker.admin.holds import Holds
from broker.delivery.hub import Hub
from broker.stomp.sessions import Sessions

if TYPE_CHECKING:
    from broker.archive.service import Archive


class Backend:
    def __init__(
        self, hub: Hub, sessions: Sessions, is_draining: Callable[[], bool], archive: "Archive | None"
    ) -> None:
        self.hub = hub
        self.sessions = sessions
        self.is_draining = is_draining
        self.archive = archive
        self.census = Census(hub)
        self.holds = Holds(hub)

    def site(self) -> ServerFactory:
        return _LazySite(self)


class _LazySite(ServerFactory):
    """twisted.web is slow to import and large, so a node pays for it at the first connection."""

    noisy = False

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    @cached_property
    def _site(self) -> Any:
        from broker.admin.dispatch import Dispatcher
        from broker.admin.web.server import Site

        return Site(Dispatcher(self._backend).answer, self._backend.hub)

    def buildProtocol(self, addr: IAddress | None) -> Any:
        return self._site.buildProtocol(addr)
