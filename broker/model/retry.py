"""What a NACK leads to."""

from dataclasses import dataclass

from broker.model.destination import Destination
from broker.model.fate import Cause, DeadLetter, Fate, Retry

_MOST_DOUBLINGS = 64


@dataclass(frozen=True, slots=True)
class RetryRule:
    first_delay_ms: int
    longest_delay_ms: int
    backoff: float
    max_redeliveries: int  # negative for no limit
    dead_letters: Destination | None  # None on a dead-letter queue, which has nowhere further to send

    def after_nack(self, earlier_nacks: int, *, requeue: bool) -> Fate:
        if self.dead_letters and not requeue:
            return DeadLetter(Cause.DEAD, self.dead_letters, "rejected by a NACK with requeue:false")
        if self.dead_letters and 0 <= self.max_redeliveries <= earlier_nacks:
            reason = (
                f"NACKed {earlier_nacks + 1} times, past the limit of {self.max_redeliveries} redeliveries"
            )
            return DeadLetter(Cause.DEAD, self.dead_letters, reason)
        delay = self.first_delay_ms * self.backoff ** min(earlier_nacks, _MOST_DOUBLINGS)
        return Retry(round(min(delay, max(self.longest_delay_ms, self.first_delay_ms))))
