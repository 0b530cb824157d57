"""What becomes of a message that a consumer stops holding, and the rule that decides this after a NACK."""

from dataclasses import dataclass
from enum import StrEnum

from broker.model.destination import Destination


@dataclass(frozen=True, slots=True)
class Consume:
    """The message is removed for good."""


@dataclass(frozen=True, slots=True)
class Requeue:
    """The message goes back to the front of its queue."""


@dataclass(frozen=True, slots=True)
class Retry:
    """The message counts as NACKed, and goes back to the front of its queue after a wait."""

    delay_ms: int


class Cause(StrEnum):
    """Why a message is dead-lettered. Each value is also the name of the queue's counter for it."""

    DEAD = "dead_lettered"
    EXPIRED = "expired"


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """The message goes where its queue's policy says for this cause. An expired message may be dropped."""

    cause: Cause
    reason: str
    as_body: bool = False  # The stored item is unsound, and becomes the body of a new message.
    is_unseen: bool = False  # It was claimed, but its consumer was never given it.


Fate = Consume | Requeue | Retry | DeadLetter

EXPIRED = DeadLetter(Cause.EXPIRED, "expired before it was delivered", is_unseen=True)
OVERFLOW = DeadLetter(Cause.DEAD, "overflow: the queue was over its cap")
CONSUME = Consume()
REQUEUE = Requeue()


_MOST_DOUBLINGS = 64
_LONGEST_DELAY_MS = 100 * 365 * 86_400_000


@dataclass(frozen=True, slots=True)
class Nack:
    """What a consumer asks for when it NACKs a message."""

    requeue: bool = True
    delay_ms: int | None = None  # This is set if the consumer names the wait.
    # A first retry does not wait, as in RabbitMQ, unless someone has set the first delay.
    is_impatient: bool = False


@dataclass(frozen=True, slots=True)
class RetryRule:
    """Says how often a NACKed message is retried, after what waits, and where it goes in the end."""

    first_delay_ms: int
    longest_delay_ms: int
    backoff: float
    max_redeliveries: int  # A negative number means no limit.
    # This is None on a dead-letter queue, which has nowhere further to send.
    dead_letters: Destination | None
    # This says that someone has chosen the first delay, so it is not merely the default.
    is_delay_set: bool = False

    def after_nack(self, nack: Nack, earlier_nacks: int) -> Fate:
        """Returns the fate of a message that is NACKed now, and has been `earlier_nacks` times before."""
        if self.dead_letters and not nack.requeue:
            return DeadLetter(Cause.DEAD, "rejected by a NACK with requeue:false")
        if self.dead_letters and 0 <= self.max_redeliveries <= earlier_nacks:
            reason = (
                f"NACKed {earlier_nacks + 1} times, past the limit of {self.max_redeliveries} redeliveries"
            )
            return DeadLetter(Cause.DEAD, reason)
        if nack.delay_ms is not None:
            return Retry(min(nack.delay_ms, _LONGEST_DELAY_MS))
        if nack.is_impatient and not (earlier_nacks or self.is_delay_set):
            return Retry(0)
        delay = self.first_delay_ms * self.backoff ** min(earlier_nacks, _MOST_DOUBLINGS)
        return Retry(round(min(delay, max(self.longest_delay_ms, self.first_delay_ms))))
