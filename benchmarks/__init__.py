"""Measurements on real servers. Run each from the repository's root: `python -m benchmarks.backlog`."""
