"""Turns the destinations and headers of three brokers into typed options.

Nothing behind it knows their spelling. table.py and docs/headers.rst list them all.
"""
