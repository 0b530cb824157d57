"""What becomes of a message that a consumer stops holding."""

from dataclasses import dataclass
from enum import StrEnum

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


class Cause(StrEnum):
    """Each is also the name of the queue's counter."""

    DEAD = "dead_lettered"
    EXPIRED = "expired"


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """It goes to a dead-letter queue, or if there is none it is dropped."""

    cause: Cause
    queue: Destination | None
    reason: str
    as_body: bool = False  # the stored item is unsound, and becomes the body of a new message


Fate = Consume | Requeue | Retry | DeadLetter

EXPIRED_REASON = "expired before it was delivered"
OVERFLOW_REASON = "overflow: the queue was over its cap"
CONSUME = Consume()
REQUEUE = Requeue()
