"""What a subscriber asks for, in the broker's own terms."""

from dataclasses import dataclass, replace
from enum import StrEnum

from broker.model.destination import Destination
from broker.model.retry import RetryRule


class AckMode(StrEnum):
    AUTO = "auto"
    CUMULATIVE = "client"
    INDIVIDUAL = "client-individual"


@dataclass(frozen=True, slots=True)
class SubscriptionOptions:
    destination: Destination
    ack: AckMode
    prefetch: int
    redelivery_delay_ms: int | None = None
    max_redeliveries: int | None = None

    def adjust(self, rule: RetryRule) -> RetryRule:
        """A queue's rule, with this subscriber's overrides."""
        if self.redelivery_delay_ms is not None:
            rule = replace(rule, first_delay_ms=self.redelivery_delay_ms)
        if self.max_redeliveries is not None:
            rule = replace(rule, max_redeliveries=self.max_redeliveries)
        return rule
