"""Gathers what a node gives its HTTP faces."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from broker.admin.operations import stories, timings
from broker.admin.operations.census import Census
from broker.admin.operations.local import Holds
from broker.admin.operations.sampler import Sampler
from broker.admin.operations.tail import Lookout
from broker.delivery.broker import Broker
from broker.stomp.sessions import Sessions

if TYPE_CHECKING:
    from broker.archive.service import Archive


class Backend:
    """The long-lived objects that requests use.

    A node has one even if it has no HTTP port, since other nodes put questions to its `Census` and `Holds`.
    """

    def __init__(
        self, broker: Broker, sessions: Sessions, is_draining: Callable[[], bool], archive: "Archive | None"
    ) -> None:
        self.broker = broker
        self.sessions = sessions
        self.is_draining = is_draining
        self.archive = archive
        self.census = Census(broker)
        self.holds = Holds(broker)
        self.sampler = Sampler(broker)
        self.lookout = Lookout(broker)
        timings.answer_for(broker)
        stories.answer_for(broker)
