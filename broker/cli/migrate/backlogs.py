"""Moves one queue's or durable subscription's messages, or looks them over."""

import re
import threading
import time

import click

from broker.cli.api import Api, Refusal
from broker.cli.migrate.keys import Keys, KeysFromIds, KeysInANote
from broker.cli.migrate.lines import AS_JSON, line_of, may_hide_its_body, shortfalls, store
from broker.cli.migrate.link import Link
from broker.cli.migrate.source import BATCH, Backlog, Product, Source
from broker.cli.migrate.tally import Tally
from frames import Frame

_BATCH_SIZE = 2**22  # bytes of bodies
_PAUSE, _STOP_CHECK = 0.01, 0.2  # seconds: the silence that ends a batch, and between looks at `stop`
_MORE_CHANCES = 3  # idle times that a source gets to deliver what a browse shows


def survey(source: Source, backlog: Backlog, tally: Tally) -> bool:
    """Count its messages, if that can be done without taking them."""
    if backlog.durable or not source.product.can_browse:
        return False
    tally.add(str(backlog), 0)
    with Link(source.address) as link:
        for frame in link.browse(backlog.destination):
            found = list(shortfalls(line_of(frame, source.product)))
            if may_hide_its_body(frame, source.product):
                found.append("with no body in STOMP: a JMS map or object comes as JSON, and a stream empty")
            tally.add(str(backlog), 1, found)
        if source.product is Product.ACTIVEMQ:
            for _ in link.browse(backlog.destination, "JMSXGroupID IS NOT NULL"):
                tally.add(str(backlog), 0, ["with a JMSXGroupID, which ActiveMQ does not deliver"])
    return True


class Drain:
    """With an `idle` time in seconds, it ends once the source has been silent for so long."""

    def __init__(
        self,
        source: Source,
        backlog: Backlog,
        api: Api,
        tally: Tally,
        idle: float | None,
        stop: threading.Event,
    ) -> None:
        self._source = source
        self._backlog = backlog
        self._api = api
        self._tally = tally
        self._idle = idle
        self._stop = stop

    def run(self) -> None:
        self._tally.add(str(self._backlog), 0)
        # A transformation overwrites the header of that name, and needs libraries that some ActiveMQs lack.
        # So it is asked for only once a message may need it.
        if not self._consume({}):
            self._consume({"transformation": AS_JSON})

    def _consume(self, conversion: dict[str, str]) -> bool:
        """Returns False at a message that has to be read with a conversion."""
        source, backlog = self._source, self._backlog
        with source.lock(backlog.own_name, backlog.durable.client_id if backlog.durable else "") as link:
            keys: Keys = (KeysFromIds if source.product.has_lasting_ids else KeysInANote)(link, backlog)
            link.call("SUBSCRIBE", {"id": "backlog", **source.subscription(backlog), **conversion})
            while first := self._wait(link):
                batch, size = [first], len(first.body)
                while len(batch) < BATCH and size < _BATCH_SIZE and (frame := link.take("backlog", _PAUSE)):
                    batch.append(frame)
                    size += len(frame.body)
                if not conversion and any(may_hide_its_body(each, source.product) for each in batch):
                    return False
                self._move(batch, keys)
            keys.finish()
        return True

    def _wait(self, link: Link) -> Frame | None:
        """The next message, or None if the work is over."""
        since, chances = time.monotonic(), _MORE_CHANCES
        while not self._stop.is_set():
            if frame := link.take("backlog", _STOP_CHECK):
                return frame
            if self._idle is not None and time.monotonic() > since + self._idle:
                if not self._is_seen_to_have_more():
                    break
                if not chances:
                    reason = "another consumer holds messages, or the queue is paused"
                    self._tally.leave(f"the rest of {self._backlog}", reason)
                    break
                since, chances = time.monotonic(), chances - 1
        return None

    def _is_seen_to_have_more(self) -> bool:
        if self._backlog.durable or not self._source.product.can_browse:
            return False
        with Link(self._source.address) as link:
            return any(link.browse(self._backlog.destination))

    def _move(self, batch: list[Frame], keys: Keys) -> None:
        lines = [
            line_of(frame, self._source.product) | {"key": key}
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
            found = [each for line in lines[:confirmed] for each in shortfalls(line)]
            self._tally.add(str(self._backlog), confirmed, found)
        if refusal:
            cause = re.sub(r"^line \d+: ", "", refusal.message)
            raise click.ClickException(
                f"Hoofbeat refused the next message, which stays at the source: {cause}"
            )
