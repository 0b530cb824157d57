"""Keeps one address that has no password from taking all of a node's connections."""

from collections.abc import Callable, Hashable


class Strangers:
    """The connections that have not logged in. When room runs out, the address that has most loses one."""

    def __init__(self) -> None:
        self._address_of: dict[Hashable, str] = {}
        self._by_address: dict[str, dict[Hashable, Callable[[], object]]] = {}  # oldest first

    def add(self, connection: Hashable, address: str, close: Callable[[], object]) -> None:
        self.discard(connection)
        self._address_of[connection] = address
        self._by_address.setdefault(address, {})[connection] = close

    def discard(self, connection: Hashable) -> None:
        if (address := self._address_of.pop(connection, None)) is not None:
            del self._by_address[address][connection]
            if not self._by_address[address]:
                del self._by_address[address]

    def make_room(self) -> bool:
        """Returns False if no address has more than one."""
        crowd = max(self._by_address.values(), key=len, default={})
        if len(crowd) < 2:
            return False
        oldest, close = next(iter(crowd.items()))
        self.discard(oldest)
        close()
        return True
