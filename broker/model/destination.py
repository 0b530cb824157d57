"""Where a message goes."""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    QUEUE = "queue"


class Destination(NamedTuple):
    kind: Kind
    name: str

    def __str__(self) -> str:
        return f"/{self.kind}/{self.name}"
