"""What is wrong with a store that still works, for the log, the health checks and the metrics."""

import math

import structlog

from broker.store.memory import ROOMY

log = structlog.get_logger()

_MOST_UNCHECKED = 2**20


class Health:
    """Holds the store's warnings, and how many more bytes may be sent before disk or memory is checked."""

    def __init__(self) -> None:
        self.warnings: dict[str, str] = {}  # Each trouble has a short name, and a fixed sentence.
        self.unready = ""  # If this is set, clients had better use another node, and it says why.
        self.no_room = ""  # If this is set, SENDs are refused with it, and all else goes on.
        self.bytes_sent = 0  # This is the size of the messages in all the batches that have ended.
        self.bytes_allowed = math.inf  # That may go so high before the disk is looked at again.
        self.room_for_pages = math.inf  # This is in bytes, if they share the private Redis's disk.
        self.bytes_unchecked = 0.0  # It may go so high before a batch has to look at Redis's memory.

    def note_memory(self, used: int, limit: int) -> None:
        """Sets how much may be sent before a batch looks at the memory again.

        Other nodes are sending too, so this one counts on only a share of the room that it knows of.
        """
        room = (ROOMY * limit - used) / 8 if limit else math.inf
        self.bytes_unchecked = self.bytes_sent + min(room, _MOST_UNCHECKED)

    def note_written_beside_redis(self, size: int) -> None:
        """Counts bytes that have taken room on the disk, and none in Redis's memory."""
        self.bytes_sent += size
        self.bytes_unchecked += size

    def warn(self, name: str, sentence: str) -> None:
        """Notes a trouble. It is logged once, however often it is noted. Anyone may read the sentence."""
        if self.warnings.get(name) != sentence:
            self.warnings[name] = sentence
            log.warning(sentence, warning=name)

    def note(self, name: str, sentence: str, *, applies: bool) -> None:
        """Warns of a trouble for as long as it applies."""
        if applies:
            self.warn(name, sentence)
        else:
            self.clear(name)

    def clear(self, name: str) -> None:
        if self.warnings.pop(name, None):
            log.info("a warning has ended", warning=name)
