"""Writes the answers that can be long, a slice at a time, so that they do not hold up other work."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

from broker.admin.operations.browsing import Rows
from broker.admin.operations.changes import Progress
from broker.admin.operations.ranking import Ranking
from broker.admin.operations.views import Page
from broker.admin.web import Request, Response, explain, json_response, to_json
from broker.model.message import now_ms
from broker.model.units import past_time, zone_named

JSON_LINES = "application/x-ndjson"
PAGING = ("glob", "after", "limit")
Fragments = AsyncGenerator[bytes, None]
# Such a function gives more fields to go with a count. Each is left out while it is 0 or false.
Notes = Callable[[], dict[str, Any]]

_LARGEST_PAGE = 10_000
_PAGE_BYTES = 16 * 2**20  # A page of messages ends with the one that takes it past this size.
_CHUNK = 2**17  # About this many bytes are written before other work gets a turn.


def page_size(request: Request, default: int = 1000) -> int:
    return min(request.number("limit", default, least=1), _LARGEST_PAGE)


def paging(request: Request) -> tuple[str, str, int]:
    """Returns the request's values for the parameters in PAGING."""
    return request.query.get("glob") or "*", request.query.get("after", ""), page_size(request)


def since(request: Request) -> int:
    """Returns the query's `since` in ms since 1970, or 0 if it has none.

    Any bare number is taken to be in ms, even one that is too short or too late for `past_time`.
    """
    if (text := request.query.get("since", "")).isdigit() or not text:
        return request.number("since", 0)
    return past_time(text, 1000 * now_ms(), zone_named(request.query.get("zone", ""))) // 1000


def page_response(page: Page[Any] | Ranking) -> Response:
    async def fragments() -> Fragments:
        yield b'{"items":['
        for index, item in enumerate(page.items):
            for fragment in _json_fragments(item, b"," if index else b""):
                yield fragment
        yield b"],%b\n" % to_json(page, without={"items"})[1:]

    return Response(_chunks(fragments()), "application/json")


def messages_response(rows: Rows, limit: int, most_bytes: int) -> Response:
    """Answers with a page of the rows that match, which is written as they are read.

    The page ends early if it grows large, but a single large message is always let through.
    """

    async def fragments() -> Fragments:
        count, size, following = 0, 0, None
        yield b'{"items":['
        async with contextlib.aclosing(rows):
            async for row in rows:
                if count >= limit or size >= _PAGE_BYTES or row.ends_page:
                    following = row.cursor
                    break
                if row.is_match and (view := await row.view(most_bytes)):
                    for fragment in _json_fragments(view, b"," if count else b""):
                        size += len(fragment)
                        yield fragment
                    count += 1
        yield b'],"next":%b}\n' % to_json(following)

    return Response(_chunks(fragments()), "application/json")


def export_response(rows: Rows) -> Response:
    """Answers with every row's whole message, as JSON Lines."""

    async def fragments() -> Fragments:
        async with contextlib.aclosing(rows):
            async for row in rows:
                if view := await row.view():
                    for fragment in _json_fragments(view):
                        yield fragment
                    yield b"\n"

    return Response(_chunks(fragments()), JSON_LINES)


def _json_fragments(item: Any, lead: bytes = b"") -> Iterator[bytes]:
    """Yields `lead`, and then an item's JSON.

    A long body is escaped a little at a time, since its JSON can be six times its size.
    """
    body = getattr(item, "body", "")
    if len(body) <= _CHUNK:
        yield lead + to_json(item)
        return
    yield lead + to_json(item, without={"body"})[:-1] + b',"body":"'
    for start in range(0, len(body), _CHUNK):
        yield to_json(body[start : start + _CHUNK])[1:-1]
    yield b'"}'


async def _chunks(fragments: Fragments) -> Fragments:
    """Joins small fragments into chunks, and gives other work a turn after each.

    That also holds back a page's opening, so that an early failure still sets the status.
    """
    chunk = bytearray()
    async with contextlib.aclosing(fragments):
        async for fragment in fragments:
            chunk += fragment
            if len(chunk) >= _CHUNK:
                yield bytes(chunk)
                chunk.clear()
                await asyncio.sleep(0)
    yield bytes(chunk)


async def progress_response(request: Request, progress: Progress, notes: Notes = dict) -> Response:
    """Runs a long change, and answers with its final count.

    A client that accepts JSON Lines gets a line for each slice instead. A failure part of the way is reported
    with the count by then.
    """

    def report(count: int, **more: object) -> dict[str, object]:
        return {"count": count, **{name: note for name, note in notes().items() if note}, **more}

    async def lines() -> Fragments:
        async with contextlib.aclosing(progress):
            count = await anext(progress, 0)  # A failure here can still set the status.
            yield _line(report(count))
            try:
                async for count in progress:
                    yield _line(report(count))
            except Exception as error:
                yield _line(report(count, error=explain(error, request.broker).text))
            else:
                await request.broker.auditor.wait_for_changes()
                yield _line(report(count, done=True))

    if JSON_LINES in request.headers.get("accept", ""):
        return Response(lines(), JSON_LINES)
    count = 0
    try:
        async for so_far in progress:
            count = so_far
    except Exception as error:
        if not count:
            raise
        failure = explain(error, request.broker)
        return json_response(report(count, error=failure.text), failure.status)
    return json_response(report(count))


def _line(value: object) -> bytes:
    return to_json(value) + b"\n"
