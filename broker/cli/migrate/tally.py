"""What a run has done, which its threads add to."""

import threading
from collections import Counter
from collections.abc import Iterable

import click

from broker.cli.display import count_of_messages, harmless


class Tally:
    def __init__(self) -> None:
        self.total = 0
        self._moved: Counter[str] = Counter()
        self._shortfalls: Counter[tuple[str, str]] = Counter()
        self._left: dict[str, str] = {}
        self._lock = threading.Lock()

    def add(self, place: str, count: int, shortfalls: Iterable[str] = ()) -> None:
        with self._lock:
            self.total += count
            self._moved[place] += count
            self._shortfalls.update((place, each) for each in shortfalls)

    def leave(self, what: str, reason: str | None) -> None:
        """Note why something stays at the source, or with None that it no longer does."""
        with self._lock:
            if reason:
                self._left[what] = reason
            else:
                self._left.pop(what, None)

    @property
    def is_complete(self) -> bool:
        return not self._left

    def show(self) -> None:
        with self._lock:
            for place, count in sorted(self._moved.items()):
                click.echo(harmless(f"{place}: {count_of_messages(count)}"))
                for (where, shortfall), times in self._shortfalls.items():
                    if where == place:
                        click.echo(harmless(f"  {times:,} {shortfall}"))
            for what, reason in self._left.items():
                click.echo(harmless(f"{what} stays at the source: {reason}"))
