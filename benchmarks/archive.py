"""How many messages a second reach MariaDB, with one node, Redis and MariaDB all on this machine.

`live` sends, consumes and archives together. `catching up` drains a feed that grew while MariaDB was down.
"""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.harness import stompload
from broker.archive.schema import TABLE
from broker.model.destination import ARCHIVE_FEED
from broker.store.keys import Keys
from tests.support.mariadb import MariaDB
from tests.support.servers import Broker, Redis, eventually

_DATABASE = "history"
_PATIENCE = 3600  # seconds
_FEED = Keys("hb").queue(ARCHIVE_FEED).meta


def archived(redis: Redis) -> int:
    """It asks Redis, since counting rows would slow MariaDB. A copy is ACKed only after its commit."""
    return int(redis.client.hget(_FEED, "acked") or 0)


def wait_until_archived(redis: Redis, count: int) -> None:
    eventually(lambda: archived(redis) >= count, _PATIENCE)


def report(name: str, count: int, began: float) -> None:
    seconds = time.perf_counter() - began
    print(f"{name + ':':12} {count:,} messages in {seconds:.2f} s, {count / seconds:,.0f} a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=500_000, help="in each of the two parts")
    parser.add_argument("--body", type=int, default=256, help="bytes in a message")
    parser.add_argument("--fsync", choices=["always", "everysec", "no"], default="always", help="Redis's")
    options = parser.parse_args()
    count = options.messages
    load = f"-d /queue/hay -n {count} -t {_PATIENCE} -s {options.body}"

    with (
        tempfile.TemporaryDirectory() as folder,
        Redis(Path(folder, "redis"), appendfsync=options.fsync) as redis,
        MariaDB(Path(folder, "mariadb"), innodb_buffer_pool_size="512M", innodb_log_file_size="256M") as db,
    ):
        db.run(f"CREATE DATABASE {_DATABASE}")
        config = f'[archive]\nurl = "{db.url(_DATABASE)}"\nmatch = [">"]\nmax_backlog = {count}\n'
        with Broker(Path(folder, "node"), config, redis=redis.url) as node:
            eventually(lambda: db.run("SHOW TABLES", database=_DATABASE))
            began = time.perf_counter()
            stompload(node.port, load)
            wait_until_archived(redis, count)
            report("live", count, began)

            db.terminate()
            stompload(node.port, load)
            db.start()
            wait_until_archived(redis, count + 1)  # the node pauses between its attempts to connect
            began, done = time.perf_counter(), archived(redis)
            wait_until_archived(redis, 2 * count)
            report("catching up", 2 * count - done, began)

        ((rows,),) = db.run(f"SELECT COUNT(*) FROM {TABLE}", database=_DATABASE)
        if rows != 2 * count:
            raise SystemExit(f"{2 * count:,} messages were sent, and the table has {rows:,} rows")


if __name__ == "__main__":
    main()
