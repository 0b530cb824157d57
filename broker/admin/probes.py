"""What an orchestrator asks, with no login."""

from broker.admin.web import Request, Response, Route


def _verdict(trouble: str | None) -> Response:
    # The text is fixed, so the policy has nothing to contain.
    headers = {"Content-Security-Policy": "frame-ancestors 'none'"}
    return Response(f"{trouble or 'ok'}\n".encode(), status=503 if trouble else 200, headers=headers)


async def health(request: Request) -> Response:
    return _verdict(None if request.hub.store.commits.outage is None else "Redis is unavailable")


async def readiness(request: Request) -> Response:
    return _verdict("the node is stopping") if request.backend.is_draining() else await health(request)


ROUTES = [Route("GET", "/healthz", health, public=True), Route("GET", "/readyz", readiness, public=True)]
