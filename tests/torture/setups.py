"""The ledger's command line for each shape of broker."""

import shlex
import sys
from pathlib import Path

from tests.support.servers import HOOFBEAT, REDIS_SERVER, free_port
from tests.torture.ledger.members import machines

_OF_NODES = "drop-consumer,kill-node,kill-leader,term-node,pause-node"
_OF_NODES_AND_STORE = f"{_OF_NODES},kill-store"
_FOR_JOBS = ["--config", str(Path(__file__).with_name("ledger") / "jobs.toml")]
_FOR_PAGING = ["--config", str(Path(__file__).with_name("ledger") / "paging.toml")]
_FOR_BUNDLES = ["--page-store"]

# name: (which Redis, how many nodes, their flags, the faults)
SETUPS = {
    "one-node": ("private", 1, [], _OF_NODES_AND_STORE),
    "workers": ("private", 1, ["--workers", "2"], _OF_NODES_AND_STORE),
    "two-nodes": ("store", 2, [], _OF_NODES_AND_STORE),
    "sentinel": ("sentinel", 2, [], "kill-primary"),
    "sentinel-failovers": ("sentinel", 2, [], "switch-primary,partition"),
    "cut-link": ("store", 2, [], "cut-link"),
    "swallow-replies": ("store", 2, [], "swallow-replies"),
    "cluster-nodes": ("cluster", 2, [], _OF_NODES),
    "cluster-reshard": ("cluster", 2, [], "reshard"),
    "cluster-failover": ("cluster", 2, [], "kill-shard"),
    "cluster-switch": ("cluster", 2, [], "switch-shard"),
    "jobs": ("store", 2, _FOR_JOBS, f"{_OF_NODES_AND_STORE},cut-link,swallow-replies"),
    "cluster-jobs": ("cluster", 2, _FOR_JOBS, f"{_OF_NODES},reshard,kill-shard"),
    "paging": ("private", 1, _FOR_PAGING, "kill-node,kill-store"),
    "two-nodes-paging": ("store", 2, _FOR_PAGING, "kill-node,kill-store"),
    "cluster-paging": ("cluster", 2, _FOR_PAGING, "kill-node,kill-store"),
    "sentinel-paging": ("sentinel", 2, _FOR_PAGING, "switch-primary,partition"),
    "cluster-switch-paging": ("cluster", 2, _FOR_PAGING, "switch-shard"),
    "bundles": ("private", 1, _FOR_BUNDLES, "kill-node,kill-store,torn-write"),
    "two-nodes-bundles": ("store", 2, _FOR_BUNDLES, "kill-node,kill-store,torn-write,swallow-replies"),
    "cluster-bundles": ("cluster", 2, _FOR_BUNDLES, "kill-node,kill-store,reshard"),
    "members": ("members", 3, [], "all"),
    "five-members": ("members", 5, [], "all"),
}
ON_REQUEST = ["five-members"]


def obstacle(setup):
    """Returns why the setup cannot run on this machine, or None if it can."""
    return machines.obstacle() if setup in SETUPS and SETUPS[setup][0] == "members" else None


def ledger_command(setup, folder, *options):
    """Later `options` override the setup's."""
    redis, nodes, flags, faults = SETUPS[setup]
    # A group runs one job at a time, so more would only build a backlog that outlasts the drain.
    mode = ["--jobs", "--rate", "100"] if flags is _FOR_JOBS else ["--transactions"]
    if flags is _FOR_PAGING:
        pages = str(folder / "pages")
        mode = ["--pages", pages, "--seconds", "0", "--rate", "500", "--down", "0.2", "--within", "7"]
        flags = [*flags, "--page-store", pages]
    if flags is _FOR_BUNDLES:
        mode += ["--bundles", str(folder / "pages"), "--rate", "300", "--seconds", "10"]
        flags = [*flags, str(folder / "pages")]
    command = [sys.executable, "-m", "tests.torture.ledger", *mode]
    command += ["--logs", str(folder), "--faults", faults]
    if redis == "members":
        return [*command, "--members", str(nodes), "--rate", "300", "--seconds", "0", *options]
    if "switch-" in faults:  # With one replica, it would always be the one that is promoted.
        command += ["--replicas", "2"]
    if redis in ("sentinel", "cluster"):
        command.append(f"--{redis}")
    elif redis == "store":
        store = [REDIS_SERVER, "--bind", "127.0.0.1", "--port", str(free_port()), "--dir", str(folder)]
        command += ["--store", shlex.join([*store, "--appendonly", "yes", "--appendfsync", "always"])]
    where = ["--data-dir", str(folder / "data")] if redis == "private" else ["--redis", "{redis}"]
    # One of the ledger's consumers never finishes what it holds, so a stopping node uses up its whole grace.
    program = ["env", "HOOFBEAT_SHUTDOWN_GRACE=1s", *HOOFBEAT]
    for _ in range(nodes):
        port = str(free_port())
        serve = [*program, "serve", "--port", port, "--http-port", "0", *where, *flags]
        command += ["--node", shlex.join(serve), port]
    return [*command, *options]
