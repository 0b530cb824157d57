"""Names what a bridge carries."""

import re
from typing import Literal, NamedTuple

from broker.model.destination import Destination, Kind

# The client ids and queues that a bridge or `hoofbeat migrate` uses at its source begin with this.
OWN_PREFIX = "hoofbeat-migrate."
SUBSCRIPTION_NAME = "bridge"  # With its client id, this names the durable subscription of a topic's flow.


def destination_of(text: str) -> Destination:
    """Reads a queue's or topic's name in any of the brokers' spellings. A bare name is a queue's."""
    match = re.fullmatch(r"(?:/(?:amq/)?(queue|topic)/|(queue|topic)://)?(.*)", text, re.DOTALL)
    assert match is not None
    return Destination(Kind(match[1] or match[2] or Kind.QUEUE), match[3])


class Flow(NamedTuple):
    """One queue or topic that a bridge carries in one direction."""

    bridge: str
    direction: Literal["inbound", "outbound"]
    typed: str  # This is the destination as the settings spell it.

    @property
    def destination(self) -> Destination:
        return destination_of(self.typed)

    @property
    def client_id(self) -> str:
        """The client whose durable subscription collects a topic's messages at the source."""
        return f"{OWN_PREFIX}{self.bridge}.{self.direction}.{self.destination.name}"
