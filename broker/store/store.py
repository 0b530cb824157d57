"""The store as the rest of the node sees it, and its parts, started and stopped in order."""

import asyncio
import contextlib
from functools import partial

import structlog

from broker.background import Retries, Spawn, now
from broker.config import Policies, Settings
from broker.model.declaration import Definition
from broker.model.destination import Destination
from broker.model.errors import ClientError, StartupError
from broker.model.events import Who
from broker.store import records
from broker.store.client.link import REDIS_TROUBLE
from broker.store.client.replicas import Replicas
from broker.store.client.review import check_durability, survey, watch_settings, when_ready
from broker.store.client.urls import RedisUrl
from broker.store.cluster.slots import Slots
from broker.store.commit.lease import FormatError
from broker.store.commit.state import Hold, NodeState, Observer
from broker.store.events.listener import Listener
from broker.store.events.peers import Peers
from broker.store.keys import Keys, queue_of
from broker.store.members.group import Group
from broker.store.members.roster import Roster
from broker.store.ops.declaring import read_definition
from broker.store.ops.pending import PendingList
from broker.store.ops.routes import Route, read_routes
from broker.store.paging.pager import Pager
from broker.store.queries.audit_log import AuditLog
from broker.store.queries.catalogue import Catalogue
from broker.store.queries.editor import Editor
from broker.store.queries.jobs import Jobs
from broker.store.queries.readings import Readings
from broker.store.queries.timetable import Timetable
from broker.store.queries.trace_ring import TraceRing
from broker.store.queries.trend_log import TrendLog
from broker.store.records import News, QueueNews
from broker.store.upgrade.procedure import upgrade
from broker.store.upkeep.due_timer import DueTimer
from broker.store.upkeep.janitor import Janitor
from broker.store.upkeep.key_scanner import KeyScanner
from broker.store.upkeep.lease_watch import LeaseWatch
from broker.store.upkeep.meter_reader import MeterReader
from broker.store.upkeep.registrar import Registrar
from broker.store.upkeep.switchover import Switchover
from broker.store.upkeep.tracer import Tracer

log = structlog.get_logger()

_HAND_OVER_TIME, _HAND_OVER_PAUSE = 4, 0.1  # seconds


class Store:
    """Everything that a node does with Redis. Its attributes are the ways in for the rest of the broker."""

    def __init__(self, url: str, settings: Settings, policies: Policies, spawn: Spawn) -> None:
        self.url = RedisUrl(url)
        server = self._server = self.url.server(settings.redis_timeout)
        self._keys = Keys(settings.namespace, cluster=server.is_cluster)
        state = self._state = NodeState(server, self._keys, settings, policies, spawn)
        server.replicas = Replicas(server, settings, state.health)
        slots = self._slots = Slots(state)
        self.peers = Peers(slots)
        pager = self._pager = Pager(slots, self.peers)
        self._due_timer = DueTimer(slots)
        self._janitor = Janitor(slots, self._due_timer)
        self._scanner = KeyScanner(slots, self._janitor)
        self.registrar = Registrar(slots, self.peers)
        self._watch = LeaseWatch(slots, self._janitor, self.registrar, pager.collector.search_soon)
        self.registrar.renew = self._watch.looking.run_soon
        state.hear, state.reconnected = self._hear, self._reconnected

        self.node, self.address, self.health, self.spawn = state.node, server.address, state.health, spawn
        self.clock_stepped_back = state.clock_stepped_back
        self.lane, self.internal_lane, self.loop_for = slots.lane, slots.internal_lane, slots.loop_for
        self.run, self.perform, self.close = slots.run, slots.perform, server.close
        self.catalogue = Catalogue(slots, pager.loader)
        self.editor = Editor(slots, self.catalogue, pager.loader)
        self.jobs = Jobs(slots, self.catalogue, self.editor)
        self.timetable = Timetable(slots)
        self.readings, self.trend_log = Readings(slots, self.catalogue), TrendLog(slots)
        self.trace_ring = TraceRing(slots)
        self.tracer = Tracer(slots, self.trace_ring)
        self.discard_page = pager.loader.discard
        self.bodies = pager.bodies
        self.meters, self.meter_reader, self.audit_log = state.meters, MeterReader(slots), AuditLog(slots)
        self.peers.answerers["alert"] = self._heed_alert
        self.listener = Listener(state, slots.lease)
        state.hears_all = self.listener.hears_all
        group = Group(settings) if settings.peers else None
        self.roster = Roster(group, state.health) if group else None
        self.switchover = Switchover(slots, self.peers, group)

    @property
    def outage(self) -> str | None:
        """Why Redis, or a cluster's home slot, cannot be used just now."""
        return self._state.outages.get(self._keys.home)

    def is_on_slow_shard(self, destination: Destination) -> bool:
        return self._server.is_cluster and self._state.is_slow(self._keys.slot_of(destination))

    def lease(self, place: Destination | None = None) -> str:
        """The name of the node's lease where a queue is, or at home."""
        return self.loop_for(place).lease.id

    def new_pending_list(self, queue: Destination, who: Who | None = None) -> PendingList:
        pending = PendingList(queue, self.lease(queue), self._keys.pending(queue, ""), who)
        self.tracer.note_holder(pending)
        return pending

    # Starting and stopping

    async def connect(self) -> None:
        if self.roster:  # A member may start just as the primary changes.
            await self.roster.start()
            await Retries(REDIS_TROUBLE, first_pause=0.1).run(
                partial(self._server.read, self._keys.home, "PING")
            )
        try:
            check_durability(found := await survey(self._server, self._keys), self._state.settings)
            for warning in found.warnings:
                log.warning("Redis may lose messages", cause=warning)
            await when_ready(partial(upgrade, self._server, self._keys), self._server.timeout)
            self.spawn(self._server.replicas.watch())
            await when_ready(self._slots.home.connect, self._server.timeout)
            await when_ready(self.registrar.load, self._server.timeout)
        except REDIS_TROUBLE as trouble:
            raise StartupError(f"cannot use Redis at {self.address}: {trouble}") from None
        except FormatError as error:
            raise StartupError(str(error)) from None

    async def start(self, observer: Observer, *, alone: bool) -> None:
        """Starts the background work. If the node is `alone`, other leases need not be waited out."""

        def on_gap() -> None:
            self._watch.looking.run_soon()  # It finds a dead connection before a client's frame does.
            observer.missed_news()

        def on_touched(queue: Destination) -> None:
            self._scanner.note_touched(queue)
            observer.touched(queue)

        self._state.observer = observer
        spawn, listener = self.spawn, self.listener
        listener.on_touched, listener.on_gap = on_touched, on_gap
        listener.on_topics, listener.on_peers = observer.relayed, self.peers.hear
        try:
            await self._pager.start()
        except (*REDIS_TROUBLE, ClientError) as trouble:
            raise StartupError(f"cannot use Redis at {self.address}: {trouble}") from None
        spawn(listener.run())
        if self.roster:
            spawn(self.roster.watch())
        if alone:
            for lease in await self._watch.revoke_others():
                await self._janitor.try_to_clear(self._keys.home, lease)
        self._watch.looking.run_soon()
        spawn(self._server.follow_changes())
        spawn(watch_settings(self._server, self._state.settings, self.health, self._pager.note_memory))
        self._scanner.scanning.run_soon()
        self._due_timer.ring_within(self._keys.home, 0)
        self._scanner.visit_soon(self._keys.home)
        if router := self._slots.router:
            router.timing_out.run_soon()
            spawn(self._janitor.sweep())
        await listener.ready.wait()
        await self.bodies.start()
        await self.meter_reader.start()

    async def hand_over(self) -> None:
        """Moves the primary to another member, if it is this node's, which is about to stop.

        A member's workers all try at once. Those that lose try again until they see that it has moved.
        """
        deadline = now() + (_HAND_OVER_TIME if self._state.settings.workers > 1 else 0)
        while self.roster:
            try:
                await self.switchover.lead(away_from=self.roster.name)
                return
            except ClientError as error:
                if now() >= deadline:
                    log.warning("the primary could not be moved", cause=str(error))
                    return
            await asyncio.sleep(_HAND_OVER_PAUSE)

    async def resign(self) -> None:
        """Gives up the lease, once every connection has released what it held.

        In a cluster it is left as lapsed, so that another node sweeps the slots and takes over their work.
        """
        await self.tracer.flush()
        await self._pager.stop()
        await self._slots.home.call("resign", lapse=self._server.is_cluster)

    # What the commit loops report

    def _reconnected(self, slot: int, lease_is_new: bool) -> None:
        self._scanner.visit_soon(slot)  # News of outboxes and due times may have been lost.
        self._pager.collector.note_given_up(slot)
        if slot == self._keys.home:
            self._state.bindings_version = -1
            self._state.observer.missed_news()
            self._watch.looking.run_soon()
            self._scanner.scanning.run_soon()
        if lease_is_new and slot == self._keys.home:
            self.listener.restart()
            self._pager.note_new_lease()
            # If it was taken for dead, its other leases have ended too.
            for loop in self._slots.loops.values():
                if loop is not self._slots.home:
                    loop.doubt_lease()
        if lease_is_new:
            self._state.observer.lease_changed()

    def _hear(self, slot: int, news: News) -> Hold | None:
        state = self._state
        match news:
            case records.Traced():
                self.tracer.hear(news)
            case records.Alerted():
                return Hold(news.lane, partial(self._alert_others, news.tags))
            case records.Due():
                self._due_timer.ring_within(slot, news.wait_ms / 1000)
            case records.MemoryUsed():
                state.health.note_memory(news.used, news.limit)
                self._pager.note_memory(self._server.shard_of(slot), news.used, news.limit)
            case records.Metered():
                self.meter_reader.note(slot, news.meter.decode(errors="replace"), news.total)
            case records.Posted():
                return Hold(news.lane, self._slots.forwarder.send_for(slot, news.target, news.is_awaited))
            case records.PagesGivenUp():
                self._pager.collector.note_given_up(slot)
            case records.BindingsChanged():
                state.bindings_version, routes = news.version, _read_bindings(news.changes)
                state.advise = state.observer.bindings_changed(routes, afresh=news.is_afresh)
            case _ if queue := queue_of(news.tag):
                return self._hear_of(queue, news)
        return None

    async def _alert_others(self, tags: list[bytes]) -> None:
        """Returns once no other node will let a message of these queues skip Redis before it has claimed.

        A node that does not answer needs no more waiting for, since by then its last claim is too old.
        """
        with contextlib.suppress(ClientError):
            await self.peers.ask_others("alert", tags=[tag.decode() for tag in tags])

    async def _heed_alert(self, tags: list[str]) -> None:
        for tag in tags:
            if queue := queue_of(tag.encode()):
                self._state.observer.filled(queue)

    def _hear_of(self, queue: Destination, news: QueueNews) -> Hold | None:
        state = self._state
        match news:
            case records.Filled():
                state.observer.filled(queue)
            case records.Defined():
                state.policies.define(queue, _read_definition(queue, news.version, news.terms))
            case records.Created():
                state.listed += 1
                state.observer.queue_changed(queue, exists=True)
            case records.Deleted():
                state.listed -= 1
                state.observer.queue_changed(queue, exists=False)
            case records.PageWanted():
                self._pager.loader.want(queue, news.page.decode(), is_needed=news.is_needed)
            case records.PageHasExpired():
                self._pager.loader.expire(queue, news.page.decode(), news.time)
            case records.Throttled():
                return Hold(news.lane, self._pager.throttle(queue))
            case records.GaveUp():
                message_id = news.message_id.decode(errors="replace")
                state.observer.gave_up(
                    queue, message_id, expired=news.has_expired, dead_lettered=news.is_dead_lettered
                )
        return None


def _read_definition(queue: Destination, version: bytes, text: bytes) -> Definition:
    """Reads a definition. A malformed one counts as having no terms, so that its queue goes on working."""
    try:
        return read_definition(version, text)
    except (ValueError, TypeError, AttributeError) as error:
        log.error("ignored a malformed definition", queue=str(queue), cause=str(error))
        return Definition(version.decode(errors="replace"))


def _read_bindings(names_and_routes: list[bytes]) -> dict[Destination | str, list[Route]]:
    bindings: dict[Destination | str, list[Route]] = {}
    for name, text in zip(names_and_routes[::2], names_and_routes[1::2], strict=True):
        try:
            bindings[queue_of(name) or name.decode()] = read_routes(text)
        except (ValueError, TypeError, AttributeError) as error:
            log.error("ignored a malformed binding", name=name, cause=str(error))
    return bindings
