"""Lists the exchanges, changes those that are stored in Redis, and binds plain queues to them."""

import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from broker.admin.operations.listings import Listings
from broker.admin.operations.names import address_of, destinations
from broker.config import Register
from broker.config.register import EXCHANGE, Amendments, Key
from broker.model import exchange
from broker.model.dead_letter_route import UNROUTED_COUNTER
from broker.model.destination import EXCHANGES, Destination, Kind, virtual_topic_of
from broker.model.errors import ClientError, Conflict, NotFound, quoted
from broker.model.exchange import BUILT_IN, ExchangeType
from broker.model.pattern import Pattern
from broker.store import Route, calls


@dataclass(frozen=True, slots=True)
class BindingView:
    """One way by which a queue takes copies from an exchange."""

    queue: str  # This is its address.
    key: str
    takes_every_key: bool  # It was made while the exchange was a fanout.


@dataclass(frozen=True, slots=True)
class ExchangeView:
    """One exchange. One that is not defined is listed while it has bindings or unrouted letters."""

    name: str
    type: ExchangeType | None
    source: Literal["built-in", "config", "stored", "undefined"]
    bindings: list[BindingView]
    unrouted: int | None  # No queue took so many dead letters. It takes a grant on every key to see this.


async def unrouted_counts(listings: Listings) -> dict[str, int]:
    """Returns how many dead letters no queue has taken, for each exchange that has had any such."""
    return {
        counter.removeprefix(UNROUTED_COUNTER): total
        for counter, total in (await listings.broker.store.catalogue.past_totals()).items()
        if counter.startswith(UNROUTED_COUNTER)
    }


class Exchanges:
    """The operations on exchanges. Looking needs a monitor or a grant, and changing an admin."""

    def __init__(self, listings: Listings) -> None:
        self._listings = listings
        self._broker = listings.broker
        self._store = listings.broker.store

    async def all(self) -> list[ExchangeView]:
        bindings = defaultdict[str, list[BindingView]](list)
        bound = await self._listings.bound(Kind.QUEUE) | await self._listings.bound(Kind.DURABLE)
        for queue, routes in bound.items():
            for topic in sorted(route.pattern for route in routes):
                if topic.kind in EXCHANGES or topic.kind is Kind.TOPIC:
                    name, key = exchange.exchange_and_key(topic)
                    takes_all = topic.kind is Kind.EXCHANGE_FANOUT or name == exchange.FANOUT
                    bindings[name].append(BindingView(address_of(queue), key, takes_all))
        unrouted = await unrouted_counts(self._listings)
        types, views = {**BUILT_IN, **self._broker.bindings.exchanges}, []
        for name in sorted({*types, *bindings, *unrouted}):
            may_watch = self._listings.permissions.may_watch(exchange.every_key(name))
            if may_watch or bindings[name]:
                count = unrouted.get(name, 0) if may_watch else None
                views.append(
                    ExchangeView(name, types.get(name), self._source_of(name), bindings[name], count)
                )
        return views

    def _source_of(self, name: str) -> Literal["built-in", "config", "stored", "undefined"]:
        if name in BUILT_IN:
            return "built-in"
        if name in self._broker.file.exchanges:
            return "config"
        return "stored" if name in self._broker.bindings.exchanges else "undefined"

    def _check_not_in_file(self, name: str) -> None:
        if name in self._broker.file.exchanges:
            raise Conflict(
                f"the exchange {quoted(name)} is in the config file, and can be changed only there"
            )

    async def set(self, name: str, kind: ExchangeType) -> None:
        """Stores an exchange, or changes its type. Its bindings stay as they are."""

        async def decide(register: Register) -> Amendments:
            return {Key(EXCHANGE, name): json.dumps({"type": kind})}

        with self._listings.actor.doing("set-exchange", f"/exchange/{name}", type=kind):
            self._listings.permissions.check_admin()
            try:
                exchange.check_name(name)
            except ValueError as error:
                raise ClientError(str(error)) from None
            self._check_not_in_file(name)
            await self._store.registrar.amend(decide)

    async def remove(self, name: str) -> None:
        """Removes a stored exchange, so that clients cannot name it. Its queues and bindings stay."""

        async def decide(register: Register) -> Amendments:
            if (key := Key(EXCHANGE, name)) not in register.entries:
                self._check_not_in_file(name)
                raise NotFound(f"no exchange {quoted(name)} is stored")
            return {key: None}

        with self._listings.actor.doing("remove-exchange", f"/exchange/{name}"):
            self._listings.permissions.check_admin()
            await self._store.registrar.amend(decide)

    async def bind(self, name: str, source: str) -> None:
        """Has a plain queue take copies from an exchange or a topic. The queue is made if it is new."""
        self._listings.permissions.check_admin()
        queue, topic = await self._plain_queue(name), self._topic(source)
        with self._listings.actor.doing("bind", address_of(queue), source=str(topic)):
            if topic.kind is Kind.EXCHANGE:
                topic = exchange.binding_for(topic, self._broker.bindings.exchanges)
            await self._store.run(calls.bind(queue, [Route(topic)]))
            await self._store.peers.ask_all("bindings")  # Each node checks readers' grants by its own copy.

    async def unbind(self, name: str, source: str) -> None:
        """Removes one of a plain queue's bindings. The queue keeps its messages."""
        self._listings.permissions.check_admin()
        queue, topic = await self._plain_queue(name), self._topic(source)
        if topic.kind is Kind.EXCHANGE and exchange.exchange_and_key(topic)[0] == exchange.FANOUT:
            topic = exchange.binding_for(topic, {})
        with self._listings.actor.doing("unbind", address_of(queue), source=str(topic)):
            if topic == virtual_topic_of(queue):
                raise Conflict(
                    f"{quoted(str(queue))} collects that topic by its name; delete the queue instead"
                )
            topics = (await self._listings.bindings()).topics_of(queue)
            if not (found := [each for each in topics if str(each) == str(topic)]):
                raise NotFound(f"{quoted(str(queue))} is not bound to {quoted(str(topic))}")
            await self._store.run(calls.unroute(queue, found))

    async def _plain_queue(self, name: str) -> Destination:
        queue = await self._listings.target(name)
        if queue.kind is not Kind.QUEUE or not Pattern(queue).is_literal:
            raise ClientError(f"{quoted(name)} is not the plain name of one queue, such as /queue/orders")
        return queue

    def _topic(self, text: str) -> Destination:
        match destinations(text, self._broker.settings):
            case [Destination(Kind.EXCHANGE | Kind.TOPIC) as topic]:
                return topic
        raise ClientError(f"{quoted(text)} is not an exchange and a key, such as /exchange/orders/new.*")
