"""Gathers what a RECEIPT says of several SENDs, as that of a COMMIT does."""

from collections.abc import Callable

from broker.store import Withdrawn

Annotate = Callable[[int, dict[str, str]], None]  # It adds headers to the RECEIPT of the numbered frame.


class Ids:
    """Lists the ids of a transaction's messages, which they are given only when it is committed."""

    def __init__(self, annotate: Annotate, frame: int) -> None:
        self._annotate = annotate
        self._frame = frame
        self._ids: list[bytes] = []

    def add(self, ids: list[bytes]) -> None:
        self._ids += ids

    def report(self) -> None:
        if self._ids:
            self._annotate(self._frame, {"message-id": b",".join(self._ids).decode()})


class Cancels:
    """Counts the SENDs with a cancel-id that have removed something."""

    def __init__(self, annotate: Annotate, frame: int) -> None:
        self._annotate = annotate
        self._frame = frame
        self._successes: set[object] = set()

    def add(self) -> Callable[[Withdrawn], None]:
        """Notes one more such SEND. Returns the function to be told what it finds in each place."""

        def on_result(found: Withdrawn) -> None:
            if found.removed:
                self._successes.add(on_result)
            held = {"held": "true"} if found.held else {}
            self._annotate(self._frame, {"cancelled": str(len(self._successes)), **held})

        on_result(Withdrawn(removed=0, held=0))
        return on_result
