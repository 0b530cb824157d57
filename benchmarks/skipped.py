"""What some events cost while a queue has many messages that its consumers have passed over. Linux only.

Each figure is the CPU time of the node and Redis together, for a small backlog and a large one.
"""

import itertools
import time
from collections.abc import Callable

from benchmarks.harness import cpu_seconds, servers
from tests.support.wire import Client

BACKLOGS = (2_000, 20_000)
EACH, ROUNDS = "client-individual", 300
PICKY = {"selector": "kind = 'needle'", "activemq.redeliveryDelay": 0, "activemq.maximumRedeliveries": -1}

Connect = Callable[[], Client]
Trial = tuple[Callable[[], object], float]  # what to time, and how many units of work that is


def nack(connect: Connect, backlog: int) -> Trial:
    """ms for a NACK by a consumer with a selector"""
    client = connect()
    client.send_all("/queue/q", ["hay"] * backlog)
    client.subscribe("/queue/q", EACH, PICKY)
    connect().send("/queue/q", "needle", {"kind": "needle"})
    held = [client.message()]

    def work() -> None:
        for _ in range(ROUNDS):
            client.nack(held.pop())
            held.append(client.message())

    return work, ROUNDS / 1e3


def close_group(connect: Connect, backlog: int) -> Trial:
    """ms to send and deliver a message that closes its group, behind a group that is stuck"""
    producer, stuck, worker = connect(), connect(), connect()
    stuck.subscribe("/queue/q", EACH, {"prefetch-count": 1})
    producer.send_all("/queue/q", ["hay"] * backlog, {"JMSXGroupID": "stuck"})
    stuck.message()
    worker.subscribe("/queue/q")

    def work(rounds: int = ROUNDS) -> None:
        for number in range(rounds):
            producer.send("/queue/q", "last", {"JMSXGroupID": number, "JMSXGroupSeq": -1})
            worker.message()

    work(1)
    return work, ROUNDS / 1e3


def idle_wildcard(connect: Connect, backlog: int) -> Trial:
    """% of a core while a wildcard consumer with a selector has nothing to do"""
    client, seconds = connect(), 25
    client.send_all("/queue/q.a", ["hay"] * backlog)
    client.subscribe("/queue/q.*", headers=PICKY)
    connect().send("/queue/q.a", "needle", {"kind": "needle"})
    client.message()
    return lambda: time.sleep(seconds), seconds / 100


def new_selector(connect: Connect, backlog: int) -> Trial:
    """µs for each message that a new selector passes over"""
    producer, rounds = connect(), 200_000 // backlog
    producer.send_all("/queue/q", ["hay"] * backlog)
    producer.send("/queue/q", "needle", {"kind": "needle"})

    def work() -> None:
        for _ in range(rounds):
            client = connect()
            client.subscribe("/queue/q", headers=PICKY)
            client.message()
            client.disconnect()
            producer.send("/queue/q", "needle", {"kind": "needle"})

    return work, rounds * backlog / 1e6


def measure(prepare: Callable[[Connect, int], Trial], backlog: int) -> float:
    with servers("no") as (redis, node):
        clients: list[Client] = []
        work, units = prepare(lambda: clients.append(Client(node.port).connect()) or clients[-1], backlog)
        before = cpu_seconds(node.process.pid) + cpu_seconds(redis.process.pid)
        work()
        return (cpu_seconds(node.process.pid) + cpu_seconds(redis.process.pid) - before) / units


if __name__ == "__main__":
    for each, size in itertools.product((nack, close_group, idle_wildcard, new_selector), BACKLOGS):
        print(f"{size:>6} skipped: {measure(each, size):.2f} {each.__doc__}", flush=True)
