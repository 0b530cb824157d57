"""What a dead letter carries on its way to an exchange. docs/design/exchanges.rst has the design."""

import json
from typing import NamedTuple

from broker.model.destination import Destination, Kind

IN_TRANSIT = Destination(Kind.SYSTEM, "dead-letters")
ROUTE_HEADER = "hoofbeat-route"
# The Lua scripts spell these three as well.
METERED_HEADER = "hoofbeat-metered"  # It says whether the origin counts messages towards senders' quotas.
TRAIL_HEADER, UNROUTED_HEADER = "dead-letter-trail", "unrouted-from"
UNROUTED_COUNTER = "unrouted:"  # Among the broker's totals, an exchange's name follows this.


class DeadLetterRoute(NamedTuple):
    """Says where a dead letter is to go, as its queue's policy was when it died."""

    origin: Destination
    exchange: str
    key: str | None  # With None, the letter keeps its own.
    fallback: Destination  # This queue gets the letter if no other takes it.
    is_unattended: bool  # It expired or overflowed, so no consumer had a part in its death.

    def spell(self) -> str:
        return json.dumps([self.origin.path, self.exchange, self.key, self.fallback.path, self.is_unattended])

    @staticmethod
    def read(text: str) -> "DeadLetterRoute":
        """Raises ValueError, TypeError or AttributeError if another program has damaged it."""
        origin, exchange, key, fallback, is_unattended = json.loads(text)
        key = None if key is None else str(key)
        return DeadLetterRoute(
            Destination.at(origin), str(exchange), key, Destination.at(fallback), bool(is_unattended)
        )
