"""Twisted's asyncio reactor, made safe over uvloop."""

import select
from typing import Any

from twisted.internet.asyncioreactor import AsyncioSelectorReactor


class Reactor(AsyncioSelectorReactor):
    """When a socket is reset, uvloop calls its reader once more and then silently stops watching it.

    If that call finds data, Twisted never hears of the reset, and its next write raises. So a broken
    socket is registered afresh before each call, until what it holds has been read and its end is found.
    """

    def addReader(self, reader: Any) -> None:
        """Without the logging context that Twisted sets up around each read, which nothing here uses."""
        super().addReader(reader)  # type: ignore[no-untyped-call]
        if reader in self._readers:
            self._asyncioEventloop.add_reader(reader.fileno(), self._readOrWrite, reader, True)

    def _readOrWrite(self, selectable: Any, read: bool) -> None:
        if _is_broken(selectable.fileno()):
            _register_afresh(self, selectable)
        super()._readOrWrite(selectable, read)  # type: ignore[no-untyped-call]


def _register_afresh(reactor: Any, selectable: Any) -> None:
    reading, writing = selectable in reactor._readers, selectable in reactor._writers
    reactor.removeReader(selectable)
    reactor.removeWriter(selectable)
    if reading:
        reactor.addReader(selectable)
    if writing:
        reactor.addWriter(selectable)


def _is_broken(descriptor: int) -> bool:
    if descriptor < 0:
        return False
    poll = select.poll()
    poll.register(descriptor, 0)  # errors and hang-ups are always reported
    return bool(poll.poll(0))
