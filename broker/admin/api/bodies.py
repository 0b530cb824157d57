"""Defines the JSON that requests carry, and the answers that are not views.

The names and docstrings of these classes appear in the OpenAPI document.
"""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from broker.admin.operations.browsing import Filter
from broker.admin.operations.records import first_problem
from broker.admin.web import Request
from broker.model.errors import ClientError
from broker.model.text import unmarked
from broker.store import State

ZONE = "The zone of times that have no offset, such as `Europe/Paris`. The default is UTC."
ANY_SPACING = "In JSON, `contains` ignores the white space around brackets, commas and colons."
EXTENT = "As a count gave it. Messages that have come since are left alone."


class Body(BaseModel):
    """The base of every request's JSON body."""

    # Unknown fields are refused, since a misspelt "selector" that was ignored would choose every message.
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    @classmethod
    def of(cls, request: Request) -> Self:
        """Reads and checks a request's body. Raises ClientError, which names the first problem."""
        if request.query:
            raise ClientError("this takes its arguments as a JSON body, not in the query")
        try:
            return cls.model_validate_json(unmarked(request.body) or b"{}")
        except ValidationError as invalid:
            raise ClientError(first_problem(invalid)) from None


class Choice(Body):
    """Chooses the messages that a change takes. With no field, it chooses every message."""

    id: str = Field("", min_length=1, description="A message's handle, or its id if no copy shares it.")
    selector: str = ""
    contains: str = Field("", description="A text in the body, letter for letter.")
    any_spacing: bool = Field(False, description=ANY_SPACING)
    origin: str | None = Field(None, description="Of dead letters, as their group has it.")
    reason: str | None = Field(None, description="Likewise.")
    extent: str = Field("", min_length=1, description=EXTENT)

    @property
    def filter(self) -> Filter:
        any_spacing = self.any_spacing and bool(self.contains)
        return Filter(self.selector, self.contains, 0, self.origin, self.reason, any_spacing=any_spacing)


class Releasing(Body):
    """Chooses the consumers whose messages are requeued.

    With neither field, it chooses all of the queue's.
    """

    id: str = Field("", min_length=1, description="The handle or id of a message that the consumer holds.")
    connection: str = Field("", min_length=1)


class Trimming(Body):
    """Says which of a stream's oldest entries to drop."""

    keep: int | None = Field(None, ge=0, le=2**53, description="How many of the newest entries stay.")
    before: str = Field("", description="An entry id or a time, in place of `keep`.")
    zone: str = Field("", description=ZONE)


class Rewinding(Body):
    """Says where in its stream a group is to read on from."""

    to: str = Field(description="`first`, `last`, `next`, an entry id or a time.")
    zone: str = Field("", description=ZONE)


class Removal(Choice):
    """Chooses the ready or delayed messages to drop."""

    state: Literal[State.READY, State.DELAYED] | None = Field(None, description="The default is both.")


class Transfer(Choice):
    """Chooses the ready messages to move, and says where to."""

    to: str


class Correcting(Body):
    """Names a dead letter, and says what is to change in it."""

    id: str = Field(min_length=1, description="Its handle, or its id if no copy shares it.")
    body: str | None = Field(None, description="The default leaves the body as it is.")
    encoding: Literal["text", "base64"] = "text"
    headers: dict[str, str | None] = Field(
        default_factory=dict, description="Those to set, or with null to remove. The others stay."
    )


class Subscribing(Body):
    """Describes a durable subscription to create."""

    client_id: str = Field(min_length=1)
    name: str = Field(min_length=1, description="As in `activemq.subscriptionName`.")
    topic: str = Field(description="As a SUBSCRIBE's `destination`.")
    selector: str = Field("", description="Exactly as its client will write it, or that starts it afresh.")
    owner: str = Field("", description="The default is the first user to resume it.")


class Sending(Body):
    destination: str
    body: str = ""
    encoding: Literal["text", "base64"] = "text"
    headers: dict[str, str] = Field(default_factory=dict, description="As on a SEND frame.")


class Cancelling(Body):
    destination: str
    key: str = Field(description="The replace-id of the message or job.")


class Receiving(Body):
    destination: str
    wait: float = Field(1, ge=0, le=60, description="Seconds to wait for a message.")
    hold: float = Field(30, gt=0, le=3600, description="Seconds until it is requeued, if not settled.")
    headers: dict[str, str] = Field(default_factory=dict, description="As on a SUBSCRIBE frame.")


class Verdict(Body):
    """Names a held message to ACK or NACK, by the token that it was received with."""

    token: str
    requeue: bool = Field(True, description="If false, a NACK dead-letters the message at once.")


@dataclass(frozen=True, slots=True)
class Count:
    count: int


@dataclass(frozen=True, slots=True)
class Corrected:
    to: str  # This is the address of the queue that the message has gone back to.


@dataclass(frozen=True, slots=True)
class Sent:
    id: str | None  # A repeat of a dedupe-id has none, since it was not stored.
    receipt: dict[str, str]  # These are the headers that the RECEIPT adds, such as the mark of a duplicate.


@dataclass(frozen=True, slots=True)
class Cancelled:
    cancelled: bool  # Something was waiting under the key, and has been removed.
    held: bool  # A consumer holds a message with the key. It will not be delivered again.


@dataclass(frozen=True, slots=True)
class Received:
    """A message that is held until its token is ACKed or NACKed, or its hold ends."""

    token: str
    id: str
    headers: dict[str, str]
    body: str
    encoding: str
