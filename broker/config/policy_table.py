"""A `[[queues]]` table of the config file."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from broker.config.tables import AnyCase, Table
from broker.model import exchange
from broker.model.destination import SHARED_DEAD_LETTERS
from broker.model.pattern import THE_REST, GlobPattern
from broker.model.units import Count, Duration, Rate, Size, Whole

OWN_NAME = "<name>"
_QUEUE_NAME = re.compile(r"(?!/|\w+://)[^,*>{}\x00-\x1f]+")
_NOT_FOR_RAW = frozenset({"message_ttl", "priority", "max_deliveries", "group_prefetch"})
_NOT_FOR_STREAMS = frozenset({"max_bytes", "budget", "overflow", "expire_after", "format", "priority"})


def _trace_mode(value: object) -> str:
    """Reads the rule `trace`, which people also write as a switch."""
    word = str(value).strip().lower()
    return {"true": "all", "on": "all", "false": "off"}.get(word, word)


class PolicyTable(Table):
    """One `[[queues]]` table, which gives rules to the destinations that fit its `match`.

    policy.py merges all the tables that match a destination into its `Policy`. Durations are in seconds.
    """

    is_stored: ClassVar[bool] = False  # It is kept in Redis, and not in the config file.

    match: str

    redelivery_delay: Duration = 1
    backoff: float = Field(2, ge=1, le=100)
    max_redelivery_delay: Duration = 60
    max_redeliveries: Annotated[Whole, Field(ge=-1)] = 6
    max_deliveries: Count = 10
    dead_letter_queue: str = SHARED_DEAD_LETTERS
    dead_letter_exchange: str | None = None  # If it is set, the queue gets only what no bound queue takes.
    dead_letter_routing_key: Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")] | None = None
    expired: Annotated[Literal["dead-letter", "drop"], AnyCase] | None = None
    priority: bool = False
    ack_timeout: Duration = 0
    group_prefetch: Count = 0
    max_rate: Rate = 0
    max_pending: Count = 0
    format: Annotated[Literal["envelope", "raw"], AnyCase] = "envelope"

    max_length: Count = 0
    max_bytes: Size | None = None
    overflow: Annotated[Literal["reject", "drop-oldest", "dead-letter"], AnyCase] = "reject"
    budget: Size | None = None  # This caps the bytes in all the queues that match, taken together.
    max_message_size: Size | None = None
    message_ttl: Duration = 0
    expire_after: Duration = 0

    trace: Annotated[Literal["sampled", "all", "off"], BeforeValidator(_trace_mode)] = "sampled"

    max_lag: Size = 64 * 2**20
    on_lag: Annotated[Literal["close", "drop-oldest"], AnyCase] = "close"

    @field_validator("match")
    @classmethod
    def _check_match(cls, pattern: str) -> str:
        GlobPattern.parse(pattern)
        return pattern

    @field_validator("dead_letter_queue")
    @classmethod
    def _check_dead_letter_queue(cls, name: str) -> str:
        name = name.removeprefix("/queue/").removeprefix("queue://")
        if not _QUEUE_NAME.fullmatch(name.replace(OWN_NAME, "x", 1)):
            raise ValueError(f'name one queue, such as "{SHARED_DEAD_LETTERS}" or "DLQ.{OWN_NAME}"')
        return name

    @field_validator("dead_letter_exchange")
    @classmethod
    def _check_dead_letter_exchange(cls, name: str | None) -> str | None:
        name = (name or "").removeprefix("/exchange/")
        if not name:
            return None
        return name if name in exchange.BUILT_IN else exchange.check_name(name)

    @model_validator(mode="after")
    def _check_that_all_applies(self) -> Self:
        given = self.model_fields_set
        if self.match.startswith("/stream/") and (useless := sorted(given & _NOT_FOR_STREAMS)):
            raise ValueError(f"{useless[0]} does not apply to streams, which keep max_length and message_ttl")
        if self.format == "raw" and (useless := sorted(given & _NOT_FOR_RAW)):
            raise ValueError(f'{useless[0]} needs an envelope, so it does not go with format = "raw"')
        return self

    @property
    def pattern(self) -> GlobPattern:
        return GlobPattern.parse(self.match)

    @property
    def key(self) -> str:
        """The pattern in the one spelling by which two tables are known to have the same."""
        return str(self.pattern.destination)

    @property
    def precision(self) -> tuple[int, bool]:
        """Ranks the table among those that match one destination, where the highest wins.

        A pattern with more literal text is higher, and then one that has no `>`.
        """
        literal_text = re.sub(r"\.?[*>]", "", self.pattern.destination.name)
        return len(literal_text), THE_REST not in self.match

    @property
    def caps_by_name(self) -> bool:
        """Whether the table sets a cap, with a pattern that is more than wildcards."""
        return bool((self.max_length or self.max_bytes or self.max_message_size) and self.precision[0])


class StoredPolicyTable(PolicyTable):
    """A table that an operator has stored in Redis. See register.py."""

    is_stored: ClassVar[bool] = True
