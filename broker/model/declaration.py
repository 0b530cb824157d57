"""What clients ask a queue to be, and what Redis keeps of that."""

from typing import NamedTuple

from broker.model.destination import Destination
from broker.model.errors import ClientError


class Terms(NamedTuple):
    """The rules of a queue or stream that come from its use, and not from the config file.

    Durations are in ms. A term that is 0, False or None says nothing.
    """

    max_length: int = 0
    max_bytes: int = 0
    rejects: bool = False  # At a cap the queue refuses the new message, in place of dropping the oldest.
    ttl_ms: int = 0
    expire_after_ms: int = 0
    keep_ms: int = 0  # A stream keeps its entries for so long.
    has_priorities: bool = False
    auto_delete: bool = False  # The queue goes, with its messages, when its last consumer leaves.
    exclusive: bool = False  # While the connection that made the queue is subscribed, no other may be.
    # This is a queue, or an exchange's topic, or a wildcard for a whole exchange if letters keep their keys.
    dead_letters: Destination | None = None
    # An *alias* is a queue's name that stands for the stream of the same name.
    has_alias: bool = False  # This stream has an alias.
    is_alias: bool = False  # This name is an alias. The broker sets this term and the next; no client does.
    # Another queue has declared this one for its dead letters, and sent some.
    takes_dead_letters: bool = False

    @property
    def has_limits(self) -> bool:
        """Whether the terms can remove or refuse what others send."""
        return any(
            (self.max_length, self.max_bytes, self.rejects, self.ttl_ms, self.expire_after_ms, self.keep_ms)
        )

    def given(self) -> dict[str, object]:
        """Returns the terms that are set, by name."""
        return {name: term for name, term in zip(self._fields, self, strict=True) if term}

    def cover(self, asked: "Terms") -> bool:
        """Whether declaring the asked terms would change nothing."""
        return self == asked or all(own == term for own, term in zip(self, asked, strict=True) if term)


class Definition(NamedTuple):
    """The terms that a queue has gathered from its declarations, as Redis keeps them.

    They last as long as the queue, and their version changes with them.
    """

    version: str = ""  # It is empty for a queue that has no terms.
    terms: Terms = Terms()


class Declaration(NamedTuple):
    """What one SEND or SUBSCRIBE asks its queue or stream to be."""

    terms: Terms = Terms()
    collects: Destination | None = None  # The queue is to take copies of this topic.
    # If this is set, the frame named a queue and makes sense only if that name is an alias of a stream. If it
    # is not, the frame is refused with this error.
    unless_alias: ClientError | None = None

    @property
    def is_empty(self) -> bool:
        return self == _NOTHING


_NOTHING = Declaration()
