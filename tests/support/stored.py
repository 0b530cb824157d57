"""What Redis holds for a queue, read the way an operator would."""

from broker.model import envelope


def key(role, queue):
    return f"hb:{role}:{{{queue.removeprefix('/queue/')}}}"


def text(item):
    """The body of a stored message, or of a native producer's item."""
    return (envelope.unpack(item).body() if item.startswith(b"\x89HOOF") else item).decode()


class Stored:
    """Lists are given oldest first, with each item passed through `read`."""

    def __init__(self, client, read=text):
        self._client = client
        self._read = read

    def _list(self, name):
        # A blank stands in for a message that was settled out of order.
        return [self._read(item) for item in reversed(self._client.lrange(name, 0, -1)) if item]

    def ready(self, queue):
        return self._list(key("queue", queue))

    def pending(self, queue):
        """Every pending list that holds something, sorted."""
        names = set(self._client.scan_iter(f"{key('pending', queue)}:*", count=1000))
        return sorted(filter(None, map(self._list, names)))

    def leases(self):
        return {lease.decode() for lease in self._client.hkeys("hb:nodes")}

    def beats(self):
        return {lease.decode(): int(beat) for lease, beat in self._client.hgetall("hb:nodes").items()}
