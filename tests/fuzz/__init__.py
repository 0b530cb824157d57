"""Fuzz harnesses. pytest does not collect them, and CI does not run them.

    .venv/bin/pip install atheris
    .venv/bin/python -m tests.fuzz.frame_parser -max_total_time=120

The others are `selector_parser` and `envelope_reader`. An input that fails is saved as crash-<digest>;
give that file as the argument to replay it.
"""
