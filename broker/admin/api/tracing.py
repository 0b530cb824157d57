"""Handles the API's requests for a message's story, and for the messages that are passing just now."""

from broker.admin.api.endpoints import endpoint
from broker.admin.operations import stories, tail
from broker.admin.operations.story_views import Trace
from broker.admin.web import Request, Response, json_response

_LONGEST_WAIT = 30  # seconds


@endpoint("GET /trace", "Tell what has happened to a message", Trace, ["trace.id"])
async def trace(request: Request) -> Response:
    """It tells only of the destinations that the user may read."""
    return json_response(await stories.trace(request.listings, request.query.get("id", "")))


@endpoint("GET /tail", "Watch messages pass", tail.Tail, ["destination", "selector", "after", "wait"])
async def watch(request: Request) -> Response:
    """The first request begins the watch. It lasts for as long as the next follows within a few seconds."""
    name, selector, after = (request.query.get(each, "") for each in ("destination", "selector", "after"))
    wait = min(request.number("wait", 1), _LONGEST_WAIT)
    return json_response(await tail.tail(request.listings, name, selector.strip(), after, wait))
