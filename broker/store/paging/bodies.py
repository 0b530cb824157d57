"""Writes the bundles of large bodies, and reads the bodies back. docs/design/bundles.rst has the design."""

import asyncio
import contextlib
import errno
import itertools
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from functools import partial
from time import monotonic

import orjson
import structlog

from broker.background import Job, Retries
from broker.model import envelope
from broker.model.envelope import Envelope, Reference
from broker.model.errors import ClientError, Unavailable
from broker.store import bundles
from broker.store.bundles import Bundle
from broker.store.client.link import masking_trouble
from broker.store.cluster.slots import Slots
from broker.store.events.peers import Peers
from broker.store.paging.pages import MARKER, Pages, PageTrouble
from broker.store.paging.stores import Folder, PageStore
from broker.store.paging.token import Token

log = structlog.get_logger()

_MOST_KEPT, _KEPT_FOR = 64 * 2**20, 1  # bytes and seconds
_READERS = 2
_ROOM_PATIENCE, _ROOM_CHECK = 1, 0.01  # seconds
_CENSUS_PERIOD = 5  # seconds
_UNREADABLE = "the page store cannot be read, so large messages wait for it; the log says why"


class Bodies:
    """Decides whether large bodies may leave Redis, writes them, and gives them back for their stubs."""

    def __init__(self, slots: Slots, pages: Pages, token: Token, peers: Peers) -> None:
        self._state = slots.state
        self._pages = pages
        self._token = token
        self._peers = peers
        self._readers = asyncio.Semaphore(_READERS)
        self._short_of_room = asyncio.Lock()
        # These envelopes have just been written, and each is here with the time. The oldest is first.
        self._recent: OrderedDict[Reference, tuple[bytes, float]] = OrderedDict()
        self._recent_size = 0
        self._most_kept = min(_MOST_KEPT, slots.state.settings.max_node_memory // 8)
        self._forgetting: asyncio.TimerHandle | None = None
        self._is_shared = False  # Every node is known to have a page store.
        self._census = Job(slots.spawn, self._take_census, Retries((ClientError,)))
        peers.answerers.update(has_page_store=self._has_page_store, lacks_page_store=self._note_lack)

    # Whether bodies may leave Redis

    async def start(self) -> None:
        """Finds out whether every node could read this one's bundles, or tells those that write any."""
        with contextlib.suppress(ClientError):
            if self._pages.store:
                await self._take_census()
            elif self._pages.is_used_by_others:
                await self._peers.ask_others("lacks_page_store")
        if self._pages.store and not self._is_shared:
            self._census.run_within(_CENSUS_PERIOD)

    async def _has_page_store(self) -> bool:
        return self._pages.store is not None

    async def _note_lack(self) -> None:
        self._is_shared = False
        self._census.run_within(_CENSUS_PERIOD)

    async def _take_census(self) -> None:
        self._is_shared = all(await self._peers.ask_all("has_page_store"))
        if self._pages.store and not self._is_shared:
            self._census.run_within(_CENSUS_PERIOD)

    def branch_for_bundles(self) -> int | None:
        """Returns the branch that a new bundle is of, or None if bodies have to stay in Redis just now.

        A bucket is too slow. A folder may be the only copy, and so less safe than a Redis with replicas,
        unless the operator has vouched for it by giving a size.
        """
        is_as_safe = self._state.settings.page_bodies_over or not self._state.server.replicas.may_exist
        is_suitable = isinstance(self._pages.store, Folder) and self._is_shared and is_as_safe
        return self._token.branch if is_suitable and self._pages.is_writable else None

    # Writing

    def write(self, bundle: Bundle, then: Callable[[], object]) -> None:
        """Begins to write a bundle, and calls `then` once that is synced or is marked as having failed."""

        def on_done(is_synced: bool) -> None:
            bundle.has_failed = not is_synced
            then()

        bundle.written = len(bundle.numbers)
        self._pages.write_bundle(bundle, on_done)
        self._token.note_use()

    async def find_unfinished(self, slot: int, lease: str, earlier: int) -> list[str]:
        """Returns those of a dead node's next two bundles whose files it had opened."""
        first = bundles.name_for(slot, lease, earlier, self._token.branch)
        with contextlib.suppress(PageTrouble):
            if isinstance(self._pages.store, Folder):
                return [name for name in (first, bundles.name_after(first)) if await self._pages.exists(name)]
        return []

    # What has just been written

    def keep(self, bundle: Bundle) -> None:
        """Keeps what a batch has stored for a moment, so that a consumer which keeps up needs no file."""
        for stub, item in bundle.undelivered.items():
            if (reference := envelope.unpack(stub).reference()) and reference not in self._recent:
                self._recent[reference] = item, monotonic()
                self._recent_size += len(item)
        while self._recent_size > self._most_kept:
            self._forget(next(iter(self._recent)))
        if not self._forgetting:
            self._forgetting = asyncio.get_running_loop().call_later(_KEPT_FOR, self._forget_old)

    def _forget(self, reference: Reference) -> None:
        self._recent_size -= len(self._recent.pop(reference)[0])

    def _forget_old(self) -> None:
        too_old, self._forgetting = monotonic() - _KEPT_FOR, None
        for reference, _ in [*itertools.takewhile(lambda each: each[1][1] <= too_old, self._recent.items())]:
            self._forget(reference)
        if self._recent:
            self._forgetting = asyncio.get_running_loop().call_later(_KEPT_FOR, self._forget_old)

    def at_hand(self, stub: Envelope) -> Envelope | None:
        """Returns the whole message for a stub, if this node has just written its body."""
        reference = stub.reference()
        if not (reference and (kept := self._recent.get(reference))):
            return None
        return stub.with_body_of(kept[0])

    # Reading

    async def read(
        self, messages: list[Envelope], has_room: Callable[[int], bool] = lambda size: True
    ) -> list[Envelope]:
        """Returns the messages with a whole one in place of each stub.

        One whose body is damaged or missing comes with none, and says why. If the store is only away, this
        raises Unavailable. `has_room` says whether the node's connections could take up so many more bytes.
        """
        messages = [(each.is_stub and self.at_hand(each)) or each for each in messages]
        if not any(each.is_stub for each in messages):
            return messages
        try:
            async with self._turn(partial(has_room, (_READERS + 1) * sum(each.size for each in messages))):
                whole = await self._pages.use(partial(_read_bodies, messages))
        except PageTrouble as trouble:
            if "page_bodies" not in self._state.health.warnings:
                log.error("cannot read large bodies from the page store", cause=str(trouble))
            self._state.health.warn("page_bodies", _UNREADABLE)
            raise Unavailable(
                f"a message's body is in the page store, which cannot be read: {trouble}"
            ) from None
        self._state.health.clear("page_bodies")
        return whole

    @contextlib.asynccontextmanager
    async def _turn(self, has_room: Callable[[], bool]) -> AsyncIterator[None]:
        """Waits for one of the readers to be free, and for slow consumers to make room for what it reads.

        It does not wait long for room, since the node closes a consumer that makes none only at its limit.
        """
        async with self._readers:
            if has_room():
                yield
                return
        async with self._short_of_room:
            deadline = monotonic() + _ROOM_PATIENCE
            while not has_room() and monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(_ROOM_CHECK)
            yield

    async def read_if_stored(self, message: Envelope) -> Envelope | None:
        """Does as `read` for a message that the caller does not hold. Returns None if it has gone since."""
        if not message.is_stub:
            return message
        (whole,), reference = await self.read([message]), message.reference()
        slot = bundles.slot_of(reference.bundle) if reference else None
        if not (reference and reference.is_counted and whole.loss()) or slot is None:
            return whole
        with masking_trouble():
            record = await self._state.server.read(
                slot, "HGET", self._state.keys.bundles(slot), reference.bundle
            )
        counts = orjson.loads(record)["counts"] if record else []
        return whole if any(counts[reference.number - 1 : reference.number]) else None


def _read_bodies(messages: list[Envelope], store: PageStore, identity: str) -> list[Envelope]:
    """Does the work of `Bodies.read`. It blocks, and raises OSError if the store is away."""
    whole: list[Envelope] = []
    with contextlib.ExitStack() as files:
        readers: dict[str, bundles.Reader] = {}

        def read(stub: Envelope) -> Envelope:
            reference = stub.reference()
            if not reference or bundles.slot_of(reference.bundle) is None:
                return stub.without_body("its stub in Redis is damaged")
            name = reference.bundle
            try:
                if name not in readers:
                    readers[name] = bundles.Reader(files.enter_context(store.open(f"{identity}/{name}")))
                return stub.with_body(
                    readers[name].body(reference.number, stub.body_size, reference.checksum)
                )
            except ValueError as damage:
                return stub.without_body(f"it cannot be read from {name}, since {damage}")
            except OSError as error:
                is_missing = isinstance(error, FileNotFoundError)
                if not (is_missing or error.errno == errno.EIO):
                    raise
                store.read(f"{identity}/{MARKER}")  # It raises if the whole store has gone.
                return stub.without_body(f"the file {name} is {'missing' if is_missing else 'unreadable'}")

        whole += (read(each) if each.is_stub else each for each in messages)
    return whole
