"""Seeded no-loss checker for STOMP brokers (Linux; on loopback, or in network namespaces of its own).

  python -m tests.torture.ledger --faults all \\
      --node 'hoofbeat serve --port 22100 --http-port 0 --data-dir d' 22100
  python -m tests.torture.ledger --faults kill-node,kill-store,cut-link --down 12 --transactions \\
      --store 'redis-server --bind 127.0.0.1 --port 22109 --appendonly yes --appendfsync always' \\
      --node 'hoofbeat serve --port 22100 --http-port 0 --redis {redis}' 22100 \\
      --node 'hoofbeat serve --port 22101 --http-port 0 --redis {redis}' 22101
  python -m tests.torture.ledger --members 3 --faults all --transactions --rate 300

Starts each command (no shell; use `env X=1 cmd`) in its own process group, keeps three queues busy
(client-individual, cumulative client, and a backlog nobody reads until the end), injects the faults
one at a time, each at least once, then drains. Nothing is sent twice, so every duplicate is the
broker's. The seed fixes bodies and the fault plan, not timing. SIGKILL leaves the page cache intact:
this says nothing about power loss.

--transactions adds work that spans queues, and on a --cluster, shards: transactions over two queues,
a forwarder that ACKs and SENDs in one transaction, NACKs into the dead-letter queue (which must start
empty), and a topic with two durable subscriptions. A tenth of the transactions are aborted.

--jobs runs a job queue instead, on nodes that have `--config tests/torture/ledger/jobs.toml`. Most jobs
belong to a group. Workers with assorted prefetches take one job at a time, NACK some, drop their socket
now and then, and always drop it on a poison job. The dead-letter queue must start empty.

--pages DIR builds and drains backlogs, on nodes that have `--config tests/torture/ledger/paging.toml` and
`--page-store DIR`, which must start empty. Two queues and two durable subscriptions have one slow consumer
each. Each fault strikes twice: within milliseconds of a page being opened for writing, and then for reading.
A fault of a node hits the node that opened it, and one of a cluster hits the page's shard. The run fails
unless, for each fault, pages from before it were read after it, and more were written.

--bundles DIR makes a third of the bodies large, for nodes that have `--page-store DIR`, which must start
empty. It adds the fault torn-write, which kills all the nodes and Redis while a bundle is being written, and
cuts that file short.

--members N starts a group of three or five members, each with a network namespace and a tmpfs of its own.
It has its own faults, which members/faults.py describes. Each strikes a minority, mostly with the primary in
it, and the next waits until the group can survive it. Only power-cut strikes all. For each kind of fault the
run reports the longest pause in RECEIPTs at the members that were spared, the most messages that were
repeated, and how long after the fault's end the group was whole again.

Faults: drop-consumer (RST while holding messages), kill-node (SIGKILL the group and its children),
kill-leader (SIGKILL the top process only), term-node, pause-node, kill-store (the --store process,
a shard of a --cluster with no replicas, or else the node's own redis-server child, which the node must bring
back). Under `appendfsync everysec` Redis can answer before it writes, so kill-store may find a real loss.

The word {redis} in a node's command becomes the URL of the --sentinel servers, of the --cluster, or of
a relay to the --store. With sentinels there are kill-primary (it returns as a replica), switch-primary
(SENTINEL FAILOVER) and partition (one node and the primary lose all the rest, which fail over). With a
cluster there are kill-shard (as kill-primary, for one shard), switch-shard (CLUSTER FAILOVER, of any kind)
and reshard (slots in use move, and some stay half-moved for up to --down). With relays there are cut-link
and swallow-replies, which last for --down. `all` is every fault that the setup allows.

The verdict (last line, exit 0) holds when each of these is zero or named in --allow:
  lost         SEND, COMMIT or NACK receipted, never delivered
  stranded     receipted and delivered, never ACKed, never delivered again
  corrupt      wrong body, wrong queue or unknown id
  resurrected  delivered again after its ACK was receipted
  unflagged    delivered more than once without redelivered:true
  torn         transaction or fan-out delivered in part, or a message gone with no forward or dead letter
  doubled      forwarded twice, or delivered again after its forward or dead letter was
  leaked       delivered although its transaction was aborted or never committed
  hung         a connection that is still open after the drain is owed a RECEIPT
  late         unacked messages took longer than --within to come back
  crashed      a process exited unasked, or ignored SIGTERM for 20 s
and with --jobs:
  disordered   first handled before an earlier job of its group was handled or dead-lettered
  innocent     dead-lettered, and not poison
  spared       poison that was delivered and never dead-lettered
  unexplained  a dead letter that does not name its queue, or the crashes as its cause
  left         the broker still counts messages in a queue after the drain
and with --pages:
  disordered   delivered before an earlier message of its producer, neither being marked as redelivered
  littered     a page file or a key of a segment is left after the drain
and with --bundles:
  littered     a file, or a key that counts stubs, is left after the drain
and with --members:
  split        a member that was cut off from the majority gave a RECEIPT
  ready        such a member passed /readyz after 10 s, or after it had failed it
  slow         sends paused for over 10 s, or over 1 s in a switchover or term-primary
  repeated     a switchover or term-primary had a message delivered again
  left         the broker still counts messages in a queue after the drain
With several nodes, what a paused node flushes in its first 2 s awake is counted apart, as `stale`.
"""

import argparse
import asyncio
import ipaddress
import os
import shlex
import sys
import tempfile

from tests.torture.ledger.faults import FAULTS, OF_SENTINEL, OF_SHARDS
from tests.torture.ledger.jobs import JobBook
from tests.torture.ledger.members import group, machines
from tests.torture.ledger.members.accounts import MemberBook
from tests.torture.ledger.members.faults import OF_MEMBERS
from tests.torture.ledger.paging import PagingBook
from tests.torture.ledger.processes import adopt_orphans, kill_descendants, listening
from tests.torture.ledger.run import Ledger
from tests.torture.ledger.site import has_replicas
from tests.torture.ledger.waiting import Abort

_EVERY_FAULT = FAULTS + OF_MEMBERS


def names(known):
    def parse(text):
        chosen = {"all": known, "none": []}.get(text, text.split(","))
        if set(chosen) - set(known):
            raise argparse.ArgumentTypeError("choose from all, none, " + ", ".join(known))
        return chosen

    return parse


def possible_faults(opt):
    if opt.members:
        return OF_MEMBERS
    relayed = opt.store and all("{redis}" in command for command, _ in opt.node)
    needs = {
        **dict.fromkeys(OF_SENTINEL, opt.sentinel),
        **dict.fromkeys(OF_SHARDS, opt.cluster),
        "kill-store": not (opt.sentinel or (opt.cluster and has_replicas(opt))),
        "torn-write": opt.bundles and not (opt.sentinel or opt.cluster),
        "cut-link": relayed,
        "swallow-replies": relayed,
    }
    return [fault for fault in FAULTS if needs.get(fault, True)]


def options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add_broker = parser.add_mutually_exclusive_group(required=True).add_argument
    add_broker("--node", nargs=2, metavar=("CMD", "PORT"), action="append", default=[])
    add_broker("--members", type=int, choices=(3, 5), help="start a group of so many in network namespaces")
    add("--draw", type=int, metavar="N", help="with --members, inject only N faults, which the seed chooses")
    add("--store", nargs="+", metavar=("CMD", "PORT"), help="external Redis; PORT defaults to CMD's --port")
    add("--sentinel", action="store_true", help="start a primary, its replicas and three sentinels")
    add("--cluster", action="store_true", help="start three shards, with replicas if a fault needs them")
    add("--faults", type=names(_EVERY_FAULT), default="drop-consumer,kill-node,term-node")
    add(
        "--allow",
        type=names([*dict.fromkeys([*JobBook.checks, *PagingBook.checks, *MemberBook.checks])]),
        default="none",
        help="checks that are reported but do not fail the run",
    )
    add_mode = parser.add_mutually_exclusive_group().add_argument
    add_mode("--transactions", action="store_true", help="mix in work that spans queues")
    add_mode("--jobs", action="store_true", help="run a job queue with groups, retries and poison")
    add_mode("--pages", metavar="DIR", help="aim the faults at paging to this folder")
    add("--bundles", metavar="DIR", help="send many large bodies, which the nodes keep in this folder")
    add("--logs", help="folder for the processes' output (default: a new temporary one)")
    for name, default, text in (
        ("seed", 1, "random seed"),
        ("seconds", 20.0, "least time under load"),
        ("rate", 1000, "messages a second, at most"),
        ("replicas", 1, "of each primary that has any"),
        ("producers", 3, "connections"),
        ("window", 32, "receipts a producer may await"),
        ("down", 0.5, "seconds before a restart"),
        ("pause", 12.0, "seconds under SIGSTOP"),
        ("patience", 60.0, "seconds allowed for a start or the drain"),
        (
            "within",
            10.0,
            "seconds for unacked messages to return: from the fault, or with no surviving node "
            "from the return of service",
        ),
        ("host", "127.0.0.1", "loopback address"),
        ("stomp", "1.2", "version"),
        ("vhost", "/", "host header"),
        ("login", "guest", "user"),
        ("passcode", "guest", "password"),
    ):
        add("--" + name, type=type(default), default=default, help=f"{text} (default {default})")
    opt = parser.parse_args()
    try:
        if not ipaddress.ip_address(opt.host).is_loopback:
            raise ValueError(f"{opt.host} is not a loopback address")
        stores = sum(map(bool, (opt.store, opt.sentinel, opt.cluster)))
        if stores > 1:
            raise ValueError("choose one of --store, --sentinel and --cluster")
        if opt.members and (stores or opt.jobs or opt.pages or opt.bundles):
            raise ValueError("--members brings its own Redis, and has no --jobs, --pages or --bundles")
        if opt.members and not machines.is_enclosed() and (obstacle := machines.obstacle()):
            raise ValueError(obstacle)
        if not stores and any("{redis}" in command for command, _ in opt.node):
            raise ValueError("{redis} needs --store, --sentinel or --cluster")
        if opt.faults is _EVERY_FAULT:
            opt.faults = possible_faults(opt)
        if impossible := set(opt.faults) - set(possible_faults(opt)):
            raise ValueError(f"this setup does not allow {', '.join(sorted(impossible))}")
        if opt.store and len(opt.store) == 1:
            words = shlex.split(opt.store[0])
            opt.store.append(words[words.index("--port") + 1])
        for _, port in filter(None, [*opt.node, opt.store]):
            if listening(opt.host, int(port)):
                raise ValueError(f"port {port} is already in use")
    except ValueError as error:
        sys.exit(f"ledger REFUSES: {error}")
    return opt


def main():
    opt = options()
    if opt.members and not machines.is_enclosed():
        sys.exit(machines.run_enclosed())
    opt.logs = os.path.abspath(opt.logs or tempfile.mkdtemp(prefix="ledger-"))
    os.makedirs(opt.logs, exist_ok=True)
    print("logs in", opt.logs, flush=True)
    if opt.members:
        opt.node = group.commands(opt)
    adopt_orphans()
    ledger, aborted = Ledger(opt), None
    try:
        asyncio.run(ledger.run())
    except (Abort, AssertionError, OSError, KeyboardInterrupt, asyncio.CancelledError) as error:
        aborted = str(error) or "interrupted"
    finally:
        kill_descendants()
    sys.exit(0 if ledger.book.report(aborted) else 1)


if __name__ == "__main__":
    main()
