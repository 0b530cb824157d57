"""Shows a subscriber what is in a queue, and removes nothing."""

from collections.abc import AsyncIterator

from broker.delivery.crashes import confined
from broker.delivery.outlet import Outlet
from broker.delivery.subscription import Subscription
from broker.model.destination import Destination
from broker.model.errors import ClientError
from broker.model.pattern import Pattern
from broker.store.catalogue import Catalogue, State
from broker.store.envelope import Envelope
from broker.store.wire.link import REDIS_TROUBLE

# A browser in a client mode will ACK what it is shown. This names no delivery, so that is ignored.
BROWSED = "browsed"


async def browse(subscription: Subscription, catalogue: Catalogue, outlet: Outlet) -> None:
    options = subscription.options
    left = options.limit
    try:
        async for queue, envelopes in _slices(options.destinations, catalogue):
            await subscription.wait_for_credit()
            if not subscription.active:
                return
            shown = [message for message in envelopes if _is_wanted(subscription, message)][:left]
            tokens = [] if subscription.auto else [BROWSED] * len(shown)
            confined(outlet.fail, subscription.sink.deliver, queue, shown, tokens)
            outlet.flush()
            if left is not None and (left := left - len(shown)) == 0:
                break
    except (ClientError, *REDIS_TROUBLE) as trouble:
        outlet.fail(f"browsing was cut short: {trouble}")
    if subscription.active:
        subscription.sink.end_of_browsing()
        outlet.flush()


async def _slices(
    destinations: tuple[Destination, ...], catalogue: Catalogue
) -> AsyncIterator[tuple[Destination, list[Envelope]]]:
    for destination in destinations:
        async for queues in catalogue.matching(Pattern(destination)):
            for queue in queues:
                for state in (State.PENDING, State.READY):
                    async for page in catalogue.find(queue, state):
                        yield queue, [found.envelope for found in page]


def _is_wanted(subscription: Subscription, message: Envelope) -> bool:
    selector = subscription.selector
    return (
        message.is_sound()
        and message.enqueued >= subscription.options.since
        and not message.has_expired()
        and (not selector or selector(message.all_headers()))
    )
