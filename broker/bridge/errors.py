"""What can go wrong with a move. The texts may hold another broker's words, but never a password."""


class MoveError(Exception):
    """A move cannot go on for now. Whatever the target has not confirmed is still at the source."""


class BrokerError(MoveError):
    """A broker sent an ERROR frame."""


class ConnectionLost(MoveError):
    """A broker closed the connection, or the network broke it."""


class Refused(MoveError):
    """The target was reached, and turned a message down."""
