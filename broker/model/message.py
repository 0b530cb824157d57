"""A message as its sender gave it."""

import time
from dataclasses import dataclass

from broker.model.declaration import Declaration
from broker.model.destination import Destination
from broker.model.schedule import Schedule

DEFAULT_PRIORITY = 4
HIGHEST_PRIORITY = 9
LATEST_TIME = 2**53 - 1  # what Lua can hold exactly
USER_HEADER = "JMSXUserID"
GROUP_HEADER = "JMSXGroupID"
REPLACE_HEADER = "replace-id"


class Flag:
    """Bits that spare the broker from reading a stored message's headers."""

    DAMAGED = 1  # the body is an item that began like an envelope and was not one
    GROUPED = 2
    CLOSES_GROUP = 4
    MAP = 8  # the body is a JMS map in XML, which a subscriber may ask to have as JSON
    DEAD = 16  # the broker dead-lettered it, so its origin can be believed
    SUSPECT = 32  # its first header line is a record of crashes
    REPLACEABLE = 64  # It is the highest, so that a comparison finds it.


@dataclass(slots=True)
class Message:
    headers: dict[str, str]  # those that are passed on to consumers as they are
    body: bytes = b""
    priority: int = DEFAULT_PRIORITY
    expires: int = 0  # ms since 1970, or 0 for never
    flags: int = 0
    # These say how to send it, and are not stored.
    schedule: Schedule | None = None
    job_id: str = ""  # if it is a later turn of a scheduled job
    retain: bool = False
    broadcast: bool = False
    dedupe_id: str = ""
    declaration: Declaration | None = None  # for its queues
    reply_to: tuple[Destination, ...] = ()  # if the broker itself is to reply


def flags_for(headers: dict[str, str]) -> int:
    """For headers whose JMSXGroupSeq, if they have one, is a number without padding."""
    flags = Flag.REPLACEABLE if headers.get(REPLACE_HEADER) else 0
    if headers.get(GROUP_HEADER):
        flags |= Flag.GROUPED | (Flag.CLOSES_GROUP if headers.get("JMSXGroupSeq", "").startswith("-") else 0)
    return flags


def now_ms() -> int:
    return time.time_ns() // 1_000_000
