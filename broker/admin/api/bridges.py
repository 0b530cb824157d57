"""Handles the API's request about bridges."""

from broker.admin.api.answers import page_response
from broker.admin.api.endpoints import endpoint
from broker.admin.operations.bridges import FlowView, flows
from broker.admin.operations.views import Page
from broker.admin.web import Request, Response


@endpoint("GET /bridges", "List what the bridges carry, with the state and lag of each", Page[FlowView])
async def bridges(request: Request) -> Response:
    return page_response(Page(await flows(request.listings)))
