"""Builds a node, starts it, and stops it in order."""

import asyncio
import contextlib
import signal
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import structlog
import uvloop
from twisted.internet.main import installReactor

from broker import __version__
from broker.admin.operations.backend import Backend
from broker.admin.site import LazySite
from broker.archive import check_driver, open_archive
from broker.background import now
from broker.config import Policies, Settings
from broker.delivery.broker import Broker
from broker.model.errors import StartupError
from broker.net import descriptors, sockets
from broker.net.listeners import Listeners
from broker.net.reactor import reactor_on
from broker.otel import check_otel, open_otel
from broker.process import memory
from broker.process.bridges import Bridges
from broker.process.workers import Assignment
from broker.stomp.sessions import Sessions
from broker.store import DiskWatch, RedisUrl, Store, host_redis, own_redis

log = structlog.get_logger()

_DRAIN_PATIENCE, _GOODBYE_PATIENCE, _GRACE_CHECK = 10, 0.5, 0.05  # seconds
# SIGHUP puts changes to these settings into force. Others need a restart, except for Redis's login.
_RELOADED = ("users", "tokens", "queues", "exchanges", "tls_cert", "tls_key", "tls_client_ca")


def run(settings: Settings, load: Callable[[], Settings], assignment: Assignment | None = None) -> int:
    """Serves until SIGTERM or SIGINT, and returns the exit status. SIGHUP calls `load`.

    Raises StartupError.
    """
    descriptors.raise_limit()
    return uvloop.run(Node(settings, load, assignment).serve())


def _url_in(settings: Settings) -> RedisUrl | None:
    return RedisUrl(settings.redis.get_secret_value()) if settings.redis else None


class Node:
    """One broker process. It owns the listeners, the store, the delivery layer and the background jobs.

    A worker is *orphaned* when its line to the supervisor closes, and then it stops.
    """

    def __init__(
        self, settings: Settings, load: Callable[[], Settings], assignment: Assignment | None
    ) -> None:
        self._settings = settings
        self._load = load
        self._assignment = assignment  # This is set if the node is one of several workers.
        self._reactor: Any
        self._listeners: Listeners
        self._jobs: set[asyncio.Task[None]] = set()
        self._takes_jobs = True
        self._stop = asyncio.Event()
        self._reloading = asyncio.Lock()
        self._must_hurry = asyncio.Event()
        self._broker: Broker
        self._status = 0

    async def serve(self) -> int:
        """Starts the node, waits until it is told to stop, stops it, and returns the exit status."""
        loop = asyncio.get_running_loop()
        self._reactor = reactor_on(loop)
        installReactor(self._reactor)
        self._reactor.startRunning(installSignalHandlers=False)
        self._listeners = Listeners(self._reactor, self._settings)  # A bad certificate stops the node here.
        async with contextlib.AsyncExitStack() as stack:
            starting = asyncio.create_task(self._start(stack))
            for number in (signal.SIGTERM, signal.SIGINT):
                loop.add_signal_handler(number, self._on_signal, starting)
            signal.signal(signal.SIGHUP, signal.SIG_IGN)  # It is ignored until there is something to reload.
            with contextlib.suppress(asyncio.CancelledError):
                await starting
            await self._stop.wait()
            log.info("stopping")
            if self._listeners.addresses and not self._status:
                await self._wind_down()
        log.info("stopped")
        return self._status

    async def _wind_down(self) -> None:
        """Lets the node's work pass to others. A second signal cuts that short, as does being orphaned.

        It first goes on serving for `shutdown_notice`, so that a load balancer has time to see /readyz fail.
        """
        settings, store = self._settings, self._broker.store
        await store.hand_over()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(settings.shutdown_notice):
                await self._must_hurry.wait()
        self._listeners.close(keep_http=True)  # HTTP stays open, so that /readyz can say why.
        deadline = now() + settings.shutdown_grace
        if now() < deadline and (holders := self._broker.hand_out_no_more()):
            log.info("waiting for consumers to finish", connections=holders, seconds=settings.shutdown_grace)
        while now() < deadline and not self._must_hurry.is_set() and self._broker.hand_out_no_more():  # noqa: ASYNC110
            await asyncio.sleep(_GRACE_CHECK)
        await store.hand_over()  # Its member may have been elected meanwhile.

    def _on_signal(self, starting: asyncio.Task[None]) -> None:
        # A worker gets each signal twice if its whole service is signalled, as its supervisor passes it on.
        if self._stop.is_set() and not self._assignment:
            self._must_hurry.set()
        starting.cancel()
        self._stop.set()

    async def _start(self, stack: contextlib.AsyncExitStack) -> None:
        """Builds and starts the node's parts. The stack stops them again, last first."""
        settings, assignment = self._settings, self._assignment
        check_driver(settings)
        check_otel(settings)
        url = (
            assignment.redis_url
            if assignment
            else (await stack.enter_async_context(host_redis(settings))).url
        )
        if settings.redis and not assignment:
            for name in sorted(settings.model_fields_set & {"fsync", "max_memory"}):
                log.warning(f"{name} is ignored", cause="it is for the private Redis; set it in your own")

        policies = Policies(settings.queues, settings.archive)
        store = Store(url, settings, policies, self._spawn)
        stack.push_async_callback(store.close)
        if assignment and (newest := _url_in(settings)):  # The supervisor's may have an old password.
            store.url.take_logins(newest)
        await store.connect()
        settings.check_exposure(has_stored_users=store.registrar.register.has_users)
        if otel := open_otel(settings, store):
            stack.push_async_callback(otel.stop)  # It stops after the sessions, whose last events it needs.
            await otel.start()
        broker = self._broker = Broker(settings, policies, store)
        sessions = Sessions(broker)
        archive = open_archive(broker)
        backend = Backend(broker, sessions, self._stop.is_set, archive)
        stack.push_async_callback(self._drain, sessions, broker)
        if not settings.redis:
            disk = DiskWatch(stack.enter_context(own_redis(settings)), settings, store.health)
            await disk.look()  # The first look comes before any SEND can arrive.
            self._spawn(disk.run())
        await store.start(broker, alone=settings.has_one_redis and not assignment)
        broker.start()
        await backend.sampler.start()
        if archive:
            archive.start()
            stack.callback(archive.stop)
        bridges = Bridges(broker, sessions)
        stack.push_async_callback(bridges.stop)
        await bridges.start()

        self._listeners.open(
            assignment.sockets if assignment else sockets.listen(settings)[0],
            sessions,
            partial(LazySite, backend),
        )
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGHUP, lambda: self._spawn(self._reload(broker))
        )
        self._report_missing_users(broker)
        memory.tune_for_messages()
        self._spawn(memory.keep_trimming())
        if assignment:
            assignment.report()
            asyncio.get_running_loop().add_reader(assignment.line, self._on_orphaned, assignment)
            return
        log.info(
            "ready",
            version=__version__,
            **self._listeners.addresses,
            redis=f"private, in {settings.data_dir.absolute()}" if settings.has_one_redis else store.address,
        )

    def _on_orphaned(self, assignment: Assignment) -> None:
        asyncio.get_running_loop().remove_reader(assignment.line)
        self._listeners.close()  # The ports close at once, since the next supervisor needs them.
        self._must_hurry.set()
        self._stop.set()

    def _report_missing_users(self, broker: Broker) -> None:
        if not broker.accounts.needs_login:
            reach = "anyone who can reach it" if self._settings.is_exposed else "only this machine"
            report = log.warning if self._settings.is_exposed else log.info
            report("no users are configured", effect=f"{reach} may connect, with no password")
        elif not broker.accounts.has_admin:
            log.warning(
                "no user is an admin",
                effect="nobody can change users or policies",
                remedy="add an admin to the config file, or set HOOFBEAT_ADMIN_PASSWORD",
            )

    async def _reload(self, broker: Broker) -> None:
        """Reads the settings again and applies those that can change. If they are bad, nothing changes."""
        running = self._settings
        try:
            async with self._reloading:  # The lock makes two signals take effect in their order.
                new = await asyncio.to_thread(self._load)
            stays_closed = (
                new.users or new.tokens or running.tls_login or broker.store.registrar.register.has_users
            )
            if (broker.accounts.needs_login or running.is_exposed) and not (
                stays_closed or new.allow_anonymous
            ):
                raise StartupError(
                    f"it has no users, and the broker is listening on {running.host}; "
                    "set allow_anonymous = true if it is to need no login"
                )
            url = _url_in(new)
            self._listeners.reload_certificates(new)
        except StartupError as error:
            log.error("not reloaded", cause=str(error), effect="the old settings stay in force")
            return
        broker.reload(new)
        self._report_missing_users(broker)
        done = (*_RELOADED, "redis") if url and broker.store.url.take_logins(url) else _RELOADED
        waiting = [name for name, value in new if name not in done and value != getattr(running, name)]
        log.info("reloaded", users=len(new.users), policies=len(new.queues), need_a_restart=waiting)

    def _spawn(self, job: Coroutine[Any, Any, None]) -> None:
        """Runs a background job, unless the node is stopping. A job that crashes stops the node."""
        if not self._takes_jobs:
            job.close()
            return
        task = asyncio.create_task(job)
        self._jobs.add(task)
        task.add_done_callback(self._job_ended)

    def _job_ended(self, task: asyncio.Task[None]) -> None:
        self._jobs.discard(task)
        if not task.cancelled() and task.exception():
            # The messages are safe in Redis, and a node that cannot trust itself should not hold them.
            log.error("a background job crashed", exc_info=task.exception())
            self._status = 1
            self._stop.set()

    async def _drain(self, sessions: Sessions, broker: Broker) -> None:
        """Closes the sessions, gives up the lease, and ends the background jobs.

        If Redis does not answer in time, or a job has crashed, other nodes requeue the held messages once the
        lease lapses.
        """
        self._listeners.close(keep_http=True)
        try:
            async with asyncio.timeout(0 if self._status else _DRAIN_PATIENCE):
                await sessions.close()
                await broker.stop()
                await broker.auditor.wait_for_changes()
                await broker.store.resign()
        except TimeoutError:
            log.warning("stopping without Redis", effect="held messages return when the lease lapses")
        self._listeners.close()
        await self._cancel_jobs()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GOODBYE_PATIENCE):
                await sessions.wait_for_sockets()

    async def _cancel_jobs(self) -> None:
        # A timer could still wake the commit loop, which would find the lease gone and take a new one.
        self._takes_jobs = False
        # This repeats, since on Python 3.11 a library's `wait_for` can swallow a cancellation.
        while self._jobs:
            for job in self._jobs:
                job.cancel()
            await asyncio.wait(self._jobs, timeout=0.1)
