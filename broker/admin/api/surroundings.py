"""Handlers for everything around the queues: other destinations, jobs, connections and nodes."""

from broker.admin.api.answers import page_response, page_size, paging
from broker.admin.api.bodies import Me
from broker.admin.views import Page
from broker.admin.web import Request, Response, json_response


async def overview(request: Request) -> Response:
    return json_response(await request.listings.overview())


async def me(request: Request) -> Response:
    return json_response(Me(request.permissions.name, request.permissions.admin))


async def topics(request: Request) -> Response:
    return page_response(await request.listings.topics(*paging(request)))


async def streams(request: Request) -> Response:
    return page_response(await request.listings.streams(*paging(request)))


async def durables(request: Request) -> Response:
    return page_response(await request.listings.durables(*paging(request)))


async def delete_durable(request: Request) -> Response:
    await request.changes.delete_durable(request.parts["id"])
    return json_response({})


async def scheduled(request: Request) -> Response:
    jobs = await request.listings.scheduled_jobs(page_size(request, 100), request.number("most_bytes", 4096))
    return page_response(Page(jobs))


async def cancel_job(request: Request) -> Response:
    await request.changes.cancel_job(request.parts["id"])
    return json_response({})


async def connections(request: Request) -> Response:
    after, queue = request.query.get("after", ""), request.query.get("queue")
    return page_response(await request.listings.connections(after, min(page_size(request), 500), queue))


async def close_connection(request: Request) -> Response:
    await request.changes.close_connection(request.parts["id"])
    return json_response({})


async def nodes(request: Request) -> Response:
    return page_response(Page(await request.listings.nodes()))
