"""Reads a queue's messages one after another, from the front or from where an earlier page ended."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from broker.admin.operations import dead_letters
from broker.admin.operations.names import is_named
from broker.admin.operations.views import BAD_CURSOR, HolderView, JobView, MessageView
from broker.delivery.selector import Selector, parse_selector
from broker.model.destination import Destination
from broker.model.envelope import Envelope
from broker.model.errors import ClientError
from broker.store import FRONT, Found, Mark, State, Store

_CURSOR = re.compile(r"([a-z]+)\.([0-9a-f]{1,200})\.(-?[0-9]{1,14})\.([0-9]{1,14})")
_JSON_START, _JSON_PUNCTUATION = re.compile(rb"\s*+[{\[]"), re.compile(rb"\s*([][{},:])\s*")
_LARGE = 2**18  # The view of a message of this many bytes or more is made in a thread.
# A text to search for has at most this many characters, since Redis's search takes time in proportion.
_LONGEST_TEXT = 256
_TIME_SLICE = 0.005  # seconds


@dataclass(frozen=True)
class Filter:
    """Chooses messages, which must fit every field that is given. With no field given, all are chosen."""

    selector: str = ""
    contains: str = ""  # The body must have this text, letter for letter.
    since: int = 0  # ms since 1970
    origin: str | None = None  # This and `reason` choose dead letters, by the values of `cause_of`.
    reason: str | None = None
    # If this is given, only the dead letters whose origin it accepts exist for the user at all.
    share: Callable[[Destination], bool] | None = None
    # In a body that is JSON, `contains` may differ in the white space around brackets, commas and colons.
    any_spacing: bool = False
    id: str = ""  # The message must have this id or handle.
    superseded: bool = (
        True  # Without this, a pending message that has been replaced or cancelled is not seen.
    )

    def __post_init__(self) -> None:
        if len(self.contains) > _LONGEST_TEXT:
            raise ClientError(f"the text to search for is over {_LONGEST_TEXT} characters")
        _ = self._selector  # Parsing it now refuses a mistake even if there are no messages.

    @cached_property
    def _selector(self) -> Selector | None:
        return parse_selector(self.selector) if self.selector else None

    @cached_property
    def _pieces(self) -> list[bytes]:
        """The stretches of `contains` between which a body may have any white space."""
        text = self.contains.encode()
        pieces = list(filter(None, _JSON_PUNCTUATION.split(text.strip()))) if self.any_spacing else []
        return pieces or [text]

    @cached_property
    def _spaced(self) -> re.Pattern[bytes]:
        return re.compile(rb"\s*+".join(map(re.escape, self._pieces)))

    @property
    def sure_text(self) -> str:
        """A text that every message which fits has, letter for letter. Redis passes over the others."""
        return max(self._pieces, key=len).decode()

    def _has_text(self, whole: Envelope) -> bool:
        if whole.body_contains(self.contains.encode()):
            return True
        return self.any_spacing and bool(
            _JSON_START.match(body := whole.body()) and self._spaced.search(body)
        )

    def is_visible(self, stored: Envelope) -> bool:
        if not self.share:
            return True
        origin = dead_letters.true_origin(stored)
        return origin is not None and self.share(origin)

    def fits(self, stored: Envelope) -> bool:
        """Whether a message fits. For a stub, `is_in_body` has to be asked too."""
        if not self.is_visible(stored):
            return False
        if self.id and not is_named(stored, self.id):
            return False
        if stored.enqueued < self.since or not (stored.is_stub or self._has_text(stored)):
            return False
        if self.origin is not None or self.reason is not None:
            origin, reason = dead_letters.cause_of(stored.headers())
            if self.origin not in (None, origin, origin.removeprefix("/queue/")):
                return False
            if self.reason not in (None, reason):
                return False
        return not self._selector or bool(self._selector(stored.all_headers()))

    async def is_in_body(self, store: Store, stored: Envelope) -> bool:
        """Finishes the test of a message that `fits`, by reading its body if that is in the page store."""
        if not (self.contains and stored.is_stub):
            return True
        whole = await store.bodies.read_if_stored(stored)
        return whole is not None and self._has_text(whole)


ALL = Filter()


class Order(NamedTuple):
    """Says where to begin reading a stream, and which way to go."""

    newest_first: bool = False
    start: Mark | None = None


OLDEST_FIRST = Order()


@dataclass(frozen=True, slots=True)
class Row:
    """A message as it was found in a queue. Making its view takes time, so that waits until it is wanted."""

    store: Store
    found: Found
    state: State
    is_match: bool
    holder: HolderView | None = None
    job: JobView | None = None
    ends_page: bool = False  # The search has taken long enough, and the next page is to begin here.

    @property
    def cursor(self) -> str:
        """The `after` of a page that begins with this row."""
        return "{}.{:x}.{}.{}".format(self.state, *self.found.mark)

    async def view(self, most_bytes: int | None = None) -> MessageView | None:
        """Returns None if the message has gone before its body could be read."""
        if not (whole := await self.store.bodies.read_if_stored(self.found.envelope)):
            return None
        make = partial(MessageView.of, self.found, whole, self.state, most_bytes)
        # In a thread, the reactor gets a turn between one pass over the body and the next.
        view = make() if len(whole.item) < _LARGE else await asyncio.to_thread(make)
        if self.job:
            return replace(view, job=self.job, headers=self.job.as_delivered(view.headers))
        return replace(view, holder=self.holder) if self.holder else view


def pending_list_of(found: Found) -> str:
    """Returns the name of the pending list that a message is in, which its mark holds as a number."""
    return found.mark[0].to_bytes((found.mark[0].bit_length() + 7) // 8).decode()


# Such a function does what Census.holds does, for one queue.
FindHolders = Callable[[str, list[str]], Awaitable[dict[str, HolderView]]]
Rows = AsyncGenerator[Row, None]


def mark_of(cursor: str, state: State) -> Mark:
    """Reads a `Row.cursor` back, and raises ClientError if it is not one for this state."""
    if not (parts := _CURSOR.fullmatch(cursor)) or parts[1] != state:
        raise ClientError(BAD_CURSOR)
    if state is State.DELAYED and int(parts[2], 16) > 2**53:  # Lua could not hold that time.
        raise ClientError(BAD_CURSOR)
    return int(parts[2], 16), int(parts[3]), int(parts[4])


async def rows(
    store: Store,
    queue: Destination,
    states: Sequence[State],
    after: str = "",
    wanted: Filter = ALL,
    holds: FindHolders | None = None,
    order: Order = OLDEST_FIRST,
) -> Rows:
    """Yields a queue's messages in each of the states, from the cursor `after` on.

    Some that do not fit `wanted` come too, with `is_match` false, so that a full page can end without
    searching for another match.
    """
    for state in states:
        first = mark_of(after, state) if after else order.start
        if order.newest_first:
            pages = store.catalogue.find_newest(queue, first)
        else:
            pages = store.catalogue.find(queue, state, first or FRONT, wanted.sure_text)
        async for page in pages:
            if state is State.PENDING and not wanted.superseded:
                page = await store.catalogue.without_superseded(queue, page)
            holders: dict[str, HolderView] = {}
            if holds and page and state is State.PENDING:
                ids = [found.envelope.id.decode(errors="replace") for found in page]
                holders = await holds(pending_list_of(page[0]), ids)
            deadline = time.monotonic() + _TIME_SLICE
            for found in (each for each in page if wanted.is_visible(each.envelope)):
                holder = holders.get(found.envelope.id.decode(errors="replace")) if holders else None
                is_match = wanted.fits(found.envelope) and await wanted.is_in_body(store, found.envelope)
                yield Row(store, found, state, is_match, holder)
                if time.monotonic() > deadline:  # A selector can be slow, so other work gets a turn.
                    await asyncio.sleep(0)
                    deadline = time.monotonic() + _TIME_SLICE
