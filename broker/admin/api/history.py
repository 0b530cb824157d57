"""Handles the API's requests to search the archive and to replay from it."""

import contextlib
from collections.abc import Iterator

from pydantic import Field

from broker.admin.api import answers
from broker.admin.api.bodies import ZONE, Body, Count
from broker.admin.api.endpoints import endpoint
from broker.admin.operations.changes import Progress
from broker.admin.operations.history import Findings, History, Replay, Search, Span
from broker.admin.web import Request, Response, json_response
from broker.admin.web.responses import HttpError
from broker.archive.records import Unavailable

TIME_FORMS = "How long ago (`2h`), an ISO 8601 time (in `zone` unless it has an offset), or ms since 1970."
_LARGEST_PAGE = 1000
_CHOOSING = ("destination", "history.since", "until", "id", "correlation_id", "zone")
_SEARCHING = (*_CHOOSING, "after", "limit", "most_bytes")


class Replaying(Body):
    """Chooses the archived messages to send again, and says where to."""

    destination: str
    since: str = Field(description=TIME_FORMS)
    until: str = Field("", min_length=1, description="Written as `since` is. The default is now.")
    id: str = Field("", min_length=1)
    correlation_id: str = Field("", min_length=1)
    to: str = Field("", min_length=1, description="The default is where the messages were first sent.")
    zone: str = Field("", description=ZONE)
    job: str = Field("", description="Any name. A replay with an earlier one's job and target finishes that.")
    again: bool = Field(False, description="Starts the job afresh if it has finished.")


def _search(query: dict[str, str]) -> Search:
    return Search(
        query.get("destination", ""),
        query.get("since") or "1h",
        query.get("until", ""),
        query.get("id", ""),
        query.get("correlation_id", ""),
        query.get("zone", ""),
    )


@endpoint("GET /history", "Search the archive, oldest first", Findings, _SEARCHING)
async def search(request: Request) -> Response:
    history, query = History(request.listings, request.backend.archive), request.query
    limit = min(answers.page_size(request, 100), _LARGEST_PAGE)
    with _needing_mysql():
        page = await history.search(
            _search(query), query.get("after", ""), limit, request.number("most_bytes", 2**53)
        )
    return answers.page_response(page)


@endpoint("GET /history/count", "Count what a replay would send", Span, (*_CHOOSING, "to", "job", "again"))
async def count_archived(request: Request) -> Response:
    history = History(request.listings, request.backend.archive)
    asked = Replay(request.query.get("to", ""), request.query.get("job", ""), request.flag("again"))
    with _needing_mysql():
        return json_response(await history.count(_search(request.query), asked))


@endpoint("POST /replay", "Send archived messages again", Count, body=Replaying)
async def replay(request: Request) -> Response:
    """The answer has `was_done` if its job had finished before, and so nothing was sent.

    It has `lapsed` if the job started afresh in a queue that had idled away or been emptied by `remove`, and
    `in_doubt` if some of what the job had sent may have been thrown away, and was not sent again.
    """
    history, body = History(request.as_admin, request.backend.archive), Replaying.of(request)
    wanted = Search(body.destination, body.since, body.until, body.id, body.correlation_id, body.zone)

    async def progress() -> Progress:
        with _needing_mysql():
            async for count in history.replay(wanted, Replay(body.to, body.job, body.again)):
                yield count

    def notes() -> dict[str, object]:
        return {"was_done": history.was_done, "lapsed": history.lapsed, "in_doubt": history.in_doubt}

    return await answers.progress_response(request, progress(), notes)


@contextlib.contextmanager
def _needing_mysql() -> Iterator[None]:
    """Turns an outage of MySQL into a 503.

    MySQL's own words name its hosts and users, so they go only to the log.
    """
    try:
        yield
    except Unavailable:
        raise HttpError(503, "the archive is unavailable; see the broker's log") from None
