"""Runs one connection's life: the handshake, its frames in order, flow control and the end.

Handlers raise, and `receive` alone answers. A client's mistake is explained to it. The broker's own is logged
in full and masked on the wire.

Frames are numbered as they are read, in `lane.frame`. A frame's receipt is written only when Redis has done
the work of that frame and of all before it, which `lane.first_unfinished` tells.
"""

import asyncio
import time
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import structlog

from broker.access import Permissions
from broker.delivery.broker import Broker
from broker.model.errors import BadLogin, ClientError, Code, Crashed
from broker.stomp import heartbeat
from broker.stomp.commands import HANDLERS, Commands
from broker.stomp.handshake import Handshake, NoSharedVersion
from broker.stomp.limits import Budget, Departures
from broker.stomp.write_buffer import Wire, WriteBuffer
from frames import Frame, FrameError, Limits, Parser, Version, encode

log = structlog.get_logger()

# Reading pauses while this much waits for Redis, or this many bytes of receipts for the client.
# Unread messages never pause it: the client may be blocked writing the ACKs that would relieve it.
_MOST_WAITING, _MOST_RECEIPTS = 2 * 2**20, 8 * 2**20
# More may wait if the frames are so large that only a few would, since a batch of them shares its syncs.
_MOST_WAITING_IF_HUGE, _HUGE_BODY = 8 * 2**20, 2**19
_DELIVERY_SIZE = 512  # An unanswered message is counted as this many bytes of memory.
_WRITE_PATIENCE = 1  # A closing connection gets this many seconds to take its last `auto` messages.
_TIME_SLICE = 0.02  # After this many seconds of one connection's frames, the others get a turn.
_TOKEN_DESTINATION = "/hoofbeat/token"  # A SEND to this renews the connection's token.
_STRANGERS_BODY_SIZE = 4096  # This limit holds until the login, since CONNECT has no use for a body.


class State(Enum):
    """A stage in a session's life. `_STATES` says which frames each takes, and which may follow it."""

    CONNECTING = auto()
    LOGGING_IN = auto()  # Frames wait in the parser while a password is checked.
    OPEN = auto()
    CLOSING = auto()  # No more frames are taken, and the last `auto` messages are being written.
    RELEASED = auto()  # The client is closed, and what it held is being requeued.
    ENDED = auto()  # The last frame has been written.


CONNECTING, LOGGING_IN, OPEN, CLOSING, RELEASED, ENDED = State


class _Rules(NamedTuple):
    """What a session may do in one state."""

    commands: tuple[str, ...]  # It takes these frames.
    successors: tuple[State, ...]


_STATES = {
    CONNECTING: _Rules(("CONNECT", "STOMP"), (LOGGING_IN, OPEN, CLOSING)),
    LOGGING_IN: _Rules((), (OPEN, CLOSING)),
    OPEN: _Rules((*HANDLERS, "DISCONNECT"), (CLOSING,)),
    CLOSING: _Rules((), (RELEASED,)),
    RELEASED: _Rules((), (ENDED,)),
    ENDED: _Rules((), ()),
}


class Session:
    """One STOMP connection, whatever carries it.

    The transport calls `receive`, `drained`, `input_ended` and `lost`, and is itself the session's `Wire`.
    The delivery layer calls `flush`, `annotate` and `fail`.
    """

    def __init__(
        self,
        wire: Wire,
        broker: Broker,
        budget: Budget,
        departures: Departures,
        on_login: Callable[["Session"], None],
        on_end: Callable[["Session"], None],
    ) -> None:
        settings = self._settings = broker.settings
        self.client = broker.admit(self)
        # A transport that has already checked the user's password sets this, and CONNECT then needs none.
        self.vouched_for: Permissions | None = None
        # If a bad frame ended the session, this is its error's type.
        self.mistake: type[ClientError] | None = None
        self._broker = broker
        self._wire = wire
        self._budget = budget
        self._departures = departures
        self._on_login = on_login
        self._on_end = on_end
        self._parser = Parser(Limits(_STRANGERS_BODY_SIZE, settings.max_header_size, settings.max_headers))
        self._buffer = WriteBuffer(wire, self.client.outflow, partial(broker.flush_soon, self))
        self.replies = self._buffer.replies  # These are the replies that have not been written yet.
        self._lane = self.client.lane
        self.commands = Commands(self.client, self._parser, self._buffer, broker)
        self._state = CONNECTING
        self.has_ended = False  # The session is closing, or past that.
        self._takes = _STATES[CONNECTING].commands
        self._silence = heartbeat.Watchdog(self._on_silence)
        self._reading = True
        # The session has had its time slice, or has to wait for its user's turn to send. So frames stay in
        # the parser until `_resume`.
        self._has_yielded = False
        self._held_back: Frame | None = None  # This SEND has been parsed, and waits for that turn.
        self._input_ended = False
        # The session may be large or paused, so `_regulate` runs at each read and write.
        self._is_watched = False
        self._has_crashed = False  # The client is the cause of the end, and did not say DISCONNECT.
        self._error: Frame | None = None
        self._timer = asyncio.get_running_loop().call_later(settings.connect_timeout, self._on_no_connect)

    @property
    def peer(self) -> str:
        return self._wire.peer

    def _enter(self, state: State) -> bool:
        """Moves to a state. Returns False, and changes nothing, if that cannot follow the present one."""
        if state not in _STATES[self._state].successors:
            return False
        self._state, self._takes = state, _STATES[state].commands
        self.has_ended = state in (CLOSING, RELEASED, ENDED)
        return True

    # Calls from the transport

    def receive(self, data: bytes) -> None:
        """Takes bytes from the socket, and handles the frames that they complete.

        It stops early if the session closes, has to wait for a login or a turn, or has used up its time
        slice.
        """
        if self.has_ended:
            return
        self._silence.active = True
        lane, parser, deadline = self._lane, self._parser, 0.0
        parser.add(data)
        try:
            while (parser.buffered or self._held_back) and self._takes and not self._has_yielded:
                lane.frame += 1
                if (self._held_back or not self.commands.take_repeats()) and not self._take_frame():
                    break
                if parser.buffered and (now := time.monotonic()) > (
                    deadline := deadline or now + _TIME_SLICE
                ):
                    self._has_yielded = self._is_watched = True
                    asyncio.get_running_loop().call_soon(self._resume)
        except FrameError as error:
            if error.receipt is not None:
                self._buffer.add_receipt(lane.frame, error.receipt)
            self._has_crashed, self.mistake = True, ClientError
            self.fail(ClientError(str(error)), lane.frame)
        except NoSharedVersion as error:
            self.fail(error, lane.frame, version=",".join(Version))
        except ClientError as error:
            self._has_crashed, self.mistake = True, type(error)
            self.fail(error, lane.frame)
        except Exception:
            log.exception("a frame's handler crashed", connection=self.client.id)
            self.fail(Crashed(), lane.frame)
        if self._state is OPEN:  # Work that the broker records between frames must hold back no receipt.
            lane.frame += 1
        if self.replies and self.replies[0][0] < lane.first_unfinished:
            self.flush()
        # Repeated frames can grow only these parts of what `_regulate` counts.
        growing = parser.buffered + lane.cost + lane.cost_routed + self._buffer.reply_bytes
        if self._is_watched or growing >= self._budget.negligible or self._budget.is_backed_up:
            self._regulate()

    def _take_frame(self) -> bool:
        """Parses one frame in full and handles it. Returns False if none has arrived, or it has to wait."""
        self.commands.is_between_jobs = False
        self._is_watched = True  # A frame that is parsed in full may take memory of any kind.
        if not (frame := self._held_back or self._parser.read()):
            return False
        self._held_back, is_send = None, frame.command == "SEND" and self._state is OPEN
        if is_send and (pace := self.client.holdings.pace):
            if pace.turns() <= 0:
                self._held_back, self._has_yielded = frame, True
                pace.wait(self._resume)
                return False
            pace.spend(1)
        if has_receipt := "receipt" in frame.headers:
            self._buffer.add_receipt(self._lane.frame, frame.headers.pop("receipt").strip())
        if frame.command not in self._takes:
            self._refuse_command(frame)
        elif is_send and frame.headers.get("destination") == _TOKEN_DESTINATION:
            self._lane.wait_for(
                partial(self._renew_token, frame.body.decode(errors="replace")), len(frame.body)
            )
        elif handler := HANDLERS.get(frame.command):
            handler(self.commands, frame)
        elif frame.command == "DISCONNECT":
            self._close("DISCONNECT")
        else:
            self._connect(frame)
        if has_receipt:
            self._lane.hurry()
        return True

    def _resume(self) -> None:
        """Goes on with the frames that were left in the parser during a login, or since it yielded."""
        self._has_yielded = False
        self.receive(b"")
        if self._input_ended:
            self._on_input_ended()

    @property
    def _has_unread_frames(self) -> bool:
        return self._state is LOGGING_IN or (self._has_yielded and not self.has_ended)

    def drained(self) -> None:
        """Notes that the kernel has taken all that was written, so the client may be given more."""
        if self._buffer.messages:
            self.flush()  # The connection is not drained until these messages are written too.
        else:
            self._buffer.drained()
            self._note_drained()
            self._regulate()

    def _note_drained(self) -> None:
        self.client.drained()
        if self._state is CLOSING:
            self._release()

    def input_ended(self) -> None:
        """Notes that the client has sent all that it will. It may still be reading."""
        self._departures.add(self._on_input_ended)

    def lost(self, reason: str, *, has_crashed: bool = True) -> None:
        """Notes that the connection has gone.

        `has_crashed` says whether a message it held may be to blame.
        """
        self._departures.add(partial(self._on_lost, reason, has_crashed))

    def _on_input_ended(self) -> None:
        self._input_ended = True
        if not self._has_unread_frames:
            self._has_crashed = True
            self._close("the client closed the socket")

    def _on_lost(self, reason: str, has_crashed: bool) -> None:
        self._input_ended = True
        if not self._has_unread_frames:  # Otherwise `_resume` closes the session once they are handled.
            self._has_crashed = has_crashed
            self._close(reason)
            self._release()

    # The handshake

    def _connect(self, frame: Frame) -> None:
        """Handles CONNECT. The session opens at once, or after its credentials are checked in a task."""
        handshake = Handshake.read(frame, self._settings)
        accounts, registrar = self._broker.accounts, self._broker.store.registrar
        address = self.peer.rpartition(":")[0]
        common_name = self._wire.common_name() if self._settings.tls_login else ""

        def recognise() -> Permissions | None:
            login = accounts.name_among(handshake.logins)
            certified = (
                accounts.certified(common_name, login, handshake.passwords[0]) if common_name else None
            )
            return certified or accounts.recognise(login, handshake.passwords, address)

        if permissions := self.vouched_for or (not registrar.may_be_behind and recognise()):
            self._open(handshake, permissions)
            return

        async def log_in() -> None:
            try:
                await registrar.catch_up()
                login = accounts.name_among(handshake.logins)
                permissions = recognise() or await accounts.log_in(
                    login, handshake.passwords, address, common_name=common_name
                )
            except BadLogin as error:
                self.fail(error, self._lane.frame if self._state is LOGGING_IN else None)
            except Exception:  # It must end this connection only, and a failed task would stop the node.
                log.exception("a login crashed", connection=self.client.id)
                self.fail(Crashed())
            else:
                if self._state is LOGGING_IN:
                    self._open(handshake, permissions)
                    self._resume()

        self._enter(LOGGING_IN)
        self._broker.store.spawn(log_in())

    def _open(self, handshake: Handshake, permissions: Permissions) -> None:
        """Answers a CONNECT that has been accepted, and starts the heart-beats."""
        settings, frame_number = self._settings, self._lane.frame
        self._end_with_token(permissions)
        self._on_login(self)
        self.client.introduce(permissions, handshake.logins[0], handshake.client_id, self.peer)
        self._parser.limits = Limits(settings.max_body_size, settings.max_header_size, settings.max_headers)
        self._parser.version = self._buffer.version = handshake.version
        receipt = self._buffer.withhold_replies(frame_number)
        self._buffer.greet(
            frame_number, handshake.answer(self.commands.dialect.server, self.client.id, receipt)
        )
        # The broker beats at about half the agreed interval, since clients allow little slack.
        if handshake.sends_ms:
            self._buffer.heartbeat.start(handshake.sends_ms / 4000, ticks=1)
        if handshake.expects_ms:
            self._silence.start(handshake.expects_ms / 4000, ticks=4 * settings.heartbeat_grace)
        self._enter(OPEN)
        log.debug("connection opened", connection=self.client.id, peer=self.peer, user=permissions.name)

    def _end_with_token(self, permissions: Permissions) -> None:
        """Has the session end when its token does, if it has one, in place of any earlier deadline."""
        self._timer.cancel()
        if token := permissions.token:
            error = ClientError("the token has expired", Code.LOGIN_ENDED)
            self._timer = asyncio.get_running_loop().call_later(token.expires - time.time(), self.fail, error)

    async def _renew_token(self, text: str) -> None:
        permissions = await self._broker.accounts.renew(self.client.permissions, text)
        if self._state is OPEN:
            self._end_with_token(permissions)
            self.client.review(permissions)

    def _refuse_command(self, frame: Frame) -> None:
        """Raises the error that explains why this frame is not taken in the present state."""
        if self._state is CONNECTING:
            raise ClientError(f"the first frame must be CONNECT, not {frame.command}")
        if frame.command in ("CONNECT", "STOMP"):
            raise ClientError("the connection is already open")
        raise ClientError(f"{frame.command} is a frame that only a broker sends")

    def _on_no_connect(self) -> None:
        self.fail(ClientError(f"no CONNECT came within {self._settings.connect_timeout:g} s", Code.TIMED_OUT))

    def _on_silence(self) -> None:
        """Fails a client that has missed its heart-beats, unless it is the broker that stopped reading."""
        if self._reading:
            self._has_crashed = True
            reason = "missed heart-beats: the client sent nothing for longer than it promised"
            self.fail(ClientError(reason, Code.TIMED_OUT))

    # Calls from the delivery layer

    def annotate(self, frame: int, headers: dict[str, str]) -> None:
        """Adds headers to the RECEIPT of the frame with this number."""
        self._buffer.annotate(frame, headers)

    def has_room_for(self, size: int) -> bool:
        return self._budget.has_room_for(size)

    def flush(self) -> None:
        """Writes the replies that are due and the messages that wait, in one write to the socket."""
        if self._state is not OPEN:
            self._flush_before_or_after_open()
            return
        buffer, client = self._buffer, self.client
        is_drained = buffer.flush(self._lane.first_unfinished if self.replies else 0)
        if is_drained and (client.outflow.congested or client.unacked.unwritten):
            client.drained()
        # Deliveries can grow only these parts of the connection's memory.
        growing = buffer.message_bytes + client.lag.size + _DELIVERY_SIZE * len(client.unacked.by_token)
        if self._is_watched or growing >= self._budget.negligible:
            self._regulate()

    def _flush_before_or_after_open(self) -> None:
        """Does `flush` for a session that is not open, and ends one whose last work Redis has done."""
        if self._state is ENDED:
            return
        due_before = self._lane.first_unfinished
        if not (self._state is RELEASED and self.client.is_introduced):
            # A DISCONNECT's receipt has to wait for the requeue, and a CONNECT's goes into CONNECTED.
            due_before = min(due_before, self._lane.frame)
        if self._buffer.flush(due_before):
            self._note_drained()
        if self._state is RELEASED and self._lane.is_idle:
            self._end()
        else:
            self._regulate()

    def fail(self, error: ClientError, frame: int | None = None, **more: str) -> None:
        """Closes the session, with an ERROR as its last frame. `more` has further headers for that.

        `frame` is the number of the frame at fault, if one is. Neither it nor any later frame gets a RECEIPT.
        """
        if self.has_ended and frame is None:
            return
        reason, retry = str(error), str(error.code.may_pass).lower()
        headers = {"message": reason, "code": error.code.value, "retry": retry, **more}
        headers |= {"content-type": "text/plain", "content-length": ""}
        # Redis may refuse a frame that came before the one the session has already failed on.
        if frame is not None and (receipt := self._buffer.withhold_replies(frame)) is not None:
            headers["receipt-id"] = receipt
        self._error = Frame("ERROR", headers, f"{reason}\n".encode())
        if self.has_ended:
            log.warning("frames failed after the close", connection=self.client.id, reason=reason)
        self._close(reason)

    def memory(self) -> int:
        """Returns about how many bytes the connection holds, apart from its work that waits for Redis."""
        buffer, client = self._buffer, self.client
        return (
            (self._parser.buffered + buffer.message_bytes + buffer.reply_bytes)
            + (client.subscriptions_size + client.transactions.size + client.lag.size)
            + _DELIVERY_SIZE * len(client.unacked.by_token)
            + (len(self._held_back.body) if self._held_back else 0)
        )

    def _regulate(self) -> None:
        """Holds the connection to its limits on memory, and stops reading it while too much waits."""
        buffer, reading, is_counted = self._buffer, True, False
        waiting = self._lane.cost + self._lane.cost_routed
        # A closing connection is read too: closing with unread input would reset it and lose the ERROR.
        if not self.has_ended:
            is_counted = self._budget.update(self, self.memory(), waiting)
            most = _MOST_WAITING_IF_HUGE if self._parser.body_length > _HUGE_BODY else _MOST_WAITING
            has_room = waiting < most and not (waiting and self._budget.is_backed_up)
            is_paused = self._has_yielded or self._state is LOGGING_IN
            self.client.unacked.is_input_held_up = is_paused or not has_room
            reading = self.has_ended or (has_room and not is_paused and buffer.reply_bytes < _MOST_RECEIPTS)
        self._is_watched = is_counted or not reading
        if reading != self._reading:
            self._reading = reading
            self._silence.reset()
            self._wire.set_reading(reading)

    # The end

    def _close(self, reason: str) -> None:
        """Stops taking frames and delivering.

        The work of earlier frames is finished, and `_release` follows.
        """
        # A connection that never sent a byte is most likely a health check.
        is_probe = self._state is CONNECTING and not (self._lane.frame or self._error)
        if not self._enter(CLOSING):
            return
        self._parser = self.commands.parser = Parser()  # This frees an unfinished frame.
        self._held_back = None
        self._budget.forget(self)
        if self._error:
            report = log.warning
        elif is_probe:
            report = log.debug
        else:
            report = log.info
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
        self.client.stop(has_crashed=self._has_crashed)
        self._regulate()
        if self.client.unacked.unwritten:
            self._timer = asyncio.get_running_loop().call_later(_WRITE_PATIENCE, self._release)
        else:
            self._release()

    def _release(self) -> None:
        """Closes the delivery client, which releases its pending lists.

        `_end` follows when Redis has done so.
        """
        if not self._enter(RELEASED):
            return
        self._timer.cancel()
        self.client.close()
        # While Redis is away the requeue waits in the lane, and the socket need not wait with it.
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(2 * self._settings.redis_timeout, self._end)
        loop.call_soon(self.flush)

    def _end(self) -> None:
        """Writes the ERROR, if there is one, and closes the transport."""
        self._enter(ENDED)
        self._timer.cancel()
        self._buffer.heartbeat.stop()
        if self._error:
            self._buffer.write(encode(self._error, self._buffer.version))
        self._wire.finish()
        self._on_end(self)
