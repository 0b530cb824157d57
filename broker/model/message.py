"""A message as its sender gave it."""

import time
from dataclasses import dataclass

DEFAULT_PRIORITY = 4
HIGHEST_PRIORITY = 9


@dataclass(slots=True)
class Message:
    headers: dict[str, str]  # those that are passed on to consumers as they are
    body: bytes = b""
    priority: int = DEFAULT_PRIORITY
    expires: int = 0  # ms since 1970, or 0 for never


def now_ms() -> int:
    return time.time_ns() // 1_000_000
