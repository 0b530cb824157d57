"""What OpenTelemetry costs for each message: the CPU time of the node, Redis and the exporter. Linux only."""

import argparse
import time

from benchmarks.harness import Bench, cpu_seconds, resident_mib
from benchmarks.workloads import WORKLOADS
from tests.otel.receivers import Receiver

# Each case has the sampler, or None if the export is off.
_CASES = {"off": None, "none sampled": "always_off", "all sampled": "always_on"}


def settled_cpu_seconds(pids: set[int]) -> float:
    """Reads the CPU time of some processes once they have come to rest."""
    before, after = -1.0, sum(map(cpu_seconds, pids))
    while pids and after - before > 0.001:
        time.sleep(0.6)
        before, after = after, sum(map(cpu_seconds, pids))
    return after


def report(case: str, workload: str, count: int, seconds: float) -> None:
    with Bench("always", seconds) as bench:
        receiver, sampler = bench.enter_context(Receiver()), _CASES[case]
        variables = receiver.variables | {"OTEL_TRACES_SAMPLER": sampler or ""}
        bench.start(environment=variables, otel=bool(sampler))
        exporters, sent = bench.nodes[0].children(), []
        options = WORKLOADS[workload].arguments(seconds) + (f" -n {count}" if count else "")

        def work() -> float:
            sent.append(bench.load(options))
            return sent[0]

        before = settled_cpu_seconds(exporters)
        cost = bench.cost(work)
        exporter = 1e6 * (settled_cpu_seconds(exporters) - before) / sent[0]
        spans = sum(len(each.resource_spans[0].scope_spans[0].spans) for each in receiver.requests)
        print(
            f"{workload:<10} {case:<13} node {cost.node:.1f} µs, Redis {cost.redis:.1f} µs, "
            f"exporter {exporter:.0f} µs and {sum(map(resident_mib, exporters)):.0f} MiB; "
            f"{sent[0]:,.0f} messages, {spans:,} spans",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="pipelined,workers", help="workloads of `make bench`")
    parser.add_argument("--messages", type=int, default=8000, help="0 floods for --seconds instead")
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    for workload in options.only.split(","):
        for case in _CASES:
            report(case, workload, options.messages, options.seconds)


if __name__ == "__main__":
    main()
