"""Holds messages back until their time, and repeats those that ask for it.

A single delivery to a queue waits in that queue's delayed set. Anything else is a job, which waits in
the scheduler's own queue. Every node consumes that queue, and fires a job in a transaction that ACKs
it, sends its copy and schedules its next turn. So a job fires once, however many nodes run or die.
Each firing has a lane of its own, so a job that is refused or held up waits alone.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from datetime import tzinfo
from typing import Protocol

import structlog

from broker.access import Accounts, Permissions, Usages
from broker.background import Outage
from broker.delivery.connection.client import Client
from broker.delivery.connection.standing_consumer import StandingConsumer
from broker.delivery.consumer.connection import Connection
from broker.delivery.consumer.options import AckMode, SubscriptionOptions
from broker.delivery.consumer.subscription import Delivery
from broker.delivery.publishing.publisher import Publisher, Sender
from broker.model import envelope
from broker.model.destination import Destination, Kind
from broker.model.envelope import Envelope
from broker.model.errors import ClientError, Refused, quoted
from broker.model.job import JOB_ID_HEADER, JOBS, REFUSAL_HEADER, Job, job_key
from broker.model.message import LATEST_TIME, REPLACE_HEADER, Flag, Message, now_ms
from broker.model.schedule import next_cron_time
from broker.store import Dispose, Lane, PendingList, Publish, Store, Withdraw

log = structlog.get_logger()

_PREFETCH = 500
_SHORTEST_WAIT_MS, _LONGEST_WAIT_MS = 250, 5000  # A job that was refused waits within these bounds.


class Host(Protocol):
    """This is what the scheduler needs of the broker."""

    store: Store
    accounts: Accounts
    usages: Usages
    publisher: Publisher

    def admit(self, connection: Connection) -> Client: ...


class Scheduler(StandingConsumer):
    """Records the messages that are sent for later, and fires jobs as a consumer of their queue."""

    def __init__(self, host: Host, zone: tzinfo) -> None:
        options = SubscriptionOptions((JOBS,), AckMode.INDIVIDUAL, _PREFETCH, max_redeliveries=-1)
        outage = Outage("scheduled messages are held up", "scheduled messages are no longer held up")
        super().__init__(host.admit, options, outage)
        self._host = host
        self._zone = zone

    # Scheduling

    def postpone(
        self, sender: Sender, destinations: Sequence[Destination], message: Message, message_id: bytes
    ) -> None:
        """Records a scheduled message in its sender's lane, either as a delayed message or as a job."""
        if any(destination.kind is Kind.STATISTICS for destination in destinations):
            raise ClientError("a request for statistics cannot be scheduled")
        if message.job_id or not message.flags & Flag.REPLACEABLE:
            self._record(sender, destinations, message, message_id)
            return
        with sender.lane.atomic():
            for destination in destinations:  # A key names one job at each.
                # A consumer that sends a turn back to be tried later does not mean to end the whole job.
                if message.replaces and JOB_ID_HEADER not in message.headers:
                    _withdraw_other_kinds(sender.lane, destination, message, message_id)
                self._record(sender, [destination], message, message_id, message.headers[REPLACE_HEADER])

    def _record(
        self,
        sender: Sender,
        destinations: Sequence[Destination],
        message: Message,
        message_id: bytes,
        key: str = "",
    ) -> None:
        schedule, now = message.schedule, now_ms()
        assert schedule is not None
        # As in ActiveMQ, the wait does not count against a message's lifetime.
        lifetime = 0
        if message.expires:
            lifetime = message.expires - now
            if lifetime == 0:  # That would mean no expiry, and the message has just expired.
                lifetime = -1
        job_id = message.job_id or message_id.decode()
        message = replace(message, headers={**message.headers, JOB_ID_HEADER: job_id})
        at = (
            next_cron_time(schedule.cron, max(now, schedule.at), self._zone) if schedule.cron else schedule.at
        )
        due, when = at or now + schedule.delay, {"at": at} if at else {"delay": schedule.delay}

        if schedule.is_once and all(destination.kind.is_stored for destination in destinations):
            item = envelope.pack(_copy_for(max(now, due), message, lifetime), message_id)
            for queue in destinations:
                sender.lane.publish(Publish(queue, when, replaces=message.replaces), [item])
            return
        user = sender.permissions.name
        job = Job([*destinations], schedule, due, lifetime, message.retain, message.flags, key, user)
        if key and message.replaces and not schedule.is_once:
            when["keeps_turn"] = True
        sender.lane.publish(Publish(JOBS, when, replaces=message.replaces), [job.wrap(message, message_id)])

    # Firing

    def deliver(self, source: Destination, envelopes: Sequence[Envelope], tokens: Sequence[str]) -> None:
        for stored, token in zip(envelopes, tokens, strict=True):
            if self._client and (delivery := self._client.unacked.find(token)):
                self._host.store.spawn(self._handle(self._client, delivery, stored))

    async def _handle(self, client: Client, delivery: Delivery, stored: Envelope) -> None:
        assert delivery.pending is not None
        try:
            await self._fire_or_put_off(delivery.pending, stored)
        except ClientError as error:  # The outcome is unknown, so only a requeue can tell.
            if client is self._client:
                self.fail(error)
        else:
            client.unacked.disposed_of(delivery)
            self._outage.end()

    async def _fire_or_put_off(self, pending: PendingList, stored: Envelope) -> None:
        """Fires a job. If that is refused, it notes the reason in the job, and delays it for another try.

        A job that has been cancelled or replaced is refused too, and Redis then drops it.
        """
        refusal: str | None = "the job is malformed"
        wait = _LONGEST_WAIT_MS
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if job := Job.of(stored):
                refusal = await self._fire(job, pending, stored)
                wait = min(max(_SHORTEST_WAIT_MS, (now_ms() - job.due) // 4), _LONGEST_WAIT_MS)
        if not refusal:
            return
        message = stored.message()
        earlier_refusal, message.headers[REFUSAL_HEADER] = message.headers.get(REFUSAL_HEADER), refusal
        instead = envelope.pack(message, stored.id, stored.enqueued)
        await self._host.store.perform(put_off := Dispose(pending, stored.item, instead, {"delay": wait}))
        if put_off.is_waiting and refusal != earlier_refusal:
            log.warning("a scheduled job must wait", job=message.headers.get(JOB_ID_HEADER), cause=refusal)

    async def _fire(self, job: Job, pending: PendingList, stored: Envelope) -> str | None:
        """Sends what is due and books the job's next turn, in one transaction.

        Returns why that was refused, if it was.
        """
        if any(map(self._host.store.is_on_slow_shard, job.destinations)):
            return "its destination's shard does not answer"
        if not (permissions := self._host.accounts.of_absent(job.user)):
            return f"its sender, {quoted(job.user)}, is no longer a user"
        if not (usage := self._host.usages.of(permissions.user)):
            return await self._send(job, pending, stored, permissions)
        await usage.pace.try_to_get_turns()
        # The SEND that made the job has paid for one turn, and each further one counts as another.
        if not job.schedule.is_once:
            if usage.pace.turns() <= 0:
                return "its sender has its quota of sends (max_send_rate)"
            usage.pace.spend(1)
        with usage.replacing(0 if job.after(now_ms(), self._zone) else len(stored.item)):
            return await self._send(job, pending, stored, permissions)

    async def _send(
        self, job: Job, pending: PendingList, stored: Envelope, permissions: Permissions
    ) -> str | None:
        now, message = now_ms(), job.unwrap(stored)
        if following := job.after(now, self._zone):
            when = {"at": following.due} if following.wait is None else {"delay": following.due - now}
            next_turn = following.wrap(message, stored.id, stored.enqueued)
            dispose = Dispose(pending, stored.item, next_turn, when, fires=True)
        else:
            dispose = Dispose(pending, stored.item, fires=True)
        copy = replace(_copy_for(now, message, job.lifetime), schedule=job.handed_on)
        try:
            async with self._host.store.internal_lane() as lane:
                try:
                    for destination in job.destinations:
                        permissions.check_write(destination)
                    with lane.atomic():
                        lane.add(dispose)
                        lane.allowance = 0 if following else dispose.cost  # The last copy has the job's room.
                        if job.sends_a_copy:
                            sender = Sender(lane, permissions=permissions)
                            self._host.publisher.send(sender, job.destinations, copy)
                except ClientError as error:
                    return str(error)
        except Refused as refusal:
            return str(refusal)
        return None

    async def follow_the_clock(self) -> None:
        """Shortens waits whenever Redis's clock steps back, so that no job waits longer than it asked to."""
        store = self._host.store
        while True:
            store.clock_stepped_back.clear()
            with contextlib.suppress(ClientError):
                await store.editor.shorten_waits(JOBS, _longest_wait)
            await store.clock_stepped_back.wait()


def _withdraw_other_kinds(lane: Lane, destination: Destination, message: Message, message_id: bytes) -> None:
    """Has a scheduled message replace whatever has its key and waits in another place than it will."""
    assert message.schedule is not None
    key, repeats = message.headers[REPLACE_HEADER], not message.schedule.is_once
    if repeats and destination.kind.is_stored:
        lane.add(Withdraw(destination, [envelope.probe(key, message_id)], only_scheduled=True))
    else:
        other = job_key(key, destination, repeats=not repeats)
        lane.add(Withdraw(JOBS, [envelope.probe(other, message_id)]))


def _longest_wait(stored: Envelope) -> int:
    """Returns the most ms that a job should still have to wait. A job for a fixed time has no limit."""
    if not (job := Job.of(stored)):
        return LATEST_TIME
    if REFUSAL_HEADER in stored.headers():
        return _LONGEST_WAIT_MS
    return LATEST_TIME if job.wait is None else job.wait


def _copy_for(time: int, message: Message, lifetime: int) -> Message:
    """Returns the message as if it were sent at this time, with its lifetime counted from then."""
    expires = min(max(1, time + lifetime), LATEST_TIME) if lifetime else 0
    return replace(
        message, headers={**message.headers, "timestamp": str(time)}, expires=expires, schedule=None
    )
