"""What a backlog costs Redis, how fast it drains, and the node's memory meanwhile.

Each size gets a fresh Redis and node. Messages are acknowledged one by one. Linux only; MB is 10^6 bytes.
"""

import argparse
import statistics

from benchmarks.harness import resident_mib, sampling, servers, stompload
from tests.support.servers import eventually


def resident_mb(pid: int) -> float:
    return resident_mib(pid) * 2**20 / 1e6


def measure(count: int, options: argparse.Namespace) -> float:
    """Print one backlog's figures, and return its drain rate."""
    load = f"-d /queue/backlog -n {count} -s {options.body}"
    with servers(options.fsync) as (redis, node):
        empty = redis.client.info("memory")["used_memory"]
        stompload(node.port, f"{load} -C 0")
        # A rewrite of the log, set off by the filling, would compete with the drain.
        eventually(lambda: not redis.client.info("persistence")["aof_rewrite_in_progress"], timeout=600)
        memory = redis.client.info("memory")
        with sampling(lambda: resident_mb(node.process.pid), pause=0.05) as rss:
            rate = stompload(node.port, f"{load} -P 0 -C {options.consumers}")["per_second"]

    used = memory["used_memory"]
    print(f"{count:,} messages of {options.body} bytes")
    print(
        f"  Redis     {used / 1e6:.1f} MB used, {memory['used_memory_rss'] / 1e6:.1f} MB resident, "
        f"{(used - empty) / count:.0f} bytes a message"
    )
    print(f"  drain     {rate:,.0f} a second")
    print(
        f"  node RSS  {rss[0]:.1f} MB at the start, median {statistics.median(rss):.1f}, "
        f"peak {max(rss):.1f}, {rss[-1]:.1f} at the end",
        flush=True,
    )
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, nargs="+", default=[100_000, 1_000_000], help="backlog sizes")
    parser.add_argument("--body", type=int, default=256, help="bytes in each message, at least 32")
    parser.add_argument("--consumers", type=int, default=1)
    parser.add_argument("--fsync", choices=["always", "everysec", "no"], default="always")
    options = parser.parse_args()
    first, *others = [(count, measure(count, options)) for count in options.messages]
    for count, rate in others:
        print(f"{count:,} drain at {rate / first[1]:.0%} of the rate of {first[0]:,}")


if __name__ == "__main__":
    main()
