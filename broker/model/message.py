"""A message as its sender gave it."""

import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from broker.model.declaration import Declaration
from broker.model.destination import Destination
from broker.model.schedule import Schedule, SchedulerRequest

DEFAULT_PRIORITY = 4
HIGHEST_PRIORITY = 9
LATEST_TIME = 2**53 - 1  # This is the largest whole number that Lua holds exactly.
USER_HEADER = "JMSXUserID"
GROUP_HEADER = "JMSXGroupID"
REPLACE_HEADER = "replace-id"
# In a plain queue that collects several topics, this names the topic of a message that has a key.
KEY_TOPIC_HEADER = "replace-id-topic"
LOSS_HEADER = "body-lost"  # It says why a message has come without its body.
_ZEROS, _DEFAULT_PRIORITIES = itertools.repeat(0), itertools.repeat(DEFAULT_PRIORITY)


class Flag:
    """The bits of an envelope's `flags`, which spare the broker from reading a stored message's headers."""

    DAMAGED = 1  # The body is lost, or is an item that began like an envelope and was not one.
    GROUPED = 2  # The message has a JMSXGroupID.
    CLOSES_GROUP = 4  # Its JMSXGroupSeq is negative, which ends its group.
    MAP = 8  # The body is a JMS map in XML, which a subscriber may ask to have as JSON.
    DEAD = 16  # The broker dead-lettered it, so its origin can be believed.
    SUSPECT = 32  # Its first header line is a record of crashes.
    # Redis has to keep track of a message with either of the last two, and one comparison finds both.
    REPLACEABLE = 64  # It has a replace-id.
    STUB = 128  # Its body is in the page store, and a `Reference` stands in its place.


@dataclass(slots=True)
class Message:
    """A message before it is packed into an envelope, with the sender's wishes for how to send it."""

    headers: dict[str, str]  # These are passed on to consumers as they are.
    body: bytes = b""
    priority: int = DEFAULT_PRIORITY
    expires: int = 0  # ms since 1970, or 0 for never
    flags: int = 0
    # The remaining fields say how to send the message, and are not stored.
    schedule: Schedule | None = None
    job_id: str = ""  # This is set if the message is a later turn of a scheduled job.
    replaces: bool = True  # If this is false, whatever waits under the message's key stays.
    retain: bool = False
    broadcast: bool = False
    dedupe_id: str = ""
    cancel_id: str = ""  # If this is set, nothing is stored, and what has this replace-id is removed.
    wants_id: bool = False  # The RECEIPT is to give the message's id.
    declaration: Declaration | None = None  # This says what the message's queues are to be.
    request: SchedulerRequest | None = None  # If this is set, the message goes nowhere.
    reply_to: tuple[Destination, ...] = ()  # This is set if the broker itself is to reply.


@dataclass(slots=True)
class Series:
    """Messages for one destination, which are to be stored at once.

    It is the quick form of `Message`, for frames that came in a row. Each list has an item for each message.
    """

    shared: bytes  # Each message has these header lines, and then its own.
    lines: list[bytes]
    bodies: list[bytes]
    # Most series have none of these, and leave them as they are here.
    flags: Iterable[int] = _ZEROS
    priorities: Iterable[int] = _DEFAULT_PRIORITIES
    expiries: Iterable[int] = _ZEROS
    dedupe_ids: list[str] | None = None  # A message that has none has "".
    declaration: Declaration | None = None
    wants_ids: bool = False  # Each RECEIPT is to give its message's id.
    has_timestamps: bool = False  # They are among the lines.
    is_ordinary: bool = True  # No message has flags or an expiry.
    is_volatile: bool = False  # No message is persistent, in a transaction, or has a receipt or dedupe-id.

    def singles(self) -> Iterator["Series"]:
        """Yields a series for each message."""
        columns = self.lines, self.bodies, self.flags, self.priorities, self.expiries
        for index, (lines, body, flags, priority, expires) in enumerate(zip(*columns, strict=False)):
            single = Series(self.shared, [lines], [body])
            single.flags, single.priorities, single.expiries = [flags], [priority], [expires]
            single.has_timestamps, single.is_ordinary = self.has_timestamps, not (flags or expires)
            single.declaration, single.wants_ids = self.declaration, self.wants_ids
            if self.dedupe_ids and self.dedupe_ids[index]:
                single.dedupe_ids = [self.dedupe_ids[index]]
            yield single


def flags_for(headers: dict[str, str]) -> int:
    """Returns the flags that a message with these headers needs for its group and its replace-id.

    JMSXGroupSeq, if it is there, must be a number with no spaces around it.
    """
    flags = Flag.REPLACEABLE if headers.get(REPLACE_HEADER) else 0
    if headers.get(GROUP_HEADER):
        flags |= Flag.GROUPED | (Flag.CLOSES_GROUP if headers.get("JMSXGroupSeq", "").startswith("-") else 0)
    return flags


def damage_flag(headers: dict[str, str], body_size: int) -> int:
    """Returns the flag that keeps a copy of a message whose body was lost from reaching a worker."""
    return Flag.DAMAGED if LOSS_HEADER in headers and not body_size else 0


def now_ms() -> int:
    return time.time_ns() // 1_000_000
