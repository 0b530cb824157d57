"""The kinds of traffic in a soak.

Each is a generator that does one round for every `next`, and yields how many messages it received. A round
checks that exactly its own messages came, so one that is missing, repeated or stray raises AssertionError.
"""

import itertools
import random
from collections.abc import Callable, Iterator

from tests.support.wire import DLQ, Client, Frame, texts

_PATIENCE = 30  # seconds for a frame
_BODY = 256  # bytes
_BY_ONE = "client-individual"

Traffic = Callable[[int], Iterator[int]]  # takes the node's port


def _connect(port: int, headers: dict[str, str] | None = None) -> Client:
    return Client(port, _PATIENCE).connect(headers=headers)


def _rounds(count: int) -> Iterator[tuple[int, list[str]]]:
    """Each round's number, and `count` bodies that no other round has."""
    for number in itertools.count():
        yield number, [f"{number}.{each}".ljust(_BODY) for each in range(count)]


def _receive(client: Client, bodies: list[str]) -> list[Frame]:
    messages = client.messages(len(bodies))
    if missing := set(bodies) - set(texts(messages)):
        raise AssertionError(f"others came in place of {sorted(body.strip() for body in missing)}")
    return messages


def _settle(
    client: Client, command: str, messages: list[Frame], headers: dict[str, str] | None = None
) -> None:
    """ACK or NACK in random order, and wait for a receipt on the last only."""
    *first, last = random.sample(messages, len(messages))
    for message in first:
        client.post(command, client.naming(message) | (headers or {}))
    client.call(command, client.naming(last) | (headers or {}))


def _consume(client: Client, bodies: list[str]) -> int:
    _settle(client, "ACK", _receive(client, bodies))
    return len(bodies)


def retries(port: int) -> Iterator[int]:
    """A plain queue, on which a tenth of the messages are NACKed once."""
    producer, consumer = _connect(port), _connect(port)
    consumer.subscribe("/queue/work", _BY_ONE, {"activemq.redeliveryDelay": 20})
    for _, bodies in _rounds(200):
        producer.send_all("/queue/work", bodies)
        messages = _receive(consumer, bodies)
        failed, done = messages[:20], messages[20:]
        _settle(consumer, "NACK", failed)
        _settle(consumer, "ACK", done)
        yield len(messages) + _consume(consumer, texts(failed))


def dead_letters(port: int) -> Iterator[int]:
    worker, undertaker = _connect(port), _connect(port)
    worker.subscribe("/queue/poison", _BY_ONE)
    undertaker.subscribe(DLQ, _BY_ONE)
    for _, bodies in _rounds(10):
        worker.send_all("/queue/poison", bodies)
        _settle(worker, "NACK", _receive(worker, bodies), {"requeue": "false"})
        yield len(bodies) + _consume(undertaker, bodies)


def transactions(port: int) -> Iterator[int]:
    """Messages move from one queue to another: in a transaction that is aborted, then in one that commits."""
    mover, consumer = _connect(port), _connect(port)
    mover.subscribe("/queue/before", _BY_ONE)
    consumer.subscribe("/queue/after", _BY_ONE)
    for number, bodies in _rounds(20):
        mover.send_all("/queue/before", bodies)
        messages = _receive(mover, bodies)
        for end in (mover.abort, mover.commit):
            transaction = mover.begin(f"move{number}")
            mover.send_all("/queue/after", bodies, transaction)
            _settle(mover, "ACK", messages, transaction)
            end(transaction)
        yield len(messages) + _consume(consumer, bodies)


def delays(port: int) -> Iterator[int]:
    client = _connect(port)
    client.subscribe("/queue/later", _BY_ONE)
    for _, bodies in _rounds(20):
        client.send_all("/queue/later", bodies, {"AMQ_SCHEDULED_DELAY": random.randint(10, 100)})
        yield _consume(client, bodies)


def topics(port: int) -> Iterator[int]:
    """Wildcard subscribers, and a new topic in every round."""
    publisher, *subscribers = (_connect(port) for _ in range(5))
    for subscriber in subscribers:
        subscriber.subscribe("/topic/news.*")
    for number, bodies in _rounds(25):
        publisher.send_all(f"/topic/news.{number}", bodies)
        yield sum(len(_receive(subscriber, bodies)) for subscriber in subscribers)


def durables(port: int) -> Iterator[int]:
    """Two subscriptions collect while they are paused. One lasts, and one is removed after its round."""
    publisher, subscriber = _connect(port), _connect(port, {"client-id": "soak"})
    for number, bodies in _rounds(10):
        lasting, passing = ({"activemq.subscriptionName": name} for name in ("lasting", f"passing{number}"))
        subscriber.unsubscribe(subscriber.subscribe("/topic/audit", _BY_ONE, passing))
        if number == 0:
            subscriber.unsubscribe(subscriber.subscribe("/topic/audit", _BY_ONE, lasting))
        publisher.send_all("/topic/audit", bodies)
        for durable, leaving in ((lasting, None), (passing, passing)):
            subscription = subscriber.subscribe("/topic/audit", _BY_ONE, durable)
            _consume(subscriber, bodies)
            subscriber.unsubscribe(subscription, leaving)
        yield 2 * len(bodies)


def selectors(port: int) -> Iterator[int]:
    """One selector lasts. The other is new in every round, and finds its messages waiting."""
    producer, steady, fickle = (_connect(port) for _ in range(3))
    steady.subscribe("/queue/sorted", _BY_ONE, {"selector": "lot = 'any'"})
    for number, bodies in _rounds(20):
        special, ordinary = bodies[:10], bodies[10:]
        producer.send_all("/queue/sorted", special, {"lot": f"n{number}"})
        producer.send_all("/queue/sorted", ordinary, {"lot": "any"})
        _consume(steady, ordinary)
        subscription = fickle.subscribe("/queue/sorted", _BY_ONE, {"selector": f"lot = 'n{number}'"})
        _consume(fickle, special)
        fickle.unsubscribe(subscription)
        yield len(bodies)


def temporary_queues(port: int) -> Iterator[int]:
    """A caller connects, is answered on a temporary queue, and leaves one more answer there unACKed."""
    server = _connect(port)
    server.subscribe("/queue/requests")
    for _, bodies in _rounds(3):
        caller = _connect(port)
        caller.subscribe("/temp-queue/answers", _BY_ONE)
        caller.send_all("/queue/requests", bodies, {"reply-to": "/temp-queue/answers"})
        for request in _receive(server, bodies):
            server.send(request["reply-to"], request.body)
        _settle(caller, "ACK", _receive(caller, bodies)[1:])
        caller.disconnect()
        yield 2 * len(bodies)


def short_connections(port: int) -> Iterator[int]:
    """A consumer vanishes with messages in hand, and the next one gets them."""
    for number, bodies in _rounds(5):
        first, second = _connect(port, {"client-id": f"visitor{number}"}), _connect(port)
        first.subscribe("/queue/visits", _BY_ONE)
        first.send_all("/queue/visits", bodies)
        _receive(first, bodies)
        first.close()
        second.subscribe("/queue/visits", _BY_ONE)
        _consume(second, bodies)
        second.disconnect()
        yield 2 * len(bodies)


def short_queues(port: int) -> Iterator[int]:
    """A lasting connection uses a new queue in every round."""
    client = _connect(port)
    for number, bodies in _rounds(5):
        client.send_all(f"/queue/once.{number}", bodies)
        subscription = client.subscribe(f"/queue/once.{number}", _BY_ONE)
        _consume(client, bodies)
        client.unsubscribe(subscription)
        yield len(bodies)


def name_topics(port: int) -> None:
    """More than a node keeps counts for."""
    client = _connect(port)
    for number in range(12_000):
        client.send(f"/topic/early.{number}")
    client.disconnect()


NAMING: list[Traffic] = [topics, durables, temporary_queues, short_queues]  # a new name in every round
MIX: list[Traffic] = [
    retries,
    dead_letters,
    transactions,
    delays,
    topics,
    durables,
    selectors,
    temporary_queues,
    short_connections,
    short_queues,
]
