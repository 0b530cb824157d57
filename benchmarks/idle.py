"""How long a broker with its private Redis takes to start, and what it uses while idle. Linux only."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.harness import cpu_seconds, resident_mib
from tests.support.servers import Broker, free_port


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=20)
    args = parser.parse_args()
    starts = []
    with tempfile.TemporaryDirectory() as folder:
        for number in range(args.starts):
            began = time.monotonic()
            with Broker(Path(folder, str(number)), http_port=free_port()) as node:
                starts.append(time.monotonic() - began)
        print(f"start-up: median {statistics.median(starts):.2f} s, worst {max(starts):.2f} s")

        with Broker(Path(folder, "idle"), http_port=free_port()) as node:
            pid = node.process.pid
            (redis,) = map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
            before = {each: cpu_seconds(each) for each in (pid, redis)}
            time.sleep(args.seconds)
            for name, each in {"node": pid, "redis": redis}.items():
                share = (cpu_seconds(each) - before[each]) / args.seconds
                print(f"idle {name}: {resident_mib(each):.0f} MiB, {share:.2%} of a core")


if __name__ == "__main__":
    main()
