"""Finds messages that came out of the order in which they were sent."""

import dataclasses
import math

from tests.torture.ledger.book import Entry
from tests.torture.ledger.link import Link


@dataclasses.dataclass(eq=False, slots=True)
class Turn:
    """A message's place in line."""

    entry: Entry
    group: str | None  # Order is kept within a group, which has one producer.
    sender: Link
    done_at: float = dataclasses.field(default=math.inf, kw_only=True)


def overtakings(turns):
    """Given turns in the order of sending, describes each that was done before one that it had to wait for.

    A SEND with no receipt may be stored late, so it is ahead only of those on its own connection.
    """
    slowest = {}  # by group for the receipted messages, and by group and connection for all
    for turn in turns:
        lines = turn.group, (turn.group, turn.sender)
        ahead = [slowest[line] for line in lines if line in slowest]
        if earlier := next((each.entry for each in ahead if each.done_at > turn.done_at), None):
            yield f"{turn.entry.id} before {earlier.id} in {turn.group} (sent after {earlier.during})"
        for line in lines if turn.entry.confirmed else lines[1:]:
            slowest[line] = max(slowest.get(line, turn), turn, key=lambda each: each.done_at)
