"""Runs a handler on each message of a destination.

A Worker is so many consumers, each with a thread and a connection of its own. The broker gives a group's
messages to one consumer, so they keep their order however many handlers run, through retries too. A consumer
answers only on the connection that delivered the message, and reconnects only once its handler has returned.
"""

import asyncio
import contextlib
import inspect
import math
import os
import re
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import Unpack

from hoofbeat.connection import Connection
from hoofbeat.dialer import LOCALHOST, Dialer, Hosts, Options, log, pauses
from hoofbeat.errors import GiveUp, Lost, Refused, Retry
from hoofbeat.message import Headers, Message, encode
from hoofbeat.producer import Producer

_STREAM = re.compile(r"(^|,)\s*/stream/")
_TOPIC = re.compile(r"(^|,)\s*(/(temp-)?topic/|/exchange/|(temp-)?topic://)")
_LAST_ACK_PATIENCE, _HAND_BACK_PATIENCE = 15, 2  # seconds


def _is_shared(destination: str, headers: Headers) -> bool:
    """Whether consumers that subscribe like this share the messages, and do not each get a copy."""
    if _TOPIC.search(destination) or str(headers.get("subscription-type")).upper() == "MULTICAST":
        return bool(headers.get("x-queue-name")) and not any(name.startswith("activemq.") for name in headers)
    if _STREAM.search(destination) or headers.get("x-queue-type") == "stream":
        return bool(headers.get("group"))
    return True


def _subscription(destination: str, prefetch: int, headers: Headers) -> bytes:
    # Beside any header of ActiveMQ's, Hoofbeat would ignore RabbitMQ's x-queue-name.
    limit = "prefetch-count" if headers.get("x-queue-name") else "activemq.prefetchSize"
    ours: Headers = {"destination": destination, "ack": "client-individual", "receipt": "subscribed"}
    return encode("SUBSCRIBE", {"id": destination, **headers, limit: prefetch, **ours})


class Worker:
    """Calls `handler`, which may be `async`, with each message, on `concurrency` messages at a time.

    A message is ACKed when the handler returns, and NACKed if it raises. If the message has a `reply-to`, a
    str or bytes that the handler returns is sent there first. `headers` are added to the SUBSCRIBE.
    """

    def __init__(
        self,
        destination: str,
        handler: Callable[[Message], object],
        hosts: Hosts = LOCALHOST,
        *,
        concurrency: int = 1,
        prefetch: int = 1,
        grace: float = 25,
        headers: Headers | None = None,
        client_id: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        if (
            not callable(handler)
            or inspect.isgeneratorfunction(handler)
            or inspect.isasyncgenfunction(handler)
        ):
            raise TypeError("handler must be a function that takes a message, and does not yield")
        if concurrency < 1 or prefetch < 1 or not grace >= 0:
            raise ValueError("concurrency and prefetch must be at least 1, and grace at least 0")
        if concurrency > 1 and (client_id or not _is_shared(destination, headers or {})):
            raise ValueError(
                "concurrency needs messages that consumers can share, and no client_id: read a queue, "
                "or give the header x-queue-name for a topic, or group for a stream"
            )
        hosts = hosts if isinstance(hosts, str) else list(hosts)
        self._dialer, self._replies = Dialer(hosts, **options), Producer(hosts, **options)
        self._handler, self._concurrency = handler, concurrency
        self._grace, self._client_id = grace, client_id
        self._subscribe = _subscription(destination, prefetch, headers or {})
        self._loop: asyncio.AbstractEventLoop | None = None  # Async handlers run on this.
        self._awaited: set[Future[object]] = set()  # These are the async handlers that are running.
        self._connections: set[Connection] = set()
        # `_supervise` waits on this for the state below to change. A signal's handler can take no lock, but
        # may put to a SimpleQueue.
        self._changes: SimpleQueue[None] = SimpleQueue()
        self._is_draining = False
        self._stops = 0
        self._failure: BaseException | None = None

    def run(self) -> None:
        """Works until `stop`, which SIGTERM and SIGINT call. Raises Refused if the broker refuses it."""
        with self._stopping_on_signals():
            asyncio.run(self.serve())

    async def serve(self) -> None:
        """Is `run` for a program that has its own event loop and signals. Cancelling it drains the worker."""
        if self._loop:
            raise RuntimeError("a Worker runs only once")
        self._loop = asyncio.get_running_loop()
        executor = ThreadPoolExecutor(1)  # The loop's own has few threads, which handlers may need.
        supervisor = self._loop.run_in_executor(executor, self._supervise)
        executor.shutdown(wait=False)
        try:
            while not supervisor.done():  # A signal that goes to another thread does not wake this one.
                await asyncio.wait([supervisor], timeout=1)
        finally:
            self._drain()
            await supervisor
        if self._failure:
            raise self._failure

    def stop(self) -> None:
        """Takes no more jobs, and gives those that are running `grace` seconds. A second call ends that."""
        self._stops += 1
        self._drain()

    def _drain(self) -> None:
        self._is_draining = True
        self._changes.put(None)

    @contextlib.contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        def on_signal(number: int, _frame: object) -> None:
            if self._stops < 2:
                self.stop()
            else:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        with contextlib.ExitStack() as restoring:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGINT):
                    restoring.callback(signal.signal, number, signal.signal(number, on_signal))
                # A process that a handler forks has no worker to stop, and has to die of SIGTERM as usual.
                os.register_at_fork(after_in_child=restoring.close)
            yield

    def _supervise(self) -> None:
        """Takes the worker through its life: it works, drains, and hands back what is left."""
        for number in range(self._concurrency):
            threading.Thread(target=self._consume, name=f"hoofbeat-worker-{number}", daemon=True).start()
        while not self._is_draining:
            self._changes.get()

        deadline = time.monotonic() + self._grace
        for connection in self._connections.copy():
            connection.wake()
        while self._connections and self._stops < 2 and (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(Empty):
                self._changes.get(timeout=min(left, threading.TIMEOUT_MAX))

        if unfinished := self._connections.copy():
            log.warning("stopping with %d consumers unfinished; their jobs will come again", len(unfinished))
        deadline = time.monotonic() + _HAND_BACK_PATIENCE
        for connection in unfinished:
            connection.close(deadline)
        for future in self._awaited.copy():  # This follows the DISCONNECT, so that it causes no NACK.
            future.cancel()
        self._replies.close()

    # The rest runs on each consumer's thread.

    def _consume(self) -> None:
        waits = pauses()
        try:
            while not self._is_draining:
                began = math.inf
                try:
                    connection = self._dialer.connect(client_id=self._client_id)
                    began = time.monotonic()
                    self._work_on(connection)
                except Lost as error:
                    self._dialer.note_failure(error)
                    if time.monotonic() - began > 1:  # The connection had lasted, so this is a new outage.
                        waits = pauses()
                    time.sleep(next(waits))
        except BaseException as error:
            self._failure = self._failure or error
            self._drain()

    def _work_on(self, connection: Connection) -> None:
        self._connections.add(connection)
        try:
            if not self._is_draining:
                connection.write(self._subscribe)
            answer = b""
            while not self._is_draining:
                connection.write(answer)
                answer, frame = b"", connection.read()
                if frame and frame.cmd == "RECEIPT":
                    self._dialer.note_success()
                # What a lost connection had delivered has gone back to its queue, and is another's to do.
                elif frame and connection.is_open and not self._is_draining:
                    answer = self._handle(Message(frame.headers, frame.body), connection)
            # The last answer goes with the DISCONNECT, so that the broker hands out no job in between.
            connection.close(time.monotonic() + _LAST_ACK_PATIENCE, answer)
        finally:
            connection.abort()
            self._connections.discard(connection)
            self._changes.put(None)

    def _handle(self, message: Message, connection: Connection) -> bytes:
        """Runs the handler, and returns the ACK or NACK."""
        naming = {"id": message.headers["ack"]}
        try:
            self._reply(message, self._call(message))
        except Retry as retry:
            answer = encode("NACK", {**naming, "x-delay": retry.after_ms})
        except GiveUp as error:
            log.warning("the handler gave up on %r: %r", message, error)
            answer = encode("NACK", {**naming, "requeue": "false"})
        except Exception:
            log.exception("the handler failed on %r", message)
            answer = encode("NACK", naming)
        else:
            answer = encode("ACK", naming)
        if not connection.is_open:
            log.warning("the connection ended while %r was handled, so it will come again", message)
        return answer

    def _call(self, message: Message) -> object:
        result = self._handler(message)
        if result is None or not inspect.isawaitable(result):
            return result
        assert self._loop
        future = asyncio.run_coroutine_threadsafe(_await(result), self._loop)
        self._awaited.add(future)
        try:
            return future.result()
        finally:
            self._awaited.discard(future)

    def _reply(self, request: Message, result: object) -> None:
        if result is None or not (reply_to := request.headers.get("reply-to")):
            return
        if not isinstance(result, str | bytes):
            raise TypeError(f"a reply must be str or bytes, not {type(result).__name__}")
        try:
            self._replies.send(reply_to, result, {"correlation-id": request.headers.get("correlation-id")})
        except Refused as error:  # The job is done, and doing it again would not get the reply through.
            log.warning("the reply to %r was refused: %r", request, error)


async def _await(awaitable: Awaitable[object]) -> object:
    return await awaitable
