"""What a node and its exporter say to each other, on a socket pair that nobody else has.

The exporter first sends a `Report` of its start, and then one for each list of events that it is sent.
"""

import pickle
import struct
from typing import NamedTuple

from broker.model.events import Event

LENGTH = struct.Struct(">I")  # It comes before each pickle.


class Report(NamedTuple):
    trouble: str = ""  # This says why the exporter cannot start, or why spans were lost.
    warnings: tuple[str, ...] = ()  # The SDK has these doubts about its variables.
    sent: int = 0  # spans
    lost: int = 0  # spans
    forgotten: int = 0  # deliveries


def packed(content: Report | list[Event]) -> bytes:
    data = pickle.dumps(content)
    return LENGTH.pack(len(data)) + data
