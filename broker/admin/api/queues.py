"""Handlers for queues and their messages."""

import io

from broker.admin.api import answers
from broker.admin.api.bodies import Choice, Transfer
from broker.admin.web import Request, Response, json_response
from broker.model.errors import ClientError, NotFound, quoted
from broker.store.catalogue import State


async def index(request: Request) -> Response:
    return answers.page_response(await request.listings.queues(*answers.paging(request)))


async def describe(request: Request) -> Response:
    return json_response(await request.listings.queue(request.parts["name"]))


async def create(request: Request) -> Response:
    await request.changes.create(request.parts["name"])
    return await describe(request)


async def delete(request: Request) -> Response:
    await request.changes.delete(request.parts["name"])
    return json_response({})


async def set_paused(request: Request, *, paused: bool) -> Response:
    await request.changes.set_paused(request.parts["name"], paused)
    return await describe(request)


async def browse(request: Request) -> Response:
    if (state := request.query.get("state") or State.READY) not in list(State):
        raise ClientError("state must be ready, pending or delayed")
    slices = request.listings.messages(
        request.parts["name"],
        [State(state)],
        since=request.number("since", 0),
        limit=request.number("limit", 100, least=1),
        selector=request.query.get("selector", ""),
        most_bytes=request.number("most_bytes", request.hub.settings.max_body_size),
    )
    return answers.sliced_page_response(slices)


async def remove_one(request: Request) -> Response:
    message_id = request.parts["id"]
    count = await answers.final_count(request.changes.remove(request.parts["name"], message_id=message_id))
    if not count:
        raise NotFound(f"no message {quoted(message_id)} is ready or delayed there")
    return json_response({"count": count})


async def remove(request: Request) -> Response:
    changes, choice = request.changes, Choice.of(request)
    progress = changes.remove(request.parts["name"], message_id=choice.id, selector=choice.selector)
    return await answers.progress_response(request, progress)


async def move(request: Request) -> Response:
    changes, choice = request.changes, Transfer.of(request)
    progress = changes.move(request.parts["name"], choice.to, message_id=choice.id, selector=choice.selector)
    return await answers.progress_response(request, progress)


async def retry(request: Request) -> Response:
    changes, choice = request.changes, Choice.of(request)
    progress = changes.retry(request.parts["name"], message_id=choice.id, selector=choice.selector)
    return await answers.progress_response(request, progress)


async def export(request: Request) -> Response:
    return answers.lines_response(request.listings.messages(request.parts["name"], list(State)))


async def import_(request: Request) -> Response:
    changes, first = request.changes, request.number("first_line", 1)
    progress = changes.import_lines(request.parts["name"], io.BytesIO(request.body), first)
    return await answers.progress_response(request, progress)
