"""Runs the drain of one of a bridge's flows for ever, and begins it again after any failure."""

import contextlib
import json
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from broker.bridge.backlogs import Drain
from broker.bridge.errors import BrokerError, MoveError, Refused
from broker.bridge.lines import Line, Rules
from broker.bridge.link import Address, Link
from broker.bridge.source import Backlog, Durable, Peer, Product, is_in_use
from broker.bridge.targets import Importer, Sender, Target
from broker.model.destination import Kind
from broker.model.flow import SUBSCRIPTION_NAME, Flow
from broker.model.stomp_url import StompUrl

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 3  # seconds between attempts
_IMPORT_TIMEOUT = 30  # seconds
# These list the bridges that a message has crossed, and name the topic in which it did so. The second keeps a
# message that an application has passed on to another topic, headers and all, from being taken for an echo.
_BRIDGES_HEADER, _TOPIC_HEADER = "bridged-by", "bridged-topic"


@dataclass(frozen=True, slots=True, repr=False)
class Plan:
    """What a node tells a bridge's process. The first fields are those of the `[[bridges]]` table."""

    url: str
    passcode: str | None
    passcode_file: str | None
    ca_file: str | None
    cert_file: str | None
    product: str | None
    max_hops: int
    group_from: str | None
    take_empty: bool
    flows: list[Any]
    virtual_host: str  # This is the node's own.
    door: int  # This is the descriptor through which `Home` passes sockets to the node.
    patience: float  # The process ends if the node is silent for so many seconds.

    def address(self) -> Address:
        """Returns the other broker's address. Files are read anew each time, since they may be rotated."""
        passcode = self.passcode or ""
        try:
            if self.passcode_file:
                passcode = Path(self.passcode_file).read_text(encoding="utf-8-sig").strip()
            url = StompUrl.parse(self.url, passcode)
        except OSError as error:
            raise MoveError(f"cannot read passcode_file: {error.strerror}") from None
        except ValueError:
            raise MoveError("passcode_file must hold one line of UTF-8") from None
        return Address.of(url, "the other broker", self.ca_file, self.cert_file)


class Home:
    """Reaches the node that runs the bridge, with no port and no login, by handing it one end of a socket."""

    def __init__(self, door: socket.socket, virtual_host: str) -> None:
        self._door = door
        address = Address(StompUrl("", 0, virtual_host), "this broker", dial=partial(self._dial, b"stomp"))
        self.peer = Peer(address, Product.HOOFBEAT)

    def _dial(self, purpose: bytes) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._door, [purpose], [theirs.fileno()])
        return ours

    def import_lines(self, address: str, lines: bytes) -> Iterator[int]:
        """Does an `Importer`'s request."""
        try:
            with self._dial(b"import") as connection, connection.makefile("rb") as reports:
                connection.settimeout(_IMPORT_TIMEOUT)
                connection.sendall(address.encode() + b"\n" + lines)
                connection.shutdown(socket.SHUT_WR)
                for report in map(json.loads, reports):
                    if "error" in report:
                        raise Refused(f"this broker says: {report['error']}")
                    if "done" in report:
                        return
                    yield report["count"]
        except (OSError, ValueError):
            pass
        raise MoveError("this broker has not confirmed the messages")

    def check_is_another(self, client_id: str) -> None:
        """Raises MoveError if a client id that is in use at the other broker is in use here too."""
        try:
            with Link(self.peer.address, client_id):
                pass
        except BrokerError as error:
            raise MoveError("its url leads back to this broker") if is_in_use(error) else error from None


class _Relay:
    """Passes a topic's messages on to a target and marks them, but drops those that have come far enough."""

    def __init__(self, target: Target, flow: Flow, max_hops: int) -> None:
        self._target = target
        self._flow = flow
        self._max_hops = max_hops

    def keep_alive(self) -> None:
        self._target.keep_alive()

    def close(self) -> None:
        self._target.close()

    def _crossed(self, line: Line) -> list[str]:
        headers = line["headers"]
        is_marked = headers.get(_TOPIC_HEADER) == self._flow.destination.name
        return [*filter(None, headers.get(_BRIDGES_HEADER, "").split(","))] if is_marked else []

    def passes(self, line: Line) -> bool:
        crossed = self._crossed(line)
        return len(crossed) < self._max_hops and self._flow.bridge not in crossed

    def _marked(self, line: Line) -> Line:
        bridges = ",".join([*self._crossed(line), self._flow.bridge])
        marks = {_BRIDGES_HEADER: bridges, _TOPIC_HEADER: self._flow.destination.name}
        return line | {"headers": line["headers"] | marks}

    def store(self, address: str, lines: list[Line]) -> Iterator[int]:
        places = [place for place, line in enumerate(lines) if self.passes(line)]
        if places:
            for count in self._target.store(address, [self._marked(lines[place]) for place in places]):
                yield places[count] if count < len(places) else len(lines)
        yield len(lines)


class Carrier:
    """Carries one flow, in a thread of its own. It is the overseer of its drains."""

    def __init__(self, plan: Plan, flow: Flow, home: Home, stop: threading.Event) -> None:
        self._plan = plan
        self._flow = flow
        self._home = home
        self._stop = stop
        self._relay: _Relay | None = None
        self._pause = _FIRST_PAUSE
        self._state, self._cause = "starting", ""
        self._carried = 0
        self._caught_up = 0.0
        self._left: set[str] = set()
        self._why_left = ""

    def progress(self) -> dict[str, object]:
        """Returns what the node is told of the flow. Any thread may call it."""
        return {
            "state": self._state,
            "cause": self._cause or (self._why_left if self._left else ""),
            "carried": self._carried,
            "caught_up": self._caught_up,
            "left": len(self._left),
        }

    def run(self) -> None:
        while not self._stop.is_set():
            try:
                self._drain().run()
            except MoveError as failure:
                with contextlib.suppress(MoveError):
                    self.wait_for_target(failure)

    def _drain(self) -> Drain:
        plan, flow, home = self._plan, self._flow, self._home
        named = Product[plan.product.upper()] if plan.product else None
        other = Peer.identify(plan.address(), named, "`product`", home.check_is_another)
        destination, is_topic = flow.destination, flow.destination.kind is Kind.TOPIC
        durable = Durable(flow.client_id, SUBSCRIPTION_NAME, "") if is_topic else None
        target: Target
        if flow.direction == "outbound":
            source, target = home.peer, Sender(other)
            backlog = Backlog(str(destination), other.spell_as_target(destination, flow.typed), durable)
        else:  # An import can store a queue's messages just as they are, but cannot publish.
            source, target = other, Sender(home.peer) if is_topic else Importer(home.import_lines)
            address = str(destination) if is_topic else other.target_of(destination, flow.typed)
            backlog = Backlog(other.spell(destination, flow.typed), address, durable)
        if is_topic:
            target = self._relay = _Relay(target, flow, plan.max_hops)
        self._left = set()
        return Drain(source, backlog, Rules(plan.group_from, plan.take_empty), target, self, None, self._stop)

    def _note_success(self) -> None:
        self._state, self._cause, self._pause = "running", "", _FIRST_PAUSE

    # The `Overseer`

    def note_moved(self, lines: list[Line]) -> None:
        self._carried += sum(map(self._relay.passes, lines)) if self._relay else len(lines)
        self._note_success()

    def note_caught_up(self, as_of: float) -> None:
        self._caught_up = as_of
        self._note_success()

    def note_left(self, message_id: str, reason: str) -> None:
        self._why_left = f"{message_id} stays at the source: {reason.replace('--take-empty', 'take_empty')}"
        self._left.add(message_id)

    def note_stuck(self, reason: str) -> None:
        """Does nothing. Like `note_silence`, it is only for a drain that has an idle time."""

    def note_silence(self) -> None:
        pass

    def wait_for_target(self, failure: MoveError) -> None:
        self._state, self._cause = "retrying", str(failure)
        pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        if self._stop.wait(pause):
            raise failure
