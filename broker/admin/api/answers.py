"""Answers that can be long, written a slice at a time."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from broker.admin.api.bodies import Count
from broker.admin.changes import Progress
from broker.admin.views import Page
from broker.admin.web import Request, Response, explain, json_response, to_json

JSON_LINES = "application/x-ndjson"
PAGING = ("glob", "after", "limit")
Slices = AsyncGenerator[Sequence[Any], None]

_LARGEST_PAGE = 10_000
_WRITTEN_AT_ONCE = 500


def page_size(request: Request, default: int = 1000) -> int:
    return min(request.number("limit", default, least=1), _LARGEST_PAGE)


def paging(request: Request) -> tuple[str, str, int]:
    """The values of PAGING."""
    return request.query.get("glob") or "*", request.query.get("after", ""), page_size(request)


def page_response(page: Page[Any]) -> Response:
    async def slices() -> Slices:
        for start in range(0, len(page.items), _WRITTEN_AT_ONCE):
            yield page.items[start : start + _WRITTEN_AT_ONCE]
            await asyncio.sleep(0)

    return sliced_page_response(slices(), page.next)


def sliced_page_response(slices: Slices, following: str | None = None) -> Response:
    async def chunks() -> AsyncGenerator[bytes, None]:
        opening = lead = b'{"items":['
        async with contextlib.aclosing(slices):
            async for items in slices:
                if items:
                    yield lead + to_json(items)[1:-1]
                    opening, lead = b"", b","
        yield b'%b],"next":%b}\n' % (opening, to_json(following))

    return Response(chunks(), "application/json")


def lines_response(slices: Slices) -> Response:
    async def chunks() -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(slices):
            async for items in slices:
                yield b"".join(map(_line, items))

    return Response(chunks(), JSON_LINES)


async def progress_response(request: Request, progress: Progress) -> Response:
    """The final count, or a line for each slice if the client accepts JSON Lines."""
    if JSON_LINES in request.headers.get("accept", ""):
        return Response(_progress_lines(request, progress), JSON_LINES)
    return json_response(Count(await final_count(progress)))


async def final_count(progress: Progress) -> int:
    return max([count async for count in progress], default=0)


async def _progress_lines(request: Request, progress: Progress) -> AsyncGenerator[bytes, None]:
    async with contextlib.aclosing(progress):
        count = await anext(progress, 0)  # a failure here can still set the status
        yield _line({"count": count})
        try:
            async for count in progress:
                yield _line({"count": count})
        except Exception as error:
            yield _line({"count": count, "error": explain(error, request.hub).text})
        else:
            yield _line({"count": count, "done": True})


def _line(value: object) -> bytes:
    return to_json(value) + b"\n"
