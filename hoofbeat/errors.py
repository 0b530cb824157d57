"""The exceptions that the client raises, and the two that a handler raises to say what becomes of its job."""

from datetime import timedelta

from hoofbeat.message import milliseconds


class Error(Exception):
    """The base of the client's errors."""

    confirmed = 0  # The broker had confirmed this many messages of the call that failed.


class Refused(Error):
    """The broker has said no, and would say so again. `code` is that of its ERROR, if it gave one."""

    def __init__(self, reason: str, code: str | None = None) -> None:
        super().__init__(reason)
        self.code = code


class Unconfirmed(Error):
    """Time ran out before a RECEIPT came, so the message may or may not be stored."""

    dedupe_id: str | None = None  # Sending the message again under this id does not store it twice.


class NoReply(Error):
    """A request was stored, but its reply did not come."""


class Lost(Error):
    """A connection has ended, or could not be made, and another may work. Callers never see this."""


class Retry(Exception):
    """A handler raises this to have its job delivered again after a wait, which is in seconds."""

    def __init__(self, after: float | timedelta) -> None:
        super().__init__(after)
        self.after_ms = milliseconds(after)


class GiveUp(Exception):
    """A handler raises this to have its job dead-lettered with no more retries."""
