"""Steps that are one op each, with typed arguments and results. Each op's contract is under lua/ops/."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, Literal, NamedTuple, Self, TypeVar

from broker.model import envelope
from broker.model.destination import Destination, group_of
from broker.model.envelope import Envelope
from broker.model.fate import EXPIRED
from broker.store.meters import durables_meter
from broker.store.ops.batch import Batch, Op, Step
from broker.store.ops.dedupe import digest
from broker.store.ops.publishing import Guarded
from broker.store.ops.routes import Route, spell_routes
from broker.store.records import StreamSlice, Turns

T = TypeVar("T")


class Key(str):
    """An argument of a Call that names a Redis key."""


class Call(Step, Generic[T]):
    """An op that is safe to run twice. It runs in the slot of its `queue`, or of `place`.

    Queues and keys among its arguments are declared, and one that is a function is given the batch.
    """

    repeatable = True
    result: T

    def __init__(
        self, op: str, read: Callable[[Any], T], place: Destination | None = None, **arguments: Any
    ) -> None:
        self.place = arguments.get("queue", place)
        self._op = {"op": op, **arguments}
        self._read = read
        self._on_result: Callable[[T], object] | None = None

    def then(self, on_result: Callable[[T], object]) -> Self:
        self._on_result = on_result
        return self

    def encode(self, batch: Batch) -> list[Op]:
        def declared(value: object) -> object:
            if isinstance(value, Destination):
                return batch.queue(value)
            return batch.key(value) if isinstance(value, Key) else value(batch) if callable(value) else value

        return [{name: declared(value) for name, value in self._op.items()}]

    def finish(self, results: Sequence[Any]) -> None:
        self.result = self._read(results[0])
        if self._on_result:
            self._on_result(self.result)


def _named(role: str, text: str) -> Callable[[Batch], int]:
    """Returns an argument for the key at home that a user's text has in this role."""
    return lambda batch: batch.key(f"{batch.names.in_slot(batch.slot, role)}:{digest(text)}")


def clock() -> Call[int]:
    """Reads Redis's time in µs. Any call also brings the node's bindings up to date."""
    return Call("clock", int)


def swap(key: str, old: str, new: str) -> Call[str]:
    """Changes a string at home, unless another node has changed it first. The result is what it now holds."""
    return Call("swap", bytes.decode, key=Key(key), old=old, new=new)


def lock(name: str, connection: str, place: Destination | None = None) -> Call[bool]:
    """Takes a name for a connection, unless another has it."""
    return Call("lock", bool, place, name=name, connection=connection)


def unlock(name: str, connection: str, place: Destination | None = None) -> Step:
    step = Call("unlock", bool, place, name=name, owner=lambda batch: f"{batch.lease} {connection}")
    step.cleanup = True
    return step


def own_client_id(client_id: str, owner: str, instead_of: str = "") -> Call[str]:
    """Makes a client id the owner's, unless it is another's than `instead_of`. The result is whose it is."""
    key, listed_in = _named("client_id", client_id), _named("client_ids", owner)
    return Call(
        "own_client_id", bytes.decode, key=key, listed_in=listed_in, owner=owner, instead_of=instead_of
    )


class Maker(NamedTuple):
    """The user who makes, joins or removes something that collects messages. See lua/owners.lua."""

    user: str = ""  # It is empty if the broker has no users.
    may_share: bool = False  # It may use one that is another's.
    may_adopt: bool = True  # It may use one that is nobody's.
    max_durables: int = 0

    def encode(self, batch: Batch) -> Op | bool:
        terms: Op = {"user": self.user, "may_share": self.may_share, "may_adopt": self.may_adopt}
        if self.max_durables:
            terms["charge"] = batch.meters.charge(durables_meter(self.user), self.max_durables, batch.slot, 1)
        return bool(self.user) and terms


NOBODY = Maker()


def bind(
    queue: Destination,
    routes: Iterable[Route],
    maker: Maker = NOBODY,
    *,
    sole: bool = False,
    keeps_backlog: bool = False,
) -> Call[bool]:
    """Has a queue take copies of topics. The result says whether it starts afresh."""
    return Call(
        "bind",
        bool,
        queue=queue,
        routes=spell_routes(routes),
        sole=sole,
        keeps_backlog=keeps_backlog,
        maker=maker.encode,
    )


def unbind(queue: Destination, maker: Maker) -> Call[bool]:
    return Call("unbind", bool, queue=queue, maker=maker.encode)


def unroute(queue: Destination, topics: Iterable[Destination]) -> Call[bool]:
    """Stops a plain queue taking copies of some topics. It keeps its messages."""
    return Call("unroute", bool, queue=queue, patterns=[topic.path for topic in topics])


def listen(advisories: Iterable[Destination]) -> Call[bool]:
    """Says which advisories this node's subscribers want."""
    return Call("listen", bool, lease=lambda batch: batch.lease, routes=spell_routes(map(Route, advisories)))


def mark(queue: Destination, field: Literal["kept", "paused"], on: bool) -> Call[bool]:
    return Call("mark", bool, queue=queue, field=field, on=on)


def delete(queue: Destination) -> Call[bool]:
    """Deletes a queue. The result is False if it has consumers, and so stays."""
    return Call("delete", bool, queue=queue)


def locate(stream: Destination, after: str, group: str = "", maker: Maker = NOBODY) -> Call[str]:
    """Turns an offset into the entry id after which to read, and starts a group there unless it exists."""
    of_group = (
        {"group": group, "group_queue": group_of(stream, group), "maker": maker.encode} if group else {}
    )
    return Call("locate", bytes.decode, None, queue=stream, after=after, **of_group)


class Entries(NamedTuple):
    envelopes: list[Envelope]
    last: str  # the entry id to go on after
    more: bool


def read_stream(stream: Destination, after: str, most: int, size: int) -> Call[Entries]:
    def read(result: Any) -> Entries:
        found = StreamSlice._make(result)
        return Entries([*map(envelope.unpack, found.items)], found.last.decode(), bool(found.has_more))

    return Call("read", read, queue=stream, after=after, count=most, size=size)


def tend(queue: Destination, *, unlisted: bool = False, sheds: bool = False) -> Step:
    """Does a slice of whatever time has made due on a queue. If it `sheds`, it applies a new cap too."""

    def rule(batch: Batch) -> Op:
        return batch.dead_letter_rule(queue, EXPIRED)

    return Call("tend", bool, queue=queue, dead_letter_rule=rule, unlisted=unlisted, sheds=sheds)


def take_turns(queue: Destination, count: int) -> Call[Turns]:
    """Asks for leave to deliver so many messages now, under the queue's max_rate."""
    return Call("take_turns", Turns._make, queue=queue, count=count)


def take_send_turns(user: str, rate: float, count: int) -> Call[Turns]:
    """Asks for leave to take so many of a user's SENDs now, under its max_send_rate."""
    return Call("take_send_turns", Turns._make, key=_named("paced", user), rate=rate, count=count)


def hold_places(user: str, quota: str, most: int, held: int, wanted: int) -> Call[int]:
    """Posts a user's places at this node under a quota, and asks for more. The result is how many more."""
    return Call("hold_places", int, field=f"places:{quota} {user}", most=most, held=held, wanted=wanted)


def barrier(queue: Destination) -> Step:
    """Finishes once the batch that is in flight for a queue has, with its claims."""
    step = Step()
    step.place, step.repeatable = queue, True
    return step


def _checkpoints(batch: Batch) -> int:
    return batch.key(batch.names.in_slot(batch.slot, "checkpoints"))


def checkpoint(target: Destination, job: str) -> Call[str]:
    """What the last `Advance` of a job that sends to `target` noted, or an empty string."""
    return Call(
        "checkpoint", bytes.decode, target, checkpoints=_checkpoints, job=digest(f"{target.path} {job}")
    )


class Advance(Guarded):
    """Steps that move a job's checkpoint from `old` to `new`. They are skipped if it is not at `old`."""

    def __init__(
        self,
        target: Destination,
        job: str,
        old: str,
        new: str,
        on_skip: Callable[[], None],
        steps: list[Step],
    ) -> None:
        super().__init__(target, steps)
        self._on_skip = on_skip
        self._terms = {"op": "advance", "job": digest(f"{target.path} {job}"), "old": old, "new": new}

    def guard(self, batch: Batch) -> Op:
        return {**self._terms, "checkpoints": _checkpoints(batch)}

    def finish(self, results: Sequence[Any]) -> None:
        if results[0] == 0:
            self._on_skip()
        else:
            super().finish(results[0])


def keep_login(token: str, record: str, lifetime_ms: int = 0) -> Call[bool]:
    """Stores a login to the console, or with an empty record forgets it."""
    return Call("keep_login", bool, key=_named("login", token), record=record or False, lifetime=lifetime_ms)


def find_login(token: str) -> Call[str]:
    return Call("find_login", bytes.decode, key=_named("login", token))
