"""Puts together everything in `delivery` that a node's clients share."""

import asyncio
import itertools

from broker.access import Accounts, Auditor, Usages
from broker.background import Job
from broker.config import Policies, Register, Settings
from broker.config.tables import UserTable
from broker.delivery.activemq.advisories import Advisories
from broker.delivery.activemq.scheduler_topic import SchedulerTopic
from broker.delivery.activemq.statistics import Statistics
from broker.delivery.connection.client import Client
from broker.delivery.connection.dead_letter_router import DeadLetterRouter
from broker.delivery.connection.readers import Readers
from broker.delivery.connection.wildcards import Wildcards
from broker.delivery.consumer.connection import Connection, report_crash
from broker.delivery.publishing.bindings import Bindings
from broker.delivery.publishing.publisher import Publisher
from broker.delivery.queues.dispatchers import Dispatchers
from broker.delivery.scheduler import Scheduler
from broker.delivery.topics.relays import Relays
from broker.delivery.topics.subscribers import Topics
from broker.model.destination import Destination, Kind, set_virtual_topic_prefix
from broker.model.envelope import new_incarnation
from broker.model.errors import Code, quoted
from broker.store import Route, Store, calls

_POLL_PERIOD = 1  # seconds
_USERS_LOST = (
    "Redis has lost the stored users, so nobody can log in; restore it, or give the config file an admin"
)


class Broker:
    """Owns a node's clients and the services that they share, and passes the store's news on to those.

    It is the store's `Observer`, which describes the methods under "For the store".
    """

    def __init__(self, settings: Settings, policies: Policies, store: Store) -> None:
        set_virtual_topic_prefix(settings.virtual_topic_prefix)
        self.settings = settings
        self.policies = policies
        self.store = store
        self.file = settings  # These are the node's own settings, with what has been reloaded.
        self.auditor = Auditor(store, settings.audit_length)
        self.accounts = Accounts(settings, self.auditor.keep)
        self.usages = Usages(store)
        self.dispatchers = Dispatchers(store)
        self.topics = Topics(policies, store.tracer)
        self.wildcards = Wildcards(store)
        self.readers = Readers(store)
        self.bindings = Bindings(policies)
        self._relays = Relays(store, self.topics)
        self._scheduler = Scheduler(self, settings.timezone)
        self._dead_letter_router = DeadLetterRouter(self)
        self.publisher = Publisher(
            store, self.bindings, self.topics, self._relays, policies, settings.dedupe_window
        )
        self.publisher.postpone = self._scheduler.postpone
        self.publisher.ask_scheduler = SchedulerTopic(store, self.publisher).request
        self.publisher.handlers[Kind.STATISTICS] = Statistics(store, self.publisher, settings).request
        # Another node asks this to have the bindings here brought up to date, which any batch does.
        store.peers.answerers["bindings"] = lambda: store.run(calls.clock())
        store.peers.answerers["give way"] = self._give_way
        self.advisories = Advisories(store, self.bindings, self.publisher, settings)
        self.clients: set[Client] = set()
        self.unflushed: dict[Connection, None] = {}
        self._connection_ids = map(f"{new_incarnation()}.{{}}".format, itertools.count(1))
        self._is_flush_due = self._leases_changed = False
        self.register_changed(store.registrar.register)

    def start(self) -> None:
        self._scheduler.start()
        self._dead_letter_router.start()
        self.store.spawn(self._scheduler.follow_the_clock())
        for poll in self.dispatchers.poll, self.readers.poll:
            Job(self.store.spawn, poll, period=_POLL_PERIOD).run_within(_POLL_PERIOD)
        self.wildcards.start_tidying(self.settings.idle_queue_time)
        self.store.spawn(self.advisories.publish_forever())

    def hand_out_no_more(self) -> int:
        """Stops giving stored messages to clients, and closes each consumer that has finished what it held.

        Those can then go to another node. Returns how many connections have yet to finish.
        """
        return sum(not client.wind_down() for client in self.connections())

    async def stop(self) -> None:
        """Stops firing scheduled jobs and routing dead letters, and waits until their lanes are idle."""
        clients = self._scheduler.stop(), self._dead_letter_router.stop()
        while any(client and not client.lane.is_idle for client in clients):  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def reload(self, new: Settings) -> None:
        """Takes the users, tokens, policies and exchanges of a config file that has been read again."""
        self.file = self.file.model_copy(
            update={
                "users": new.users,
                "tokens": new.tokens,
                "queues": new.queues,
                "exchanges": new.exchanges,
            }
        )
        self.store.registrar.describe(self.file)
        self.register_changed(self.store.registrar.register)
        self.store.registrar.renew()

    def _user_named(self, name: str) -> UserTable | None:
        permissions = self.accounts.of_absent(name)
        return permissions.user if permissions else None

    def register_changed(self, register: Register) -> None:
        """Puts the file and the register into force. Connections that they no longer allow are closed."""
        settings = register.added_to(self.file)
        self.policies.replace(settings.queues)
        self.bindings.exchanges = settings.exchanges
        self.accounts.replace(settings, register)
        is_shut = self.accounts.needs_login and not (settings.needs_login or register.version)
        self.store.health.note("users_lost", _USERS_LOST, applies=is_shut)
        self.usages.review(self._user_named)
        self.publisher.review()
        self.store.tracer.modes.review()
        for dispatcher in self.dispatchers.of.values():
            dispatcher.review()
        for client in self.connections():
            client.review(self.accounts.current(client.permissions))

    # For connections

    async def _give_way(self, client_id: str) -> None:
        """Closes the connection of a token's subject that has this client id, which a user has just taken."""
        for client in self.connections():
            if client.client_id == client_id and client.permissions.token:
                client.expel(f"client-id {quoted(client_id)} now belongs to another user", Code.FORBIDDEN)

    def connections(self) -> list[Client]:
        return [client for client in self.clients if client.is_introduced]

    def admit(self, connection: Connection) -> Client:
        """Makes the `Client` through which a new connection uses the broker."""
        self.clients.add(client := Client(next(self._connection_ids), connection, self))
        return client

    def flush_soon(self, connection: Connection) -> None:
        """Has the connection flushed soon, so that all that a batch or a relay has for it is one write."""
        self.unflushed[connection] = None
        if not self._is_flush_due:
            self._is_flush_due = True
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        """Delivers what has been claimed, and then flushes each connection that has something to write.

        It makes only one pass, since a write can free credit for more, and other connections must get a turn.
        """
        self._is_flush_due = True
        if self.dispatchers.arrivals:
            self.dispatchers.unload()
        connections, self._is_flush_due = [*self.unflushed], False
        self.unflushed.clear()
        for connection in connections:
            try:
                connection.flush()
            except Exception:
                report_crash(connection.fail)

    # For the store

    def touched(self, queue: Destination) -> None:
        self.dispatchers.notice(queue)
        self.wildcards.touched(queue)
        self.readers.wake(queue)

    def feeding(self, queue: Destination) -> None:
        self.dispatchers.wake(queue)
        self.readers.wake(queue)

    def filled(self, queue: Destination) -> None:
        self.feeding(queue)
        self.wildcards.touched(queue)

    def queue_changed(self, queue: Destination, *, exists: bool) -> None:
        self.advisories.queue_changed(queue, exists=exists)

    def gave_up(self, queue: Destination, message_id: str, *, expired: bool, dead_lettered: bool) -> None:
        self.advisories.gave_up(queue, message_id, expired=expired, dead_lettered=dead_lettered)

    def relayed(self, payload: bytes) -> None:
        self._relays.hear(payload)

    def bindings_changed(self, routes: dict[Destination | str, list[Route]], *, afresh: bool) -> bool:
        self.bindings.apply(routes, afresh=afresh)
        self.publisher.review()
        self.store.tracer.modes.review()
        queues = (each for each in routes if isinstance(each, Destination))
        if self.accounts.needs_login and any(map(self.bindings.has_further_topics, queues)):
            for client in self.connections():
                client.check_bindings()
        return self.bindings.has_advisory_listeners

    def missed_news(self) -> None:
        self.dispatchers.wake_all()
        self.wildcards.note_gap()
        self.readers.wake_all()
        self._relays.note_gap()

    def lease_changed(self) -> None:
        self.dispatchers.remove_outdated()
        if not self._leases_changed:  # Many slots' leases may change at once, and one look serves for all.
            self._leases_changed = True
            asyncio.get_running_loop().call_soon(self._change_leases)

    def _change_leases(self) -> None:
        self._leases_changed = False
        self.store.spawn(self.advisories.post_wants())
        self.usages.post_again()
        for client in list(self.clients):
            client.change_leases()
