"""Starts libFuzzer from a few good inputs."""

import sys
import tempfile
from pathlib import Path

import atheris


def fuzz(check, seeds):
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        names_inputs = any(not argument.startswith("-") for argument in sys.argv[1:])
        atheris.Setup([sys.argv[0], "-timeout=10", *sys.argv[1:], *([] if names_inputs else [corpus])], check)
        atheris.Fuzz()
