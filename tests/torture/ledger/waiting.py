"""Waiting for a condition, and giving up."""

import asyncio
from time import monotonic as now


class Abort(Exception):
    """The run cannot go on."""


async def until(test, seconds):
    end = now() + seconds
    while not test() and now() < end:  # noqa: ASYNC110 - what it watches has no event
        await asyncio.sleep(0.02)
    return test()
