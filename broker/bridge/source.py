"""Finds out which kind of broker a peer is, and knows how a backlog is asked for there."""

import contextlib
import hashlib
import re
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from broker.bridge.errors import BrokerError, MoveError
from broker.bridge.link import Address, Link
from broker.model.destination import Destination, Kind
from broker.model.flow import OWN_PREFIX
from broker.model.message import GROUP_HEADER
from frames import Frame

BATCH = 500  # At most this many of a backlog's messages are at the target and not yet acknowledged.
_LOCK_WAIT = 10  # seconds for the source to notice that an earlier run has died
_PROBE_WAIT = 2  # seconds for a message to come back through a lock that is free
_TRIAL_WAIT = 10  # seconds for the source to end a browse of nothing
# Artemis is given a window of this many bytes, since messages that we leave would soon fill its default of 10
# KB.
_ARTEMIS_WINDOW = 2**24
_LONGEST_HOLD_MS = 7 * 86_400_000


class Product(StrEnum):
    """The kinds of broker that messages can be moved from and to."""

    ACTIVEMQ = "ActiveMQ"
    RABBITMQ = "RabbitMQ"
    ARTEMIS = "Artemis"
    HOOFBEAT = "Hoofbeat"

    @staticmethod
    def of(server: str) -> "Product | None":
        """Reads CONNECTED's `server` header.

        Hoofbeat and Artemis are tried first, since their headers contain the names of others.
        """
        products = Product.HOOFBEAT, Product.ARTEMIS, Product.ACTIVEMQ, Product.RABBITMQ
        return next((each for each in products if each.lower() in server.lower()), None)

    @property
    def can_browse(self) -> bool:
        """Whether it can show messages without handing them out, and list its queues by advisories."""
        return self in (Product.ACTIVEMQ, Product.HOOFBEAT)

    @property
    def has_lasting_ids(self) -> bool:
        """Whether an id tells a message from all others, even when it is redelivered.

        RabbitMQ numbers each delivery afresh, and a Hoofbeat's copies of a message share its id.
        """
        return self in (Product.ACTIVEMQ, Product.ARTEMIS)

    def lasting_id(self, message: Frame) -> str:
        """Returns the part of a message's id that lasts. Artemis puts the consumer's number before it."""
        message_id = message.headers["message-id"]
        return message_id.rpartition(",")[2] if self is Product.ARTEMIS else message_id


@dataclass(frozen=True, slots=True)
class Durable:
    """Names a durable subscription at the source."""

    client_id: str
    name: str
    selector: str


@dataclass(frozen=True, slots=True)
class Backlog:
    """A queue or durable subscription at the source."""

    destination: str  # The destination is as the source spells it.
    target: str  # Its messages go to this address at the target.
    durable: Durable | None = None

    def __str__(self) -> str:
        return f"{self.destination} for {self.durable.name}" if self.durable else self.destination

    @property
    def own_name(self) -> str:
        """The name of what a move keeps at the source about this backlog, the same in every run."""
        return OWN_PREFIX + hashlib.sha256(f"{self.destination} {self.durable}".encode()).hexdigest()[:24]


@dataclass(frozen=True, slots=True)
class Peer:
    """A broker that messages are moved from or to."""

    address: Address
    product: Product

    @staticmethod
    def identify(
        address: Address, named: Product | None, option: str, check: Callable[[str], None]
    ) -> "Peer":
        """Finds out which kind of broker this is. `named` is what the user has said, by `option`.

        Addresses cannot show that two brokers are one, but finding one connection at both does. So `check`
        is called with the client id of a connection that is open here.
        """
        client_id = OWN_PREFIX + uuid.uuid4().hex
        with Link(address, client_id) as link:
            check(client_id)
            product = Product.of(link.server)
            if product and named not in (product, None):
                raise MoveError(f"{address} says that it is {product}, not {named}")
            if product:
                return Peer(address, product)
            if not named:
                calls_itself = f"calls itself '{link.server}'" if link.server else "gives no name"
                raise MoveError(f"{address} {calls_itself}; say which broker it is with {option}")
            if named.can_browse and not _is_seen_to_browse(link):
                raise MoveError(f"{address} cannot browse, so it is not {named}")
            return Peer(address, named)

    def spell_as_target(self, destination: Destination, typed: str) -> str:
        """Returns the address to which a `Sender` sends. `typed` is how the user wrote it."""
        return typed if self.product is Product.ARTEMIS else str(destination)

    def spell(self, queue: Destination, typed: str) -> str:
        """Returns a destination's name as this source wants it. `typed` is how the user wrote it."""
        if self.product is Product.ARTEMIS:  # Its prefixes, if any, are whatever its acceptor was given.
            return re.sub(r"^(queue|topic)://", "", typed)
        # RabbitMQ's /queue/ would declare the queue, and fail if that has arguments.
        if self.product is Product.RABBITMQ and queue.kind is Kind.QUEUE:
            return f"/amq/queue/{queue.name.replace('/', '%2F')}"
        return str(queue)

    def target_of(self, queue: Destination, typed: str) -> str:
        """Returns the address here of what clients read, if they spell a queue as the user has.

        The queues of an anycast address of Artemis's are one queue here, and each of a multicast address has
        its whole name.
        """
        address, _, own = queue.name.partition("::")
        if not (self.product is Product.ARTEMIS and address and own):
            return str(queue)
        is_anycast = typed.startswith("/queue/") or typed == f"{address}::{address}"
        return f"/queue/{address}" if is_anycast else queue.name

    @contextlib.contextmanager
    def lock(self, name: str, client_id: str = "") -> Iterator[Link]:
        """Gives a connection that only one run at a time can have under this name.

        By the time that it is given, whatever an earlier run held has been requeued.
        """
        deadline = time.monotonic() + _LOCK_WAIT
        while True:
            with contextlib.ExitStack() as stack:
                try:
                    link = stack.enter_context(Link(self.address, client_id or name))
                    if self.product is Product.RABBITMQ:  # It takes no notice of client ids.
                        queue = {"exclusive": "true", "durable": "false", "x-queue-type": "classic"}
                        link.subscribe({"id": "lock", "destination": f"/queue/{name}.lock", **queue})
                    elif self.product is Product.ARTEMIS:  # Nor does it, and it has no exclusive queues.
                        _own_the_group(link, f"{name}.lock")
                except BrokerError as error:
                    if not is_in_use(error):
                        raise
                    if time.monotonic() > deadline:
                        is_client = (
                            client_id
                            and not client_id.startswith(OWN_PREFIX)
                            and self.product is not Product.ARTEMIS
                        )
                        holder = (
                            "the subscription's own client"
                            if is_client
                            else "a bridge or another `hoofbeat migrate`"
                        )
                        raise MoveError(f"{holder} is at work there; {error}") from None
                else:
                    yield link
                    return
            time.sleep(0.2)

    def subscription(self, backlog: Backlog) -> dict[str, str]:
        """Returns the headers of the SUBSCRIBE that takes a backlog's messages."""
        headers = {"destination": backlog.destination}
        if (durable := backlog.durable) and self.product is Product.RABBITMQ:
            headers |= {"durable": "true", "auto-delete": "false", "x-queue-name": durable.client_id}
        elif durable:
            headers["activemq.subscriptionName"] = durable.name
            if durable.selector:
                headers["selector"] = durable.selector
        match self.product:
            case Product.ACTIVEMQ:
                # It puts requeued messages behind any that were requeued before and still wait. So the order
                # survives a kill only if we hold all of those, which takes the largest prefetch, at once.
                return headers | {"activemq.prefetchSize": "32766", "activemq.dispatchAsync": "true"}
            case Product.ARTEMIS:
                if "::" not in backlog.destination:
                    headers["subscription-type"] = "MULTICAST" if durable else "ANYCAST"
                return headers | {"consumer-window-size": str(_ARTEMIS_WINDOW)}
            case Product.HOOFBEAT:  # A batch is held for as long as the target is away.
                headers |= {"ack-timeout": str(_LONGEST_HOLD_MS), "keep-backlog": "true"}
        return headers | {"prefetch-count": str(2 * BATCH)}


def is_in_use(error: BrokerError) -> bool:
    """Returns whether a broker has refused something because another connection has it."""
    return bool(re.search("already connected|in use|locked", str(error), re.IGNORECASE))


def _own_the_group(link: Link, queue: str) -> None:
    """Becomes the owner of a queue's one message group, or raises BrokerError if another connection is.

    A group stays with one consumer until that leaves, so only its owner gets a probe back. The subscription
    is in auto mode, so that the probes of those who were turned away do not pile up.
    """
    probe = uuid.uuid4().hex
    terms = {"destination": queue, "subscription-type": "ANYCAST", "consumer-window-size": "-1"}
    link.call("SUBSCRIBE", {"id": "lock", "ack": "auto", **terms})
    link.call(
        "SEND", {"destination": queue, "destination-type": "ANYCAST", GROUP_HEADER: "lock", "probe": probe}
    )
    while frame := link.take("lock", _PROBE_WAIT):
        if frame.headers.get("probe") == probe:
            return
    raise BrokerError(f"the queue {queue} is in use")


def _is_seen_to_browse(link: Link) -> bool:
    """Tries a browse on a temporary queue, where a source that took it for a consumer would do no harm."""
    try:
        link.subscribe({"id": "trial", "destination": "/temp-queue/trial", "browser": "true"})
    except BrokerError:
        return False
    return link.take("trial", _TRIAL_WAIT) is not None
