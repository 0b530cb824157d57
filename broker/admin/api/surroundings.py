"""Handles the API's requests about all but queues: other destinations, jobs, connections and nodes."""

from dataclasses import asdict

from broker.admin.api.answers import PAGING, messages_response, page_response, page_size, paging
from broker.admin.api.bodies import Subscribing
from broker.admin.api.endpoints import endpoint
from broker.admin.operations import diagnosis
from broker.admin.operations.names import stored_at
from broker.admin.operations.scheduled import KINDS, scheduled
from broker.admin.operations.views import (
    ConnectionView,
    Created,
    DurableView,
    MessageView,
    NodeView,
    Overview,
    Page,
    StreamView,
    SubscriberView,
    TopicView,
)
from broker.admin.web import Request, Response, json_response
from broker.model.errors import ClientError


@endpoint("GET /overview", "Sums over the queues that the user may read", Overview)
async def overview(request: Request) -> Response:
    return json_response(await request.listings.overview())


@endpoint("GET /attention", "What needs attention", diagnosis.Attention, ["limit"])
async def attention(request: Request) -> Response:
    return json_response(await diagnosis.attention(request.listings, min(page_size(request, 100), 1000)))


@endpoint("GET /warnings", "List the troubles that any node sees", Page[str])
async def warnings(request: Request) -> Response:
    return json_response(Page(await diagnosis.warnings(request.listings)))


@endpoint("GET /topics", "List topics", Page[TopicView], PAGING)
async def topics(request: Request) -> Response:
    return page_response(await request.listings.topics_in_full(*paging(request)))


@endpoint("GET /topics/{name}/subscribers", "List what takes a topic's messages", Page[SubscriberView])
async def subscribers(request: Request) -> Response:
    return page_response(Page(await request.listings.subscribers(request.path_args["name"])))


@endpoint("GET /streams", "List streams and their groups", Page[StreamView], PAGING)
async def streams(request: Request) -> Response:
    return page_response(await request.listings.streams(*paging(request)))


@endpoint("GET /durables", "List durable subscriptions", Page[DurableView], PAGING)
async def durables(request: Request) -> Response:
    return page_response(await request.listings.durables(*paging(request)))


@endpoint("POST /durables", "Create a durable subscription for a client", Created, body=Subscribing)
async def create_durable(request: Request) -> Response:
    """It collects from now on. One that exists is left as it is, with a 409 if it differs."""
    changes, body = request.changes, Subscribing.of(request)
    address, existed = await changes.create_durable(
        body.client_id, body.name, body.topic, body.selector, body.owner
    )
    return json_response(Created(**asdict(await request.listings.queue(address)), existed=existed))


@endpoint("DELETE /durables/{id}", "Delete a durable subscription that is not in use")
async def delete_durable(request: Request) -> Response:
    await request.changes.delete(f"/durable/{request.path_args['id']}")
    return json_response({})


@endpoint(
    "GET /scheduled",
    "List scheduled jobs and queues' delayed messages, the soonest first",
    Page[MessageView],
    ["after", "limit", "most_bytes", "search", "kind"],
)
async def list_scheduled(request: Request) -> Response:
    """A page ends once 20,000 have been looked at, so that of a search may be empty and have a `next`."""
    if (kind := request.query.get("kind") or "jobs") not in KINDS:
        raise ClientError("kind must be jobs, delayed or all")
    after, search = request.query.get("after", ""), request.query.get("search", "").strip()
    jobs = scheduled(request.listings, kind, after, search)
    return messages_response(jobs, page_size(request, 100), request.number("most_bytes", 4096))


@endpoint("DELETE /scheduled/{id}", "Cancel a job or a delayed message, by its `job.id`")
async def cancel_job(request: Request) -> Response:
    await request.changes.cancel(request.path_args["id"])
    return json_response({})


@endpoint("GET /connections", "List connections", Page[ConnectionView], ["after", "limit", "queue", "search"])
async def connections(request: Request) -> Response:
    after, queue = request.query.get("after", ""), request.query.get("queue")
    of = stored_at(queue) if queue else None
    limit, search = min(page_size(request), 500), request.query.get("search", "").strip()
    return page_response(await request.listings.connections(after, limit, of, search))


@endpoint("DELETE /connections/{id}", "Close a connection")
async def close_connection(request: Request) -> Response:
    await request.changes.close_connection(request.path_args["id"])
    return json_response({})


@endpoint("GET /nodes", "List nodes", Page[NodeView])
async def nodes(request: Request) -> Response:
    return page_response(Page(await request.listings.nodes()))
