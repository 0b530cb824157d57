"""Which destinations refuse a SEND that does not fit. Redis refuses a run whole, so these take no runs."""

from functools import lru_cache

from broker.config import Policies
from broker.delivery.publishing.bindings import Bindings
from broker.model.destination import Destination

# Other nodes may delete queues unseen, so past this many all are forgotten. Redis names those in use again.
_MOST_DECLARED = 100_000


class Caps:
    def __init__(self, policies: Policies, bindings: Bindings) -> None:
        self.rejects = lru_cache(maxsize=1024)(self._rejects)
        self._policies = policies
        self._bindings = bindings
        self._declared: set[Destination] = set()  # to reject, by clients, as far as this node has heard

    def note_declared(self, queue: Destination, *, rejects: bool) -> bool:
        """Returns whether that is news."""
        if rejects == (queue in self._declared):
            return False
        if len(self._declared) >= _MOST_DECLARED:
            self._declared.clear()
        (self._declared.add if rejects else self._declared.discard)(queue)
        return True

    def _rejects(self, destination: Destination) -> bool:
        """One full queue refuses a SEND for the whole of a topic that it is bound to."""
        bound = self._bindings.queues_of(destination) if destination.kind.is_topic else []
        return any(
            each in self._declared or self._policies.of(each).overflow == "reject"
            for each in (destination, *bound)
        )
