"""Sends a copy of a message to each existing queue that matches a glob, a slice of the queues at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from broker.config import Policies
from broker.config.policy import Policy
from broker.model import envelope
from broker.model.destination import Destination
from broker.model.message import Flag, Message
from broker.model.pattern import Glob
from broker.store import Atomic, Dedupe, Offer, Once, Step, Store

_BYTES_AT_ONCE = 4 * 2**20


def has_glob(destinations: Sequence[Destination]) -> bool:
    return not all(Glob(each.name).is_literal for each in destinations)


def objection(policy: Policy, message: Message) -> str | None:
    """Returns why a destination with this policy cannot take the message, or None if it can."""
    if 0 < policy.max_message_size < len(message.body):
        return f"its body is over {policy.max_message_size} bytes (max_message_size)"
    if 0 < policy.max_bytes < len(message.body):
        return f"its body alone is over {policy.max_bytes} bytes (max_bytes)"
    if policy.raw and (message.expires or message.flags & (Flag.GROUPED | Flag.REPLACEABLE)):
        return 'format = "raw" keeps only bodies, so no expiry, group or replace-id'
    return None


@dataclass(slots=True)
class Broadcast:
    """Carries out one SEND to globs, and counts the queues that stored it, rejected it or had it already."""

    store: Store
    policies: Policies
    message: Message
    message_id: bytes
    dedupe: Dedupe | None
    may_write: Callable[[Destination], bool]
    stored: int = 0
    rejected: int = 0
    repeated: int = 0

    async def run(self, globs: Sequence[Destination], report: Callable[[dict[str, str]], None]) -> None:
        """Offers the message once to each matching queue that the user may write to.

        It then gives `report` the headers for the RECEIPT.
        """
        item = envelope.pack(self.message, self.message_id)
        everything = [Glob(each.name) for each in globs]
        done = [glob for glob in everything if glob.is_literal]  # The publisher has sent to those as usual.
        named = len(done)
        for glob in (glob for glob in everything if not glob.is_literal):
            async for queues in self.store.catalogue.queues(glob.prefix):
                fresh = (
                    queue for queue in queues if not any(earlier.matches(queue.name) for earlier in done)
                )
                await self._offer(
                    [queue for queue in fresh if glob.matches(queue.name) and self.may_write(queue)], item
                )
            done.append(glob)
        headers = {"matched": str(named + self.stored + self.rejected + self.repeated)}
        if self.rejected:
            headers["rejected"] = str(self.rejected)
        if self.repeated and not self.stored:
            headers["duplicate"] = "true"
        report(headers)

    async def _offer(self, queues: list[Destination], item: bytes) -> None:
        """Stores the message in each of the queues that takes it, and counts the outcomes."""
        able = [queue for queue in queues if not objection(self.policies.of(queue), self.message)]
        self.rejected += len(queues) - len(able)
        at_once = max(1, _BYTES_AT_ONCE // len(item))
        items = [item]  # The offers share one list, so that it travels once.
        for start in range(0, len(able), at_once):
            offers = [
                Offer(queue, items, replaces=self.message.replaces) for queue in able[start : start + at_once]
            ]
            await self.store.perform(Atomic(list(map(self._unless_repeated, offers))))
            self.stored += sum(offer.was_stored for offer in offers)
            self.rejected += sum(offer.was_full for offer in offers)

    def _unless_repeated(self, offer: Offer) -> Step:
        def note_repeat(frame: int) -> None:
            self.repeated += 1

        if not self.dedupe:
            return offer
        return Once(offer.place, self.dedupe._replace(on_repeat=note_repeat), [offer.frame], [offer])
