"""Handles the API's requests about queues and their messages. The handlers' docstrings appear in OpenAPI."""

import io
from dataclasses import asdict, replace

from broker.admin.api import answers
from broker.admin.api.bodies import (
    Choice,
    Corrected,
    Correcting,
    Count,
    Releasing,
    Removal,
    Rewinding,
    Transfer,
    Trimming,
)
from broker.admin.api.endpoints import endpoint
from broker.admin.operations import diagnosis
from broker.admin.operations.browsing import Filter, Order
from broker.admin.operations.changes import Changes
from broker.admin.operations.correcting import Correction
from broker.admin.operations.dead_letters import DeadLetters
from broker.admin.operations.importing import Imported
from broker.admin.operations.names import entry_at
from broker.admin.operations.ranking import Ranking, rank
from broker.admin.operations.records import ExportedMessage, read_body
from broker.admin.operations.rules import RulesView, rules_in_force
from broker.admin.operations.views import Created, HolderView, MessageView, Page, QueueView
from broker.admin.web import Request, Response, json_response
from broker.model.errors import ClientError, NotFound, quoted
from broker.model.units import zone_named
from broker.store import State, entry_mark

_FILTERS = ("selector", "contains", "any_spacing", "since", "zone", "origin", "reason")
_BROWSING = ("state", *_FILTERS, "message.id", "order", "from", "after", "limit", "most_bytes")


@endpoint("GET /queues", "List queues", Ranking, [*answers.PAGING, "sort", "search", "attention"])
async def index(request: Request) -> Response:
    """With `sort`, `search` or `attention` it reads every match, and only then gives `total` and `sums`."""
    glob, after, limit = answers.paging(request)
    sort = request.query.get("sort")
    search = request.query.get("search", "").strip()
    troubled = request.flag("attention")
    if not (sort or search or troubled):
        return answers.page_response(await request.listings.queues(glob, after, limit))
    slices = request.listings.each_queue(glob, search=search)
    return answers.page_response(await rank(slices, sort or "name", after, limit, troubled=troubled))


@endpoint("GET /dead-letters", "List the dead-letter queues that have messages", Page[QueueView])
async def dead_letter_queues(request: Request) -> Response:
    """A manager is also shown its share of those that it may not read."""
    return answers.page_response(Page(await request.listings.dead_letter_queues()))


@endpoint("GET /queues/{name}/similar", "Suggest names for one that may be mistyped", diagnosis.Similar)
async def similar(request: Request) -> Response:
    return json_response(await diagnosis.similar(request.listings, request.path_args["name"]))


@endpoint("GET /queues/{name}", "Describe a queue", QueueView)
async def describe(request: Request) -> Response:
    return json_response(await request.listings.queue(request.path_args["name"]))


@endpoint("GET /queues/{name}/policies", "List the rules in force, and where each comes from", RulesView)
async def policies(request: Request) -> Response:
    """`{name}` may also be a topic (`/topic/NAME`), or a queue, stream or group that does not exist yet.

    A topic or stream also lists the rules that are set for its durable subscriptions or groups, and marks
    them with `only_for`. If the name is an alias of a stream, `alias_of` gives the stream, whose rules these
    are. The config file is that of the node that answers.
    """
    return json_response(await rules_in_force(request.listings, request.path_args["name"]))


@endpoint("PUT /queues/{name}", "Create a queue that stays when idle", Created)
async def create(request: Request) -> Response:
    existed = await request.changes.create(name := request.path_args["name"])
    return json_response(Created(**asdict(await request.listings.queue(name)), existed=existed))


@endpoint(
    "DELETE /queues/{name}",
    "Delete a queue, or a stream with its groups, if it has no consumers",
    query=["delete.extent"],
)
async def delete(request: Request) -> Response:
    await request.changes.delete(request.path_args["name"], request.query.get("extent", ""))
    return json_response({})


@endpoint("POST /queues/{name}/pause", "Stop handing out messages", QueueView)
async def pause(request: Request) -> Response:
    await request.changes.set_paused(request.path_args["name"], paused=True)
    return await describe(request)


@endpoint("POST /queues/{name}/resume", "Hand out messages again", QueueView)
async def resume(request: Request) -> Response:
    await request.changes.set_paused(request.path_args["name"], paused=False)
    return await describe(request)


@endpoint("DELETE /pages/{name}", "Give up the messages of a page that cannot be read", Count)
async def discard_page(request: Request) -> Response:
    return json_response(Count(await request.changes.discard_page(request.path_args["name"])))


def _state(request: Request) -> State:
    if (state := request.query.get("state") or State.READY) not in list(State):
        raise ClientError("state must be ready, pending or delayed")
    return State(state)


def _filter(request: Request) -> Filter:
    given = request.query.get
    terms = (
        given("selector", ""),
        given("contains", ""),
        answers.since(request),
        given("origin"),
        given("reason"),
    )
    return Filter(*terms, any_spacing=request.flag("any_spacing") and bool(given("contains")))


def _order(request: Request) -> Order:
    if (order := request.query.get("order") or "oldest") not in ("oldest", "newest"):
        raise ClientError("order must be oldest or newest")
    if not (start := request.query.get("from")):
        return Order(order == "newest")
    entry = entry_at(start, zone_named(request.query.get("zone", "")), last=order == "newest")
    return Order(order == "newest", entry_mark(entry))


@endpoint("GET /queues/{name}/messages", "Browse, oldest first", Page[MessageView], _BROWSING)
async def browse(request: Request) -> Response:
    after, limit = request.query.get("after", ""), request.number("limit", 100, least=1)
    most_bytes = request.number("most_bytes", request.broker.settings.max_body_size)
    wanted = replace(_filter(request), id=request.query.get("id", ""))
    rows = await request.listings.messages(
        request.path_args["name"], [_state(request)], after, wanted, with_holders=True, order=_order(request)
    )
    return answers.messages_response(rows, limit, most_bytes)


@endpoint(
    "GET /queues/{name}/count",
    "Count messages",
    diagnosis.Counted,
    ["count.state", *_FILTERS, "retry", "extent"],
)
async def count_chosen(request: Request) -> Response:
    """If a selector matches nothing, `hints` may say why."""
    is_both = request.query.get("state") == "ready,delayed"
    counted = await diagnosis.count(
        request.listings,
        request.path_args["name"],
        [State.READY, State.DELAYED] if is_both else [_state(request)],
        _filter(request),
        to_retry=request.flag("retry"),
        with_extent=request.flag("extent"),
    )
    return json_response({name: value for name, value in asdict(counted).items() if value or name == "count"})


@endpoint(
    "GET /queues/{name}/dead-letters", "Group dead letters by origin and reason", Page[DeadLetters], _FILTERS
)
async def dead_letter_groups(request: Request) -> Response:
    """To retry, move, remove or browse a group, pass its `origin` and `reason` there."""
    return answers.page_response(
        await diagnosis.dead_letter_groups(request.listings, request.path_args["name"], _filter(request))
    )


@endpoint(
    "GET /queues/{name}/holders", "List who holds pending messages, the longest first", Page[HolderView]
)
async def holders(request: Request) -> Response:
    return answers.page_response(Page(await request.listings.holders(request.path_args["name"])))


@endpoint("POST /queues/{name}/release", "Take pending messages back from consumers", Count, body=Releasing)
async def release(request: Request) -> Response:
    """All that a chosen consumer holds is requeued, and it gets nothing more until it next answers."""
    changes, body = request.changes, Releasing.of(request)
    return json_response(Count(await changes.release(request.path_args["name"], body.id, body.connection)))


@endpoint("POST /queues/{name}/trim", "Drop a stream's oldest entries", Count, body=Trimming)
async def trim(request: Request) -> Response:
    changes, body = request.changes, Trimming.of(request)
    progress = changes.trim(request.path_args["name"], body.keep, body.before, zone_named(body.zone))
    return await answers.progress_response(request, progress)


@endpoint("POST /queues/{name}/rewind", "Move a group's place in its stream", QueueView, body=Rewinding)
async def rewind(request: Request) -> Response:
    changes, body = request.changes, Rewinding.of(request)
    await changes.rewind(request.path_args["name"], body.to, zone_named(body.zone))
    return await describe(request)


@endpoint("DELETE /queues/{name}/messages/{id}", "Drop a ready or delayed message, by handle or id", Count)
async def remove_one(request: Request) -> Response:
    message_id = request.path_args["id"]
    progress = request.changes.remove(request.path_args["name"], message_id=message_id)
    if not any([count async for count in progress]):
        raise NotFound(f"no message {quoted(message_id)} is ready or delayed there")
    return json_response(Count(1))


@endpoint("POST /queues/{name}/purge", "Drop ready and delayed messages", Count, body=Removal)
@endpoint("POST /queues/{name}/remove", "The same as purge", Count, body=Removal)
async def remove(request: Request) -> Response:
    changes, choice = request.changes, Removal.of(request)
    progress = changes.remove(
        request.path_args["name"], choice.id, choice.filter, choice.state, choice.extent
    )
    return await answers.progress_response(request, progress)


@endpoint("POST /queues/{name}/move", "Move ready messages", Count, body=Transfer)
async def move(request: Request) -> Response:
    changes, choice = request.changes, Transfer.of(request)
    progress = changes.move(request.path_args["name"], choice.to, choice.id, choice.filter, choice.extent)
    return await answers.progress_response(request, progress)


@endpoint("POST /queues/{name}/retry", "Return dead letters", Count, body=Choice)
async def retry(request: Request) -> Response:
    changes, choice = request.changes, Choice.of(request)
    progress = changes.retry(request.path_args["name"], choice.id, choice.filter, choice.extent)
    return await answers.progress_response(request, progress)


@endpoint(
    "POST /queues/{name}/correct",
    "Change a dead letter and send it back",
    Corrected,
    body=Correcting,
    large_body=True,
)
async def correct(request: Request) -> Response:
    """One atomic step removes the dead letter and stores its new form, which keeps its id.

    The user must also be allowed to write to the message's origin, and becomes its `JMSXUserID`.
    """
    changes, given = request.changes, Correcting.of(request)
    body = None if given.body is None else read_body(given.body, given.encoding)
    origin = await changes.correct(request.path_args["name"], given.id, Correction(body, given.headers))
    return json_response(Corrected(origin))


@endpoint("GET /queues/{name}/export", "Copy out every message, one a line", MessageView)
async def export(request: Request) -> Response:
    return answers.export_response(request.listings.export(request.path_args["name"]))


@endpoint(
    "POST /queues/{name}/import",
    "Store messages, one a line",
    Count,
    ["first_line", "job", "last"],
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
    importer = await Changes(request.as_admin).importer(
        request.path_args["name"], request.query.get("job", "")
    )
    is_last = request.flag("last") or "first_line" not in request.query
    progress = request.changes.import_lines(
        importer, io.BytesIO(request.body), request.number("first_line", 1), is_last
    )
    return await answers.progress_response(request, progress, lambda: {"skipped": importer.skipped})


@endpoint("GET /queues/{name}/import", "Tell how far an import has got", Imported, ["job"])
async def import_progress(request: Request) -> Response:
    importer = await Changes(request.listings).importer(
        request.path_args["name"], request.query.get("job", "")
    )
    return json_response(await importer.progress())
