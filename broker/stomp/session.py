"""One connection's life: the handshake, frames in order, flow control and the end.

Handlers raise, and `receive` alone answers. A client's mistake is explained to it. The broker's own
is logged in full and masked on the wire.
"""

import asyncio
import time
from collections.abc import Callable
from functools import partial

import structlog

from broker.access import Permissions
from broker.delivery.hub import Hub
from broker.model.errors import INTERNAL_ERROR, BadLogin, ClientError
from broker.stomp import heartbeat
from broker.stomp.budget import Budget
from broker.stomp.commands import Commands
from broker.stomp.departures import Departures
from broker.stomp.handshake import Handshake, NoSharedVersion
from broker.stomp.outbox import Outbox, Wire
from frames import Frame, FrameError, Limits, Parser, Version, encode

log = structlog.get_logger()

# Reading pauses while this much waits for Redis, or this many bytes of receipts for the client.
# Unread messages never pause it: the client may be blocked writing the ACKs that would relieve it.
_MOST_WAITING, _MOST_RECEIPTS = 2 * 2**20, 8 * 2**20
_WRITE_PATIENCE = 1  # seconds that a closing connection gets to take its last `auto` messages
_TIME_SLICE = 0.02  # seconds of frames before other connections get a turn
_FEWEST_REPEATED_BYTES, _FEWEST_REPEATS, _LONGEST_LOOK_GAP = 256, 4, 1000
_STRANGERS_BODY_SIZE = 4096  # before CONNECT, which has no use for a body


class Session:
    def __init__(
        self,
        wire: Wire,
        hub: Hub,
        budget: Budget,
        departures: Departures,
        on_end: Callable[["Session"], None],
    ) -> None:
        settings = self._settings = hub.settings
        self.client = hub.admit(self)
        self.peer = wire.peer
        self.vouched_for: Permissions | None = None  # by a carrier that has already checked the password
        self._hub = hub
        self._wire = wire
        self._budget = budget
        self._departures = departures
        self._on_end = on_end
        self._parser = Parser(Limits(_STRANGERS_BODY_SIZE, settings.max_header_size, settings.max_headers))
        self._outbox = Outbox(wire, partial(hub.flush_soon, self))
        self._lane = self.client.lane
        self._handlers = {"CONNECT": self._connect, "STOMP": self._connect}
        self._commands: Commands | None = None
        self._look_gap = self._frames_until_look = 0
        self._silence = heartbeat.Watchdog(self._on_silence)
        self._reading = True
        self._suspended = False  # frames stay in the parser until `_resume`
        self._input_ended = False
        self._closing = False  # no more frames are taken
        self._released = False  # the client has been closed
        self._ended = False  # the last frame has been written
        self._error: Frame | None = None
        self._timer = asyncio.get_running_loop().call_later(
            settings.connect_timeout, self.fail, f"no CONNECT came within {settings.connect_timeout:g} s"
        )

    # From the wire

    def receive(self, data: bytes) -> None:
        if self._closing:
            return
        self._silence.active = True
        frames = self._parser.feed(data)
        if self._suspended:
            return
        lane, clock = self._lane, time.monotonic
        deadline = clock() + _TIME_SLICE
        try:
            for frame in frames:
                lane.ticket += 1
                if has_receipt := "receipt" in frame.headers:
                    self._outbox.add_receipts(lane.ticket, [frame.headers.pop("receipt").strip()])
                self._handlers.get(frame.command, self._refuse_command)(frame)
                if self._closing:
                    return
                if self._suspended:
                    self._regulate()
                    return
                self._frames_until_look -= 1
                if self._frames_until_look <= 0:
                    self._look_for_repeats(frame, has_receipt)
                if clock() > deadline:
                    self._suspended = True
                    asyncio.get_running_loop().call_soon(self._resume)
                    break
        except FrameError as error:
            lane.ticket += 1
            if error.receipt is not None:
                self._outbox.add_receipts(lane.ticket, [error.receipt])
            self.fail(str(error), lane.ticket)
        except NoSharedVersion as error:
            self.fail(str(error), lane.ticket, version=",".join(Version))
        except ClientError as error:
            self.fail(str(error), lane.ticket)
        except Exception:
            log.exception("a frame's handler crashed", connection=self.client.id)
            self.fail(INTERNAL_ERROR, lane.ticket)
        # Steps that the broker records between frames must not hold back an earlier frame's receipt.
        lane.ticket += 1
        if self._outbox.awaits_receipts:
            lane.hurry()
        self.flush()

    def _look_for_repeats(self, frame: Frame, has_receipt: bool) -> None:
        """A look costs a few frames' time, so a client whose frames all differ is looked at ever less."""
        if self._commands and self._parser.unread >= _FEWEST_REPEATED_BYTES:
            paid_off = self._commands.take_repeats(frame, has_receipt, self._parser) >= _FEWEST_REPEATS
            self._look_gap = 0 if paid_off else min(2 * self._look_gap + 1, _LONGEST_LOOK_GAP)
            self._frames_until_look = self._look_gap

    @property
    def owes_a_receipt(self) -> bool:
        return self._outbox.awaits_receipts

    def _resume(self) -> None:
        self._suspended = False
        self.receive(b"")
        if self._input_ended:
            self._on_input_ended()

    def drained(self) -> None:
        if self._outbox.has_unflushed_messages:
            self.flush()  # they have to be written too
        else:
            self._note_drained()
            self._regulate()

    def _note_drained(self) -> None:
        was_congested = self._outbox.congested
        self._outbox.drained()
        self.client.drained(was_congested=was_congested)
        if self._closing:
            self._release()

    def input_ended(self) -> None:
        """The client has sent all it will, and may still be reading."""
        self._departures.add(self._on_input_ended)

    def lost(self, reason: str) -> None:
        self._departures.add(partial(self._on_lost, reason))

    def _on_input_ended(self) -> None:
        self._input_ended = True
        if not self._suspended:
            self._close("the client closed the socket")

    def _on_lost(self, reason: str) -> None:
        if self._suspended and not self._closing:  # frames that were read are still to be finished
            self._input_ended = True
            return
        self._close(reason)
        self._release()

    # The handshake

    def _connect(self, frame: Frame) -> None:
        handshake = Handshake.read(frame, self._settings)
        login = self._hub.accounts.name_among(handshake.logins)
        credentials = login, handshake.passwords, self.peer.rpartition(":")[0]
        if permissions := self.vouched_for or self._hub.accounts.recognise(*credentials):
            self._open(handshake, permissions)
            return

        async def log_in() -> None:
            try:
                permissions = await self._hub.accounts.log_in(*credentials)
            except BadLogin as error:
                self.fail(str(error), None if self._closing else self._lane.ticket)
            else:
                if not self._closing:
                    self._open(handshake, permissions)
                    self._resume()

        self._suspended = True
        self._hub.store.spawn(log_in())

    def _open(self, handshake: Handshake, permissions: Permissions) -> None:
        settings, ticket = self._settings, self._lane.ticket
        self._timer.cancel()
        self.client.introduce(permissions, handshake.logins[0], handshake.client_id, self.peer)
        self._parser.limits = Limits(settings.max_body_size, settings.max_header_size, settings.max_headers)
        self._parser.version = self._outbox.version = handshake.version
        receipt = self._outbox.withhold_receipts(ticket)
        self._outbox.greet(ticket, handshake.answer(settings.server_name, self.client.id, receipt))
        # The broker beats at about half the agreed interval, since clients allow little slack.
        if handshake.sends_ms:
            self._outbox.heartbeat.start(handshake.sends_ms / 4000, ticks=1)
        if handshake.expects_ms:
            self._silence.start(handshake.expects_ms / 2000, ticks=2 * settings.heartbeat_grace)
        self._commands = Commands(self.client, self._outbox, settings)
        self._handlers = {
            **self._commands.handlers,
            "DISCONNECT": self._disconnect,
        }
        log.debug("connection opened", connection=self.client.id, peer=self.peer, user=permissions.name)

    def _refuse_command(self, frame: Frame) -> None:
        if "CONNECT" in self._handlers:
            raise ClientError(f"the first frame must be CONNECT, not {frame.command}")
        if frame.command in ("CONNECT", "STOMP"):
            raise ClientError("the connection is already open")
        raise ClientError(f"{frame.command} is a frame that only a broker sends")

    def _on_silence(self) -> None:
        if self._reading:
            self.fail("missed heart-beats: the client sent nothing for longer than it promised")

    # The client's outlet

    @property
    def congested(self) -> bool:
        return self._outbox.congested

    def annotate(self, ticket: int, headers: dict[str, str]) -> None:
        self._outbox.annotate(ticket, headers)

    def flush(self) -> None:
        if self._ended:
            return
        is_drained = self._outbox.flush(self._due_before() if self._outbox.awaits_steps else 0)
        if self._released and self._lane.is_idle:
            self._end()
            return
        if is_drained:
            self._note_drained()
        self._regulate()

    def _due_before(self) -> float:
        # A DISCONNECT's receipt has to wait for the requeue, and a CONNECT's goes into CONNECTED.
        if (self._closing and not self._released) or not self.client.is_introduced:
            return min(self._lane.first_unfinished, self._lane.ticket)
        return self._lane.first_unfinished

    def fail(self, reason: str, ticket: int | None = None, **more: str) -> None:
        if self._closing and ticket is None:
            return
        # Redis may refuse a frame that came before the one the session has already failed on.
        headers = {"message": reason, **more, "content-type": "text/plain", "content-length": ""}
        if ticket is not None and (receipt := self._outbox.withhold_receipts(ticket)) is not None:
            headers["receipt-id"] = receipt
        self._error = Frame("ERROR", headers, f"{reason}\n".encode())
        if self._closing:
            log.warning("frames failed after the close", connection=self.client.id, reason=reason)
        self._close(reason)

    def _regulate(self) -> None:
        waiting = self._lane.backlog
        if not self._closing:
            held = self._parser.buffered + self._outbox.size + self.client.memory
            self._budget.update(self, held, waiting)
        has_room = waiting < _MOST_WAITING and not (waiting and self._budget.is_backed_up)
        # A closing connection is read too: closing with unread input would reset it and lose the ERROR.
        reading = self._closing or (
            has_room and not self._suspended and self._outbox.receipt_bytes < _MOST_RECEIPTS
        )
        if reading != self._reading:
            self._reading = reading
            self._silence.reset()
            self._wire.set_reading(reading)

    # The end

    def _disconnect(self, frame: Frame) -> None:
        self._close("DISCONNECT")

    def _close(self, reason: str) -> None:
        """Take no more frames. Those already read are finished, and then what is held is requeued."""
        if self._closing:
            return
        self._closing = True
        self._parser = Parser()  # frees an unfinished frame
        self._budget.forget(self)
        report = log.warning if self._error else log.info
        lost = {"lost_to_lag": dropped} if (dropped := self.client.lag.dropped) else {}
        report(
            "connection closed",
            connection=self.client.id,
            peer=self.peer,
            user=self.client.permissions.name or None,
            reason=reason,
            **lost,
        )
        self._silence.stop()
        self._timer.cancel()
        self.client.stop()
        self._regulate()
        if self.client.has_unwritten_messages:
            self._timer = asyncio.get_running_loop().call_later(_WRITE_PATIENCE, self._release)
        else:
            self._release()

    def _release(self) -> None:
        if self._released:
            return
        self._released = True
        self._timer.cancel()
        self.client.close()
        # While Redis is away the requeue waits in the lane, and the socket need not wait with it.
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(2 * self._settings.redis_timeout, self._end)
        loop.call_soon(self.flush)

    def _end(self) -> None:
        self._ended = True
        self._timer.cancel()
        self._outbox.heartbeat.stop()
        if self._error:
            self._outbox.write(encode(self._error, self._outbox.version))
        self._wire.finish()
        self._on_end(self)
