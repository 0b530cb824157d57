"""The HTTP listener."""

from collections.abc import Callable
from typing import Any

from twisted.web.resource import Resource
from twisted.web.server import Request, Site

_IDLE_TIMEOUT = 30  # seconds
_LARGEST_BODY = 64 * 2**10


class _CappedRequest(Request):
    """Twisted stores a whole body before it looks at the path."""

    channel: Any
    _received = 0

    def handleContentChunk(self, data: bytes) -> None:
        self._received += len(data)
        if self._received > _LARGEST_BODY:
            self.channel.transport.abortConnection()
        else:
            super().handleContentChunk(data)  # type: ignore[no-untyped-call]


class _Health(Resource):
    isLeaf = True

    def __init__(self, outage: Callable[[], str | None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._outage = outage

    def render_GET(self, request: Any) -> bytes:
        request.setHeader("content-type", "text/plain; charset=utf-8")
        if self._outage() is None:
            return b"ok\n"
        request.setResponseCode(503)
        return b"Redis is unavailable\n"


def site(outage: Callable[[], str | None]) -> Site:
    root: Any = Resource()
    root.putChild(b"healthz", _Health(outage))
    factory = Site(root, requestFactory=_CappedRequest, timeout=_IDLE_TIMEOUT)
    factory.noisy = False
    return factory
