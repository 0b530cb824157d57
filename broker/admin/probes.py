"""Answers an orchestrator's health and readiness probes, which need no login."""

from broker.admin.web import Request, Response, Route


def _answer(text: str, status: int) -> Response:
    # The text is the broker's own, so the policy has nothing to contain.
    headers = {"Content-Security-Policy": "frame-ancestors 'none'"}
    return Response(f"{text}\n".encode(), status=status, headers=headers)


async def health(request: Request) -> Response:
    """Answers 503 while Redis is unavailable, and otherwise 200, with any warnings.

    A warning leaves the status at 200, since consumers must still reach the node.
    """
    store = request.broker.store
    warnings = [f"warning: {each}" for each in store.health.warnings.values()]
    if store.outage is not None:
        return _answer("\n".join(["Redis is unavailable", *warnings]), 503)
    return _answer("\n".join(warnings) or "ok", 200)


async def readiness(request: Request) -> Response:
    """Answers as `health` does, but with 503 once the node has begun to stop, or is cut off."""
    if request.backend.is_draining():
        return _answer("the node is stopping", 503)
    if cause := request.broker.store.health.unready:
        return _answer(cause, 503)
    return await health(request)


ROUTES = [Route("GET", "/healthz", health, public=True), Route("GET", "/readyz", readiness, public=True)]
