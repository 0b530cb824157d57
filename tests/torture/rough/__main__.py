"""Bad and heavy clients against a running STOMP 1.2 broker of your own (Linux, loopback only).

  python -m tests.torture.rough --port 22100 --pid 4242   4242 is the top of the broker's tree
  python -m tests.torture.rough --port 22100 --only 'endless-*,churn'
  python -m tests.torture.rough --list                    each case and what counts as holding

Use a scratch broker: cases leave destinations named rough.* behind. While a case runs, a bystander
bounces messages through a queue of its own. A case holds when its outcome is one it allows, the
tree's RSS peaks within its budget, and the bystander stays connected with no round trip over
--latency. Outcomes:
  ERROR      an ERROR frame with a message header, then the socket closed
  bad-ERROR  an ERROR frame with no message header, or the socket stayed open
  closed     closed silently            accepted   served as asked
  throttled  the broker stopped reading hung       no answer in time
  wrong      answered, but incorrectly  down       could not connect
The limits assumed: body 16 MiB, headers 64 KiB and 1,000, CONNECT within 10 s, open transactions
64 MiB and subscriptions 10,000 per connection, selector 4 KiB and depth 64. Freed memory is reused,
so an early case can hide a later one's growth: --only on a fresh broker gives the exact figure.
The last line is the verdict; the exit status is 0 only if every case holds.
"""

import argparse
import fnmatch
import ipaddress
import os
import resource
import sys
from time import monotonic as now

from tests.torture.rough import bad_clients, heavy_clients  # noqa: F401 - they fill CASES
from tests.torture.rough.meter import meter
from tests.torture.rough.registry import CASES
from tests.torture.rough.wire import (
    WIRES,
    Outcome,
    opt,
)


def run(name):
    function, _, allowed, budget = CASES[name]
    meter.begin()
    began = now()
    try:
        outcome, detail = "accepted", function() or ""
    except Outcome as ended:
        outcome, detail = ended.args
    while WIRES:
        WIRES.pop().reset()
    meter.aftermath(10, budget)
    calm = meter.settle(10)
    growth = meter.peak - meter.base
    faults = [
        why
        for why, broken in {
            "outcome": outcome not in allowed,
            "rss": growth > budget,
            "latency": meter.worst * 1000 > opt.latency,
            "bystander": meter.trouble or not calm,
        }.items()
        if broken
    ]
    print(
        f"{name:23}{outcome:10}{f'{growth:+.0f}' if opt.pid else '-':>8}"
        f"{meter.worst * 1000:9.0f}{now() - began:6.1f}  "
        f"{'FAILS ' + ','.join(faults) if faults else 'holds':18} {ascii(detail)[1:-1][:70]}".rstrip(),
        flush=True,
    )
    return not faults, growth, meter.worst


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--port", type=int)
    add("--pid", type=int, help="top process of the broker; without it RSS and descriptors go unchecked")
    add("--only", default="*", help="comma-separated case names or globs")
    add("--list", action="store_true")
    add("--latency", type=float, default=1000, help="worst bystander round trip allowed, ms (default 1000)")
    add("--max-rss", type=int, default=4096, help="start no further case above this many MiB (default 4096)")
    for name, default in ("host", "127.0.0.1"), ("vhost", "/"), ("login", "guest"), ("passcode", "guest"):
        add("--" + name, default=default, help=f"default {default}")
    parser.parse_args(namespace=opt)
    for pattern in (patterns := opt.only.split(",")):
        if not fnmatch.filter(CASES, pattern):
            parser.error(f"no case matches {pattern!r}; see --list")
    chosen = [name for name in CASES if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]
    if opt.list:
        for name in chosen:
            _, text, allowed, budget = CASES[name]
            print(f"{name:23}{text}. Holds: {' or '.join(allowed)}; RSS within +{budget} MiB")
        return
    if not opt.port:
        parser.error("--port is required")
    try:
        if not ipaddress.ip_address(opt.host).is_loopback:
            raise ValueError(f"{opt.host} is not a loopback address")
        if opt.pid and not os.path.exists(f"/proc/{opt.pid}"):
            raise ValueError(f"no process {opt.pid}")
    except ValueError as error:
        sys.exit(f"rough REFUSES: {error}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    sys.setswitchinterval(0.001)
    began, results = now(), {}
    meter.start()
    if not meter.settle(10):
        sys.exit(f"rough FAILS: a well-behaved client gets no service ({meter.trouble or 'slow'})")
    print(f"RSS at the start {meter.rss():.0f} MiB")
    print(f"{'case':23}{'outcome':10}{'RSS MiB':>8}{'worst ms':>9}{'s':>6}")
    for name in chosen:
        results[name] = run(name)
        if not results[name][0] and not meter.settle(10):
            print("the broker no longer serves the bystander; stopping")
            break
        if meter.rss() > opt.max_rss:
            print(f"the broker is over {opt.max_rss} MiB; stopping")
            break
    held, growths, worsts = zip(*results.values(), strict=True)
    print(
        f"rough {'HOLDS' if sum(held) == len(chosen) else 'FAILS'}: "
        f"{sum(held)} of {len(chosen)} cases hold, "
        f"worst bystander {max(worsts) * 1000:.0f} ms, "
        + (f"worst RSS growth {max(growths):.0f} MiB" if opt.pid else "RSS unchecked")
        + f", {now() - began:.0f} s"
    )
    sys.exit(0 if sum(held) == len(chosen) else 1)


if __name__ == "__main__":
    main()
