"""Reads a queue's messages one after another, from the front or from where an earlier page ended."""

import asyncio
import re
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

from broker.admin.operations.views import BAD_CURSOR, MessageView
from broker.delivery.selector import parse_selector
from broker.model.destination import Destination
from broker.model.errors import ClientError
from broker.store import FRONT, Catalogue, Found, Mark, State

_CURSOR = re.compile(r"([a-z]+)\.([0-9a-f]{1,200})\.(-?[0-9]{1,14})\.([0-9]{1,14})")
_LARGE = 2**18  # bytes of a message


@dataclass(frozen=True, slots=True)
class Row:
    """A message as it was found. Making its view takes time, so that waits until it is wanted."""

    found: Found
    state: State
    is_match: bool

    @property
    def cursor(self) -> str:
        """The `after` of a page that begins with it."""
        return "{}.{:x}.{}.{}".format(self.state, *self.found.mark)

    async def view(self, most_bytes: int | None = None) -> MessageView:
        if len(self.found.envelope.item) < _LARGE:
            return MessageView.of(self.found, self.state, most_bytes)
        # In a thread, the reactor gets a turn between one pass over the body and the next.
        return await asyncio.to_thread(MessageView.of, self.found, self.state, most_bytes)


Rows = AsyncGenerator[Row, None]


def _mark(cursor: str, state: State) -> Mark:
    if not (parts := _CURSOR.fullmatch(cursor)) or parts[1] != state:
        raise ClientError(BAD_CURSOR)
    if state is State.DELAYED and int(parts[2], 16) > 2**53:  # Lua could not hold that time
        raise ClientError(BAD_CURSOR)
    return int(parts[2], 16), int(parts[3]), int(parts[4])


async def rows(
    catalogue: Catalogue,
    queue: Destination,
    states: Sequence[State],
    after: str = "",
    since: int = 0,
    selector_text: str = "",
) -> Rows:
    """Those that do not match come too, so that a full page can end without searching for another match."""
    selector = parse_selector(selector_text) if selector_text else None
    for state in states:
        async for page in catalogue.find(queue, state, _mark(after, state) if after else FRONT):
            for found in page:
                stored = found.envelope
                is_match = stored.enqueued >= since and (not selector or selector(stored.all_headers()))
                yield Row(found, state, bool(is_match))
                if selector:
                    await asyncio.sleep(0)  # it can be slow, and others are waiting
