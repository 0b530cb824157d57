"""Handlers for queues and their messages."""

import io

from broker.admin.api import answers
from broker.admin.api.bodies import Choice, Count, Removal, Transfer
from broker.admin.api.endpoints import endpoint
from broker.admin.operations.changes import Changes
from broker.admin.operations.importing import Imported
from broker.admin.operations.records import ExportedMessage
from broker.admin.operations.views import MessageView, Page, QueueView
from broker.admin.web import Request, Response, json_response
from broker.model.errors import ClientError, NotFound, quoted
from broker.model.message import now_ms
from broker.model.times import past_time
from broker.store import State

_BROWSING = ("state", "since", "after", "limit", "selector", "most_bytes")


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


@endpoint("DELETE /pages/{name}", "Give up the messages of a page that cannot be read", Count)
async def discard_page(request: Request) -> Response:
    return json_response(Count(await request.changes.discard_page(request.parts["name"])))


def _since(request: Request) -> int:
    """Any bare number is in ms, even one too short or too late for `past_time`."""
    if (text := request.query.get("since", "")).isdigit() or not text:
        return request.number("since", 0)
    return past_time(text, 1000 * now_ms()) // 1000


def _state(request: Request) -> State:
    if (state := request.query.get("state") or State.READY) not in list(State):
        raise ClientError("state must be ready, pending or delayed")
    return State(state)


@endpoint("GET /queues/{name}/messages", "Browse, oldest first", Page[MessageView], _BROWSING)
async def browse(request: Request) -> Response:
    after, selector = request.query.get("after", ""), request.query.get("selector", "")
    limit = request.number("limit", 100, least=1)
    most_bytes = request.number("most_bytes", request.broker.settings.max_body_size)
    rows = await request.listings.messages(
        request.parts["name"], [_state(request)], after, _since(request), selector
    )
    return answers.messages_response(rows, limit, most_bytes)


@endpoint("GET /queues/{name}/count", "Count what a change would take", Count, ["state", "selector", "retry"])
async def count_chosen(request: Request) -> Response:
    changes = Changes(request.listings)  # it changes nothing, so a GET's guards are enough
    count = await changes.count(
        request.parts["name"],
        _state(request),
        request.query.get("selector", ""),
        to_retry=request.flag("retry"),
    )
    return json_response(Count(count))


@endpoint("DELETE /queues/{name}/messages/{id}", "Drop a ready or delayed message, by handle or id", Count)
async def remove_one(request: Request) -> Response:
    message_id = request.parts["id"]
    progress = request.changes.remove(request.parts["name"], message_id=message_id)
    if not any([count async for count in progress]):
        raise NotFound(f"no message {quoted(message_id)} is ready or delayed there")
    return json_response(Count(1))


@endpoint("POST /queues/{name}/purge", "Drop ready and delayed messages", Count, body=Removal)
@endpoint("POST /queues/{name}/remove", "The same as purge", Count, body=Removal)
async def remove(request: Request) -> Response:
    changes, choice = request.changes, Removal.of(request)
    progress = changes.remove(
        request.parts["name"], message_id=choice.id, selector=choice.selector, state=choice.state
    )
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
    return answers.export_response(await request.listings.messages(request.parts["name"], list(State)))


@endpoint(
    "POST /queues/{name}/import",
    "Store messages, one a line",
    Count,
    ["first_line", "job"],
    body=ExportedMessage,
    large_body=True,
)
async def import_(request: Request) -> Response:
    """Each slice of up to 250 lines is stored whole or not at all, and a wrong line ends the import.

    There are two ways to make a repeat harmless. With `job`, lines are known by their numbers, and those
    that the job has had are skipped, however much later. A line with a `key` is known by that, in whichever
    request it comes. The answer's `skipped` counts both, and is left out if it is 0.

    A line with a `schedule` becomes a scheduled job. `{name}` may be a topic or stream if every line has
    a `due` or a `schedule`.
    """
    importer = await request.changes.importer(request.parts["name"], request.query.get("job", ""))
    progress = importer.run(io.BytesIO(request.body), request.number("first_line", 1))
    return await answers.progress_response(request, progress, lambda: {"skipped": importer.skipped})


@endpoint("GET /queues/{name}/import", "Tell how far an import has got", Imported, ["job"])
async def import_progress(request: Request) -> Response:
    importer = await Changes(request.listings).importer(request.parts["name"], request.query.get("job", ""))
    return json_response(await importer.progress())
