"""Handles the API's requests for the trend, which is how the figures have changed in the last 48 hours."""

from broker.admin.api.answers import page_response, page_size
from broker.admin.api.endpoints import endpoint
from broker.admin.operations import trends
from broker.admin.operations.trends import Span, Trend
from broker.admin.operations.views import Page
from broker.admin.web import Request, Response, json_response

_SPAN = ("history.since", "until", "zone")
_MOST_POINTS = 10_000  # A listing has about so many at most, which bounds the work of writing it.


async def _span(request: Request) -> Span:
    since, until, zone = (request.query.get(name, "") for name in ("since", "until", "zone"))
    return await trends.span_of(request.listings, since, until, zone)


@endpoint("GET /trend", "The past sums over the queues that the user may read", Trend, _SPAN)
async def of_broker(request: Request) -> Response:
    """Points are 10 seconds apart if `since` is within 15 minutes, 1 minute within 3 hours, and else 10."""
    return json_response(await trends.of_broker(request.listings, await _span(request)))


@endpoint("GET /queues/{name}/trend", "The past figures of a destination", Trend, _SPAN)
async def of_destination(request: Request) -> Response:
    """`{name}` may also be a topic (`/topic/NAME`), or a destination that no longer exists."""
    span = await _span(request)
    return json_response(await trends.of_destination(request.listings, request.path_args["name"], span))


@endpoint("GET /trends", "The past figures of the busiest destinations", Page[Trend], [*_SPAN, "limit"])
async def of_busiest(request: Request) -> Response:
    """The deepest or busiest comes first. There are fewer than `limit` if they would pass 10,000 points."""
    span = await _span(request)
    points = (span.until - span.since) // span.resolution.step + 1
    limit = min(page_size(request, 10), _MOST_POINTS // points)
    return page_response(Page(await trends.of_busiest(request.listings, span, limit)))
