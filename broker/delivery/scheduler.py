"""Messages for later.

A single delivery to a queue waits in that queue's delayed set. Anything else is a job, which waits in
the scheduler's own queue. Every node consumes that queue, and fires a job in a transaction that ACKs
it, sends its copy and schedules its next turn. So a job fires once, however many nodes run or die.
"""

import asyncio
import json
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import tzinfo
from functools import partial
from typing import Protocol

import structlog

from broker.delivery.client import Client
from broker.delivery.options import AckMode, SubscriptionOptions
from broker.delivery.outlet import Outlet
from broker.delivery.publisher import Sender
from broker.model.destination import Destination, Kind
from broker.model.errors import ClientError
from broker.model.message import LATEST_TIME, Message, now_ms
from broker.model.schedule import FOREVER, Schedule, next_cron_time
from broker.store import envelope
from broker.store.envelope import Envelope
from broker.store.publishing import Publish
from broker.store.store import Store

log = structlog.get_logger()

JOBS = Destination(Kind.SYSTEM, "scheduler")
_JOB_HEADER, JOB_ID_HEADER = "hoofbeat-job", "scheduledJobId"
_PREFETCH = 500
_RESTART_DELAY, _PATIENCE = 1, 0.5  # seconds


@dataclass(frozen=True, slots=True)
class _Job:
    destinations: list[str]
    schedule: dict[str, int | str]
    due: int
    lifetime: int  # ms that each copy has before it expires, or 0
    retain: bool
    flags: int


class Host(Protocol):
    store: Store

    def admit(self, outlet: Outlet) -> Client: ...


class Scheduler:
    congested = False

    def __init__(self, host: Host, zone: tzinfo) -> None:
        self._host = host
        self._zone = zone
        self._client: Client | None = None
        self._restart: asyncio.TimerHandle | None = None
        self._last_trouble = ""
        self._fired: deque[tuple[int, bytes]] = deque(maxlen=4 * _PREFETCH)  # recent tickets, and jobs' ids
        self._refused: set[bytes] = set()  # jobs to put back for a while, so that others get past them

    # Scheduling

    def postpone(
        self, sender: Sender, destinations: Sequence[Destination], message: Message, message_id: bytes
    ) -> None:
        schedule, now = message.schedule, now_ms()
        assert schedule is not None
        if any(destination.kind is Kind.STATISTICS for destination in destinations):
            raise ClientError("a request for statistics cannot be scheduled")
        # As in ActiveMQ, the wait does not count against a message's lifetime.
        lifetime = message.expires and ((message.expires - now) or -1)
        message = replace(message, headers={JOB_ID_HEADER: message_id.decode(), **message.headers})
        if schedule.cron:
            when = {"at": next_cron_time(schedule.cron, max(now, schedule.at), self._zone)}
        else:
            when = {"at": schedule.at} if schedule.at else {"delay": schedule.delay}
        due = when.get("at") or now + schedule.delay

        if schedule.is_once and all(destination.kind.is_stored for destination in destinations):
            message = _copy_for(max(now, due), message, lifetime)
        else:
            paths = [destination.path for destination in destinations]
            job = _Job(paths, asdict(schedule), due, lifetime, message.retain, message.flags)
            message.headers[_JOB_HEADER] = json.dumps(asdict(job))
            message.expires, message.flags, destinations = 0, 0, [JOBS]
        item = envelope.pack(message, message_id)
        for queue in destinations:
            sender.lane.publish((queue, when), partial(_delayed, queue, when), item, 0)

    # Firing

    def start(self) -> None:
        self._client = self._host.admit(self)
        self._fired.clear()
        options = SubscriptionOptions((JOBS,), AckMode.INDIVIDUAL, _PREFETCH, max_redeliveries=-1)
        self._client.subscribe(options, self)

    def stop(self) -> Client | None:
        """Returns the client whose lane may still be busy."""
        client, self._client = self._client, None
        if self._restart:
            self._restart.cancel()
        if client:
            client.close()
        return client

    def deliver(self, source: Destination, envelopes: Sequence[Envelope], tokens: Sequence[str]) -> None:
        if not (client := self._client):
            return
        targets: set[Destination] = set()
        for stored, token in zip(envelopes, tokens, strict=True):
            if stored.id in self._refused:
                self._refused.remove(stored.id)
                client.nack(client.find(token, None), None, requeue=True)
                continue
            client.lane.ticket += 1
            self._fired.append((client.lane.ticket, stored.id))
            try:
                sends = self._firing(stored)
            except (ValueError, KeyError, TypeError, ClientError):
                client.nack(client.find(token, None), None, requeue=False)
                continue
            if self._would_be_held_up(sends[0][0]):
                client.nack(client.find(token, None), None, requeue=True)
                continue
            with client.lane.atomic():
                client.ack(client.find(token, None), None)
                for destinations, message in sends:
                    client.send(destinations, message)
            targets.update(sends[0][0])
        if targets and self._host.store.server.is_cluster:
            self._look_soon(client, client.lane.ticket, targets)

    def _look_soon(self, client: Client, ticket: int, targets: set[Destination]) -> None:
        """Start afresh if these jobs turn out to be held up, so that the rest get past them."""

        def look() -> None:
            if client is self._client and (stuck := client.lane.first_unfinished) <= ticket:
                if self._would_be_held_up(targets):
                    client.lane.fail(int(stuck), "a shard is slow")
                else:
                    self._look_soon(client, ticket, targets)

        asyncio.get_running_loop().call_later(_PATIENCE, look)

    def _would_be_held_up(self, destinations: Iterable[Destination]) -> bool:
        """By a slow shard of a cluster, and with it all the jobs behind it."""
        store = self._host.store
        slots = set(map(store.keys.slot_of, destinations)) - {store.keys.slot_of(JOBS)}
        return any(map(store.common.is_slow, slots))

    def _firing(self, stored: Envelope) -> list[tuple[list[Destination], Message]]:
        """What to send now that a job is due: a copy, its next turn, or both."""
        message, now = stored.message(), now_ms()
        job = _Job(**json.loads(message.headers.pop(_JOB_HEADER)))
        schedule = Schedule(**job.schedule)  # type: ignore[arg-type]
        message = _copy_for(now, replace(message, retain=job.retain, flags=job.flags), job.lifetime)

        turns: list[Schedule | None] = [None]
        if schedule.cron:
            rest = replace(schedule, at=0, cron="")
            turns = [rest if rest.delay or rest.repeat else None, replace(schedule, at=job.due)]
        elif schedule.repeat:
            # Turns that were missed while no node ran are not made up in a burst.
            due = job.due + schedule.period if job.due + schedule.period > now else now + schedule.period
            repeat = FOREVER if schedule.repeat == FOREVER else schedule.repeat - 1
            turns.append(replace(schedule, at=due, delay=0, repeat=repeat))
        destinations = [Destination.at(path) for path in job.destinations]
        return [(destinations, replace(message, schedule=turn)) for turn in turns]

    # As the sink and outlet of its own client

    def end_of_browsing(self) -> None:
        """It never browses."""

    def close(self) -> None:
        """Its subscription ends only with its client."""

    def annotate(self, ticket: int, headers: dict[str, str]) -> None:
        """It asks for no receipts."""

    def flush(self) -> None:
        """It has nothing to write."""

    def fail(self, reason: str, ticket: int | None = None) -> None:
        if self.stop():
            self._refused.update(job for fired, job in self._fired if fired == ticket)
            if reason != self._last_trouble:
                log.warning("scheduled messages are held up", cause=reason)
            self._last_trouble = reason
            self._restart = asyncio.get_running_loop().call_later(_RESTART_DELAY, self.start)


def _delayed(queue: Destination, when: dict[str, int], _kind: object) -> Publish:
    return Publish(queue, when)


def _copy_for(time: int, message: Message, lifetime: int) -> Message:
    expires = lifetime and min(max(1, time + lifetime), LATEST_TIME)
    return replace(
        message, headers={**message.headers, "timestamp": str(time)}, expires=expires, schedule=None
    )
