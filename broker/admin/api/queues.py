"""Handlers for queues and their messages."""

import io

from broker.admin.api import answers
from broker.admin.api.bodies import Choice, Count, Transfer
from broker.admin.api.endpoints import endpoint
from broker.admin.records import ExportedMessage
from broker.admin.views import MessageView, Page, QueueView
from broker.admin.web import Request, Response, json_response
from broker.model.errors import ClientError, NotFound, quoted
from broker.model.message import now_ms
from broker.model.times import past_time
from broker.store.catalogue import State

_BROWSING = ("state", "since", "limit", "selector", "most_bytes")


@endpoint("GET /queues", "List queues", Page[QueueView], answers.PAGING)
async def index(request: Request) -> Response:
    return answers.page_response(await request.listings.queues(*answers.paging(request)))


@endpoint("GET /queues/{name}", "Describe a queue", QueueView)
async def describe(request: Request) -> Response:
    return json_response(await request.listings.queue(request.parts["name"]))


@endpoint("PUT /queues/{name}", "Create a queue that stays when idle", QueueView)
async def create(request: Request) -> Response:
    await request.changes.create(request.parts["name"])
    return await describe(request)


@endpoint("DELETE /queues/{name}", "Delete a queue that has no consumers")
async def delete(request: Request) -> Response:
    await request.changes.delete(request.parts["name"])
    return json_response({})


@endpoint("POST /queues/{name}/pause", "Stop handing out messages", QueueView)
async def pause(request: Request) -> Response:
    await request.changes.set_paused(request.parts["name"], paused=True)
    return await describe(request)


@endpoint("POST /queues/{name}/resume", "Hand out messages again", QueueView)
async def resume(request: Request) -> Response:
    await request.changes.set_paused(request.parts["name"], paused=False)
    return await describe(request)


def _since(request: Request) -> int:
    """Any bare number is in ms, even one too short or too late for `past_time`."""
    if (text := request.query.get("since", "")).isdigit() or not text:
        return request.number("since", 0)
    return past_time(text, 1000 * now_ms()) // 1000


@endpoint("GET /queues/{name}/messages", "Browse, oldest first", Page[MessageView], _BROWSING)
async def browse(request: Request) -> Response:
    if (state := request.query.get("state") or State.READY) not in list(State):
        raise ClientError("state must be ready, pending or delayed")
    slices = request.listings.messages(
        request.parts["name"],
        [State(state)],
        since=_since(request),
        limit=request.number("limit", 100, least=1),
        selector=request.query.get("selector", ""),
        most_bytes=request.number("most_bytes", request.hub.settings.max_body_size),
    )
    return answers.sliced_page_response(slices)


@endpoint("DELETE /queues/{name}/messages/{id}", "Drop a ready or delayed message", Count)
async def remove_one(request: Request) -> Response:
    message_id = request.parts["id"]
    count = await answers.final_count(request.changes.remove(request.parts["name"], message_id=message_id))
    if not count:
        raise NotFound(f"no message {quoted(message_id)} is ready or delayed there")
    return json_response(Count(count))


@endpoint("POST /queues/{name}/purge", "Drop ready and delayed messages", Count, body=Choice)
@endpoint("POST /queues/{name}/remove", "The same as purge", Count, body=Choice)
async def remove(request: Request) -> Response:
    changes, choice = request.changes, Choice.of(request)
    progress = changes.remove(request.parts["name"], message_id=choice.id, selector=choice.selector)
    return await answers.progress_response(request, progress)


@endpoint("POST /queues/{name}/move", "Move ready messages", Count, body=Transfer)
async def move(request: Request) -> Response:
    changes, choice = request.changes, Transfer.of(request)
    progress = changes.move(request.parts["name"], choice.to, message_id=choice.id, selector=choice.selector)
    return await answers.progress_response(request, progress)


@endpoint("POST /queues/{name}/retry", "Return dead letters", Count, body=Choice)
async def retry(request: Request) -> Response:
    changes, choice = request.changes, Choice.of(request)
    progress = changes.retry(request.parts["name"], message_id=choice.id, selector=choice.selector)
    return await answers.progress_response(request, progress)


@endpoint("GET /queues/{name}/export", "Copy out every message, one a line", MessageView)
async def export(request: Request) -> Response:
    return answers.lines_response(request.listings.messages(request.parts["name"], list(State)))


@endpoint(
    "POST /queues/{name}/import",
    "Store messages, one a line",
    Count,
    ["first_line"],
    body=ExportedMessage,
    large_body=True,
)
async def import_(request: Request) -> Response:
    changes, first = request.changes, request.number("first_line", 1)
    progress = changes.import_lines(request.parts["name"], io.BytesIO(request.body), first)
    return await answers.progress_response(request, progress)
