"""Runs the ledger on each setup, and then the rough clients, one run at a time.

Options that are not listed here go to the ledger. A run that fails keeps its logs.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.servers import Broker
from tests.torture.setups import SETUPS, ledger_command


def rough(folder):
    with Broker(folder) as broker:
        target = ["--port", str(broker.port), "--pid", str(broker.process.pid)]
        return subprocess.call([sys.executable, "-m", "tests.torture.rough", *target])


def main():
    known = [*SETUPS, "rough"]
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", nargs="+", choices=known, default=known)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1], metavar="SEED")
    chosen, options = parser.parse_known_args()
    runs = [(name, seed) for seed in chosen.seeds for name in chosen.only if name != "rough"]
    runs += [("rough", 0)] if "rough" in chosen.only else []
    failed = []
    for name, seed in runs:
        print(f"== {name}", flush=True)
        folder = Path(tempfile.mkdtemp(prefix=f"torture-{name}-{seed}-"))
        if name == "rough":
            status = rough(folder)
        else:
            status = subprocess.call(ledger_command(name, folder, "--seed", str(seed), *options))
        if status:
            failed.append(folder)
        else:
            shutil.rmtree(folder)
    print(
        f"{len(runs) - len(failed)} of {len(runs)} runs hold", *(f"see {each}" for each in failed), sep="\n"
    )
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
