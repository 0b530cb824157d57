"""The failures that are explained to someone. Any other exception is a bug."""

INTERNAL_ERROR = "internal error; see the broker's log"  # all that a client is told of a bug

_QUOTED = 80


class ClientError(Exception):
    """Something a client asked for cannot be done. The text goes to it in an ERROR frame."""


class Refused(ClientError):
    """Redis turned it down, so none of it was done."""


class Unavailable(ClientError):
    """Redis cannot be reached, or did not answer. What was asked of it may or may not have been done."""


class BadLogin(ClientError):
    pass


class Forbidden(ClientError):
    """The user is known, and lacks the permission."""


class NotFound(ClientError):
    pass


class Conflict(ClientError):
    """It could be done, were the queue not full or in use."""


class StartupError(Exception):
    """The node cannot run. The text is one plain line for the operator."""


def quoted(text: str) -> str:
    """A user's text, made short and printable enough for an error message."""
    return repr(text if len(text) <= _QUOTED else text[:_QUOTED] + "...")
