"""The table of cases, in the order that they run."""

from tests.torture.rough.wire import (
    Wire,
)

CASES = {}  # name: (function, description, allowed outcomes, RSS budget in MiB)


def case(allowed, mib=64):
    def register(function):
        CASES[function.__name__.replace("_", "-")] = function, function.__doc__, allowed.split(), mib

    return register


def bytes_case(name, text, allowed, chunks, connect=True):
    def function():
        Wire(connect).ask(chunks())

    CASES[name] = function, text, allowed.split(), 64
