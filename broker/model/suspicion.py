"""A message's record of the connections that dropped while they held it.

It is the first header line of an envelope with the flag SUSPECT, and is taken off before delivery. A crash
counts in full only against a message that was alone with its worker. See delivery/connection/quarantine.py.
"""

import re
from enum import IntEnum
from typing import NamedTuple

_LINE = re.compile(rb"hoofbeat-crashes:(\d{1,10}) ([012]) (\d{1,16})\n")
_MOST_SHARED_CRASHES = 2  # One drop may be the network's doing, and slows nothing down.
_LEAST_PATIENCE_MS, _MOST_GROWN_PATIENCE_MS = 1000, 3_600_000


class Company(IntEnum):
    """Who else could have caused the last crash."""

    MANY = 0
    SURVIVORS = 1  # only messages that the worker had already held for a good while
    NOBODY = 2


class Suspicion(NamedTuple):
    crashes: int
    company: Company
    patience_ms: int  # If its worker lives this long, it is not to blame.

    @staticmethod
    def read(item: bytes, at: int) -> "Suspicion | None":
        found = _LINE.match(item, at)
        return Suspicion(int(found[1]), Company(int(found[2])), int(found[3])) if found else None

    @property
    def line(self) -> str:
        return f"hoofbeat-crashes:{self.crashes} {self.company:d} {self.patience_ms}"

    def calls_for_trial(self, max_deliveries: int) -> bool:
        return max_deliveries > 0 and self.crashes >= min(_MOST_SHARED_CRASHES, max_deliveries - 1)


def after_crash(
    earlier: Suspicion | None, max_deliveries: int, company: Company, lasted: float, *, on_trial: bool
) -> Suspicion:
    """`lasted` is the most seconds that the crash can have taken to come."""
    crashes, patience = earlier.crashes if earlier else 0, max(_LEAST_PATIENCE_MS, round(2000 * lasted))
    if company is Company.NOBODY or crashes < min(_MOST_SHARED_CRASHES, max_deliveries - 1):
        crashes += 1
    if earlier:
        patience = (max if on_trial else min)(patience, earlier.patience_ms)
        if company is Company.SURVIVORS:  # The worker's other jobs need longer, or it would never be alone.
            patience = max(patience, min(4 * earlier.patience_ms, _MOST_GROWN_PATIENCE_MS))
    return Suspicion(crashes, company, patience)
