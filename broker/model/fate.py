"""What becomes of a message that a consumer stops holding."""

from dataclasses import dataclass

from broker.model.destination import Destination


@dataclass(frozen=True, slots=True)
class Consume:
    """It is gone for good."""


@dataclass(frozen=True, slots=True)
class Requeue:
    """It goes back to the front of its queue."""


@dataclass(frozen=True, slots=True)
class Retry:
    """It counts as NACKed, and goes back to the front of its queue after a wait."""

    delay_ms: int


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """It goes to its queue's dead-letter queue."""

    queue: Destination
    reason: str


Fate = Consume | Requeue | Retry | DeadLetter

CONSUME = Consume()
REQUEUE = Requeue()
