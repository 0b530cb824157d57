"""The `[[queues]]` tables, and the policy that they add up to for a destination."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import Field, field_validator

from broker.config.table import AnyCase, Table
from broker.model.destination import Destination, Kind
from broker.model.pattern import THE_REST, GlobPattern
from broker.model.retry import RetryRule
from broker.model.units import Count, Duration, Size

SHARED_DEAD_LETTERS = "ActiveMQ.DLQ"
_OWN_NAME = "<name>"


class PolicyTable(Table):
    match: str

    redelivery_delay: Duration = 1
    backoff: float = Field(2, ge=1, le=100)
    max_redelivery_delay: Duration = 60
    max_redeliveries: int = Field(6, ge=-1, strict=True)
    max_deliveries: Count = 0
    dead_letter_queue: str = SHARED_DEAD_LETTERS
    expired: Annotated[Literal["dead-letter", "drop"], AnyCase] = "dead-letter"
    priority: bool = False

    max_lag: Size = 64 * 2**20
    on_lag: Annotated[Literal["close", "drop-oldest"], AnyCase] = "close"

    @field_validator("match")
    @classmethod
    def _check_match(cls, pattern: str) -> str:
        if not pattern.startswith("/"):
            pattern = f"/queue/{pattern}"
        if not re.fullmatch(r"/(queue|topic)/[^,]+", pattern):
            raise ValueError('write one pattern, such as "/queue/orders.>" or "/topic/prices.*"')
        return pattern

    @field_validator("dead_letter_queue")
    @classmethod
    def _check_dead_letter_queue(cls, name: str) -> str:
        name = name.removeprefix("/queue/")
        if not re.fullmatch(r"[^/,*>{}\x00-\x1f][^,*>{}\x00-\x1f]*", name.replace(_OWN_NAME, "x", 1)):
            raise ValueError(f'name one queue, such as "{SHARED_DEAD_LETTERS}" or "DLQ.{_OWN_NAME}"')
        return name

    def applies_to(self, destination: Destination) -> bool:
        return GlobPattern(Destination.at(self.match[1:])).matches(destination)

    @property
    def precision(self) -> tuple[int, bool]:
        return len(re.sub(r"\.?[*>]", "", self.match)), THE_REST not in self.match


@dataclass(frozen=True, slots=True)
class Policy:
    retry: RetryRule
    max_deliveries: int  # 0 for no limit
    expired_go_to: Destination | None
    priority: bool
    max_lag: int
    drops_when_lagging: bool


class Policies:
    def __init__(self, tables: tuple[PolicyTable, ...]) -> None:
        # Later tables override earlier ones: the most precise, and among equals the first in the file.
        self._tables = sorted(tables, key=lambda table: table.precision, reverse=True)[::-1]
        names = {SHARED_DEAD_LETTERS, *(table.dead_letter_queue for table in tables)}
        self._dead_letter_names = re.compile("|".join(re.escape(n).replace(_OWN_NAME, ".+") for n in names))
        self._topics: dict[Destination, Destination] = {}
        self.of = lru_cache(maxsize=4096)(self._resolve)

    def follow_topic(self, durable: Destination, topic: Destination | None) -> None:
        """A durable subscription's queue has the policy of its topic."""
        if topic:
            self._topics[durable] = topic
        else:
            self._topics.pop(durable, None)
        self.of.cache_clear()

    def _resolve(self, destination: Destination) -> Policy:
        subject = self._topics.get(destination, destination)
        table = PolicyTable.model_construct(match="")
        for override in self._tables:
            if override.applies_to(subject):
                table = table.model_copy(update=override.model_dump(exclude_unset=True))
        dead_letters: Destination | None = None
        if not (destination.kind is Kind.QUEUE and self._dead_letter_names.fullmatch(destination.name)):
            dead_letters = Destination(Kind.QUEUE, table.dead_letter_queue.replace(_OWN_NAME, subject.name))
        keeps_expired = table.expired == "dead-letter" and destination.kind is not Kind.TEMP_QUEUE
        return Policy(
            retry=RetryRule(
                first_delay_ms=round(table.redelivery_delay * 1000),
                longest_delay_ms=round(table.max_redelivery_delay * 1000),
                backoff=table.backoff,
                max_redeliveries=table.max_redeliveries,
                dead_letters=dead_letters,
            ),
            max_deliveries=table.max_deliveries,
            expired_go_to=dead_letters if keeps_expired else None,
            priority=table.priority,
            max_lag=table.max_lag,
            drops_when_lagging=table.on_lag == "drop-oldest",
        )
