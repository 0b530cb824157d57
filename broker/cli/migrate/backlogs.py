"""Moves one queue's or durable subscription's messages, or looks them over."""

import re
import threading
import time
from collections.abc import Iterator
from enum import Enum, auto

import click

from broker.cli.api import Api, Refusal
from broker.cli.display import count_of_messages
from broker.cli.migrate import census
from broker.cli.migrate.bodies import AS_JSON, IN_DOUBT, convert, is_in_doubt, reason_to_leave, with_body_of
from broker.cli.migrate.keys import Keys, KeysFromIds, KeysInANote
from broker.cli.migrate.lines import Rules, line_of, shortfalls, store
from broker.cli.migrate.link import ConnectionLost, Link, SourceError
from broker.cli.migrate.source import BATCH, Backlog, Product, Source
from broker.cli.migrate.tally import Tally
from broker.model.destination import Destination, Kind
from broker.model.message import GROUP_HEADER
from frames import Frame

_BATCH_SIZE = 2**22  # bytes of bodies
# A silence of _PAUSE seconds ends a batch, and a drain that waits looks at `stop` every _STOP_CHECK seconds.
_PAUSE, _STOP_CHECK = 0.01, 0.2
_MORE_CHANCES = 3  # A source gets this many more idle times to deliver what a browse shows that it has.


def survey(source: Source, backlog: Backlog, rules: Rules, tally: Tally) -> None:
    """Counts a queue's messages and what would change in them. The source must be able to browse."""
    place, product = str(backlog), source.product
    tally.add(place, 0)
    _note_delayed(source, backlog, tally)
    with Link(source.address) as link:
        for frame in link.browse(backlog.destination):
            found = list(shortfalls(line_of(frame, product, rules), rules))
            tally.add(place, 1, [*found, IN_DOUBT] if is_in_doubt(frame, product) else found)
        if product is Product.ACTIVEMQ:
            for frame in link.browse(backlog.destination, {"selector": f"{GROUP_HEADER} IS NOT NULL"}):
                if not frame.headers.get(rules.group_from or ""):
                    tally.add(place, 0, ["with a JMSXGroupID, which ActiveMQ does not deliver"])


def _note_delayed(source: Source, backlog: Backlog, tally: Tally) -> None:
    """Tells the tally of a Hoofbeat's delayed messages, which it hands out only once they are due."""
    if source.product is not Product.HOOFBEAT or backlog.durable:
        return
    what = f"what is delayed in {backlog}"
    try:
        queue = Destination(Kind.QUEUE, backlog.destination.removeprefix("/queue/"))
        count = census.delayed(source.address, queue)
    except SourceError as error:
        tally.leave(what, f"it cannot be counted; {error.message}")
    else:
        advice = "Wait for them with --follow, or use `export`, `import` and `purge`"
        tally.leave(what, f"{count_of_messages(count)}, not yet due. {advice}" if count else None)


class _Conversion(Enum):
    """Says how a drain gets the bodies that the source may have left out. See bodies.py."""

    BY_BROWSING = auto()  # They are fetched on the side, which works only for a queue.
    NOT_YET = auto()  # None has been in doubt, so the subscription does not ask for conversions.
    AS_DELIVERED = auto()  # What the subscription is given is all that can be had.
    FAILED = auto()  # The source drops a subscription that asks for conversions.


class Drain:
    """Moves one backlog in batches, each of which is acknowledged at the source once Hoofbeat has it.

    It ends when `stop` is set, or with an `idle` time once the source has been silent for so many seconds.
    """

    def __init__(
        self,
        source: Source,
        backlog: Backlog,
        rules: Rules,
        api: Api,
        tally: Tally,
        idle: float | None,
        stop: threading.Event,
    ) -> None:
        self._source = source
        self._backlog = backlog
        self._rules = rules
        self._api = api
        self._tally = tally
        self._idle = idle
        self._stop = stop
        self._left: set[str] = set()  # We hold the messages with these ids, and never acknowledge them.

    def run(self) -> None:
        self._tally.add(str(self._backlog), 0)
        if self._source.product is not Product.ACTIVEMQ:
            self._consume(_Conversion.AS_DELIVERED)
        elif not self._backlog.durable:
            self._consume(_Conversion.BY_BROWSING)
        elif not self._consume(_Conversion.NOT_YET):
            # A subscription cannot be browsed, so it has to ask for conversions itself. That overwrites every
            # message's `transformation` header, which is why it waits until a message needs it.
            try:
                self._consume(_Conversion.AS_DELIVERED, {"transformation": AS_JSON})
            except ConnectionLost:
                self._consume(_Conversion.FAILED)
        if self._stop.is_set():
            _note_delayed(self._source, self._backlog, self._tally)

    def _consume(self, conversion: _Conversion, terms: dict[str, str] | None = None) -> bool:
        """Subscribes to the backlog and moves its messages, and returns True when the work is over.

        It returns False early if it meets a message that needs a subscription which asks for conversions.
        """
        source, backlog = self._source, self._backlog
        with source.lock(backlog.own_name, backlog.durable.client_id if backlog.durable else "") as link:
            product = source.product
            keys = (
                KeysFromIds(link, backlog, product) if product.has_lasting_ids else KeysInANote(link, backlog)
            )
            link.subscribe({"id": "backlog", **source.subscription(backlog), **(terms or {})})
            while first := self._wait(link):
                batch, size = [first], len(first.body)
                while len(batch) < BATCH and size < _BATCH_SIZE and (frame := link.take("backlog", _PAUSE)):
                    batch.append(frame)
                    size += len(frame.body)
                if conversion is _Conversion.NOT_YET and self._in_doubt(batch):
                    return False
                if whole := self._with_bodies(link, batch, conversion):
                    self._move(whole, keys)
            keys.finish()
        return True

    def _in_doubt(self, batch: list[Frame]) -> dict[str, Frame]:
        """Returns the messages whose bodies the source may have left out, by id."""
        return {each.headers["message-id"]: each for each in batch if is_in_doubt(each, self._source.product)}

    def _with_bodies(self, link: Link, batch: list[Frame], conversion: _Conversion) -> list[Frame]:
        """Returns the messages whose bodies have come. The source takes back the others when we leave."""
        if not (doubtful := self._in_doubt(batch)):
            return batch
        if conversion is _Conversion.BY_BROWSING:
            conversions = convert(link, list(doubtful), self._browse_as_json)
        else:
            conversions = doubtful if conversion is _Conversion.AS_DELIVERED else {}
        whole, product = [], self._source.product
        for frame in batch:
            message_id = frame.headers["message-id"]
            converted = conversions.get(message_id)
            if not is_in_doubt(frame, product):
                whole.append(frame)
            elif reason := reason_to_leave(converted, message_id, product, take_empty=self._rules.take_empty):
                self._left.add(message_id)
                self._tally.leave_message(str(self._backlog), product.lasting_id(frame), reason)
            else:
                whole.append(with_body_of(conversions[message_id], frame))
        return whole

    def _browse_as_json(self, link: Link, ids: str) -> Iterator[tuple[str, Frame]]:
        terms = {"selector": f"JMSMessageID IN ({ids})", "transformation": AS_JSON}
        for frame in link.browse(self._backlog.destination, terms):
            yield frame.headers["message-id"], frame

    def _wait(self, link: Link) -> Frame | None:
        """Waits for the next message and returns it, or None if the work is over."""
        since, chances = time.monotonic(), _MORE_CHANCES
        while not self._stop.is_set():
            if frame := link.take("backlog", _STOP_CHECK):
                return frame
            if self._idle is not None and time.monotonic() > since + self._idle:
                if not self._is_seen_to_have_more():
                    break
                if not chances:
                    reason = "another consumer holds messages, or the queue is paused"
                    if self._left:
                        reason += ", or too many messages that stay are ahead"
                    self._tally.leave(f"the rest of {self._backlog}", reason)
                    break
                since, chances = time.monotonic(), chances - 1
        return None

    def _is_seen_to_have_more(self) -> bool:
        """Returns whether a browse shows messages other than those that we have chosen to leave."""
        if self._backlog.durable or not self._source.product.can_browse:
            return False
        # The count comes first, so that a message which falls due meanwhile is seen by one or the other.
        _note_delayed(self._source, self._backlog, self._tally)
        with Link(self._source.address) as link:
            shown = link.browse(self._backlog.destination)
            return any(frame.headers["message-id"] not in self._left for frame in shown)

    def _move(self, batch: list[Frame], keys: Keys) -> None:
        """Stores a batch in Hoofbeat, and acknowledges at the source as many as Hoofbeat confirms."""
        lines = [
            line_of(frame, self._source.product, self._rules) | {"key": key}
            for frame, key in zip(batch, keys.give(batch), strict=True)
        ]
        confirmed, refusal = 0, None
        try:
            for count in store(self._api, self._backlog.target, lines):
                confirmed = count
        except Refusal as error:
            refusal = error
        if confirmed:
            keys.acknowledge(batch[:confirmed])
            found = [each for line in lines[:confirmed] for each in shortfalls(line, self._rules)]
            self._tally.add(str(self._backlog), confirmed, found)
        if refusal:
            cause = re.sub(r"^line \d+: ", "", refusal.message)
            raise click.ClickException(
                f"Hoofbeat refused the next message, which stays at the source: {cause}"
            )
