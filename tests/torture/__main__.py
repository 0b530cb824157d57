"""Runs the ledger on each setup, and then the rough clients.

Options that are not listed here go to the ledger. A run that fails keeps its logs. The setup five-members
runs only if --only names it.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.servers import Broker
from tests.torture.ledger.members.accounts import print_figures, read_figures
from tests.torture.setups import ON_REQUEST, SETUPS, ledger_command, obstacle


def rough(folder, output):
    with Broker(folder) as broker:
        target = ["--port", str(broker.port), "--pid", str(broker.process.pid)]
        return subprocess.call([sys.executable, "-m", "tests.torture.rough", *target], **output)


def run(name, seed, options, outcomes, *, is_alone):
    """Returns the folder of a run that fails, and adds the figures of a group's faults to `outcomes`.

    Beside others, a run prints nothing until it has ended.
    """
    folder = Path(tempfile.mkdtemp(prefix=f"torture-{name}-{seed}-"))
    heading, log = f"== {name}", folder / "output"
    with log.open("w") as file:
        output = {} if is_alone else {"stdout": file, "stderr": file}
        if is_alone:
            print(heading, flush=True)
        if name == "rough":
            status = rough(folder, output)
        else:
            status = subprocess.call(ledger_command(name, folder, "--seed", str(seed), *options), **output)
    if not is_alone:
        print(f"{heading}\n{log.read_text()}", end="", flush=True)
    outcomes += read_figures(folder)
    return folder if status else shutil.rmtree(folder)


def main():
    known = [*SETUPS, "rough"]
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--only", nargs="+", choices=known, default=[each for each in known if each not in ON_REQUEST]
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[1], metavar="SEED")
    parser.add_argument("--parallel", type=int, default=1, metavar="N", help="how many runs go side by side")
    chosen, options = parser.parse_known_args()
    skipped = {name: reason for name in chosen.only if (reason := obstacle(name))}
    runs = [(name, seed) for seed in chosen.seeds for name in chosen.only if name not in ("rough", *skipped)]
    runs += [("rough", 0)] if "rough" in chosen.only else []
    outcomes = []
    with ThreadPoolExecutor(chosen.parallel) as pool:
        folders = pool.map(lambda each: run(*each, options, outcomes, is_alone=chosen.parallel == 1), runs)
        failed = list(filter(None, folders))
    if outcomes:
        print("== the faults of members, over all runs")
        print_figures(outcomes)
    for name, reason in skipped.items():
        print(f"skipped {name}: {reason}")
    print(
        f"{len(runs) - len(failed)} of {len(runs)} runs hold", *(f"see {each}" for each in failed), sep="\n"
    )
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
