"""Implements the operations that look for what is wrong. They show a user only what that user may see."""

import difflib
import heapq
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from broker.admin.operations import dead_letters
from broker.admin.operations.browsing import ALL, Filter
from broker.admin.operations.dead_letters import DEATH_HEADER, DeadLetters
from broker.admin.operations.listings import Listings
from broker.admin.operations.names import address_of, stored_at
from broker.admin.operations.views import REASONS, Page, QueueView
from broker.delivery.selector import headers_in
from broker.model.destination import SHARED_DEAD_LETTERS, Destination, Kind, group_of, stream_and_group
from broker.model.errors import NotFound, quoted
from broker.store import State

_SAMPLED = 1000  # A hint is drawn from the headers of this many messages.
_MOST_GROUPS = 1000
_SUGGESTIONS, _LIKENESS = 3, 0.7

_STRING = r"'(?:[^']|'')*'"
_QUOTED_NAME = r'"(?:[^"]|"")*"'
_HYPHENATED = re.compile(rf"{_STRING}|{_QUOTED_NAME}|(?<![\w$])([^\W\d][\w$]*(?:-[^\W\d][\w$]*)+)")
_AS_A_VALUE = re.compile(
    rf"{_STRING}|(?:[=<>(,]|\bLIKE)\s*({_QUOTED_NAME}|[^\W\d][\w$]*)(?!\s*[\w$]*\s*[=<>])|{_QUOTED_NAME}",
    re.I,
)


@dataclass(frozen=True, slots=True)
class Attention:
    """Lists what an operator should look at."""

    warnings: list[str]  # These are about the broker: its memory, its disk and its nodes.
    items: list[QueueView]  # These are queues, durable subscriptions and groups, the most urgent first.
    total: int  # This counts all such items, shown or not.


@dataclass(slots=True)
class Counted:
    """Says how many messages were chosen."""

    count: int = 0
    hints: list[str] = field(default_factory=list)  # There are hints only if a selector has matched nothing.
    extent: str = ""  # A change that is given this takes no message that came after the count.


@dataclass(frozen=True, slots=True)
class Similar:
    """Says whether a name exists, and if not, which names may have been meant."""

    exists: bool
    similar: list[str]  # These are addresses, the nearest first.


async def warnings(listings: Listings) -> list[str]:
    """Lists the warnings of every node, each once, and the nodes that do not answer.

    Every node is asked because some troubles show at only one, such as a page that it cannot read.
    """
    nodes = await listings.nodes()
    seen = dict.fromkeys(warning for node in nodes for warning in node.warnings)
    return [*seen, *(f"node {node.id} does not answer" for node in nodes if not node.answering)]


async def attention(listings: Listings, limit: int) -> Attention:
    """Finds the `limit` most urgent of the queues, durable subscriptions and groups that have trouble."""
    items, total = list[QueueView](), 0

    def keep(views: list[QueueView]) -> None:
        nonlocal total
        troubled = [view for view in views if view.attention]
        total += len(troubled)
        items[:] = heapq.nsmallest(
            limit, items + troubled, lambda view: (REASONS.index(view.attention[0]), -view.ready)
        )

    async for views in listings.each_queue():
        keep(views)
    if listings.permissions.is_manager and not listings.permissions.monitor:
        keep([view for view in await listings.dead_letter_queues() if view.is_share])
    keep([each.queue for each in (await listings.durables(limit=sys.maxsize)).items])
    for stream in (await listings.streams(limit=sys.maxsize)).items:
        keep([group.queue for group in stream.groups])
    return Attention(await warnings(listings), items, total)


async def count(
    listings: Listings,
    name: str,
    states: Sequence[State],
    wanted: Filter,
    *,
    to_retry: bool,
    with_extent: bool,
) -> Counted:
    """Counts the messages that a browse would show, or a change would take, just now."""
    counted, examples, sampled = Counted(), dict[str, str](), 0
    if with_extent:  # The extent is taken first, so that it has nothing that the count lacks.
        if not await listings.has_only_a_share(queue := stored_at(name)):
            await listings.existing(name, figures_only=True)
        counted.extent = str(await listings.broker.store.editor.extent(queue))
    # A count with an extent is for a change, which takes only the user's share of a queue that it does not
    # manage.
    if with_extent and await listings.has_a_share(stored_at(name)):
        wanted = replace(wanted, share=listings.may_manage)
    if wanted == ALL and not to_retry:
        view = await listings.queue(name)
        counted.count = sum(getattr(view, state) for state in states)
        return counted
    origins = await listings.origins()
    async for row in await listings.messages(name, states, wanted=wanted):
        stored = row.found.envelope
        if row.is_match:
            if not to_retry or await origins.is_retryable(stored):
                counted.count += 1
        elif wanted.selector:
            sampled += 1
            if sampled <= _SAMPLED and len(examples) <= _SAMPLED:
                examples.update(stored.all_headers())
    if wanted.selector and not counted.count:
        counted.hints = _selector_hints(wanted.selector, examples)
    return counted


async def dead_letter_groups(listings: Listings, name: str, wanted: Filter) -> Page[DeadLetters]:
    """Counts a queue's dead letters by origin and reason, the largest group first.

    Groups that first appear after a thousand others are left out.
    """
    groups: dict[tuple[str, str], DeadLetters] = {}
    origins = await listings.origins()
    try:
        rows = await listings.messages(name, [State.READY], wanted=wanted)
    except NotFound:
        if stored_at(name) != Destination(Kind.QUEUE, SHARED_DEAD_LETTERS):
            raise
        return Page([])  # The default queue is made only by its first dead letter.
    async for row in rows:
        stored = row.found.envelope
        cause = dead_letters.cause_of(headers := stored.headers())
        if row.is_match and (cause in groups or len(groups) < _MOST_GROUPS):
            is_retryable = await origins.is_retryable(stored)
            groups.setdefault(cause, DeadLetters(*cause)).add(
                headers.get(DEATH_HEADER, ""), is_retryable=is_retryable
            )
    return Page(sorted(groups.values(), key=lambda group: -group.count))


async def similar(listings: Listings, name: str) -> Similar:
    """Checks whether a name exists, and otherwise suggests the nearest names that the user may see."""
    try:
        await listings.existing(name, figures_only=True)
    except NotFound:
        pass
    else:
        return Similar(True, [])
    wanted, nearest = stored_at(name), list[tuple[float, str]]()
    matcher = difflib.SequenceMatcher(b=wanted.name.lower())

    def consider(candidates: list[Destination]) -> None:
        for each in candidates:
            matcher.set_seq1(each.name.lower())
            if all(
                measure() >= _LIKENESS
                for measure in (matcher.real_quick_ratio, matcher.quick_ratio, matcher.ratio)
            ):
                nearest.append((-matcher.ratio(), address_of(each)))
        nearest[:] = heapq.nsmallest(_SUGGESTIONS, nearest)

    if wanted.kind is Kind.GROUP:
        stream = stream_and_group(wanted)[0]
        consider(
            [group_of(stream, group) for group in (await listings.broker.store.catalogue.stream(stream))[1]]
        )
    for kind in (Kind.QUEUE, Kind.STREAM):
        async for names in listings.names(kind):
            consider(names)
    if wanted.kind is Kind.DURABLE or "/" in wanted.name:
        consider(list(await listings.bound(Kind.DURABLE)))
    return Similar(False, [address for _, address in nearest])


def _selector_hints(selector: str, examples: Mapping[str, str]) -> list[str]:
    """Returns hints about why a selector may have matched nothing.

    `examples` has a value for each header that the queue's first messages have.
    """
    hints, unknown = [], set(headers_in(selector) - examples.keys())
    for name in filter(None, _HYPHENATED.findall(selector)):
        if parts := unknown.intersection(name.split("-")):
            hints.append(f'{name} is read as a subtraction; write "{name}" to mean the header')
            unknown -= parts
    for word in filter(None, _AS_A_VALUE.findall(selector)):
        if (text := word.strip('"')) in unknown:
            hints.append(f"{word} is read as a header's name; write '{text}' to mean the text")
            unknown.remove(text)
    if not examples:  # With no message to compare with, no header can be called missing.
        return hints
    for name in sorted(unknown):
        near = [each for each in examples if each.lower() == name.lower()]
        near = near or difflib.get_close_matches(name, examples, 1)
        guess = f"; did you mean {quoted(near[0])}?" if near else ""
        hints.append(f"the first messages have no header {quoted(name)}{guess}")
    known = sorted(headers_in(selector) & examples.keys())
    return hints or [f"{quoted(name)} has values such as {quoted(examples[name])}" for name in known]
