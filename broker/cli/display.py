"""Shows the admin commands' tables and progress to people, and asks them to confirm."""

import json
import sys
import time
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import click

# Each heading has a function that reads its cell from an item.
Columns = Mapping[str, Callable[[Any], object]]

SOURCES = {"config": "config file", "stored": "stored"}  # A user or a policy comes from one of these.
PREVIEW = 60  # bytes of a body in a table
_REDRAW = 0.1  # seconds


def harmless(text: str) -> str:
    """Spells out whatever could drive a terminal, break a line or reorder it."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def count_of_messages(count: int) -> str:
    return f"{count:,} message{'' if count == 1 else 's'}"


def preview(message: Any) -> str:
    """Returns the start of a message's body, for a table."""
    if message["encoding"] == "base64":
        return "(binary)"
    return f"{message['body']}{'...' if message['truncated'] else ''}"


def moment(ms: int | None, *, with_zone: bool = False) -> str | None:
    """Writes a time in ms since 1970 as a date and time in this machine's zone."""
    form = "%Y-%m-%d %H:%M:%S %Z" if with_zone else "%Y-%m-%d %H:%M:%S"
    try:
        return datetime.fromtimestamp(ms / 1000).astimezone().strftime(form) if ms else None
    except (ValueError, OverflowError):  # A sender can ask for any time.
        return "far ahead"


def exact_moment(ms: float) -> str:
    """Writes the time of an event as `moment` does, and adds the milliseconds."""
    return f"{moment(int(ms))}.{int(ms) % 1000:03}"


def duration(seconds: float | None) -> str | None:
    """Writes a duration roughly, in the largest unit that it has at least two of."""
    if seconds is None:
        return None
    for unit, size in {"d": 86400, "h": 3600, "m": 60}.items():
        if seconds >= 2 * size:
            return f"{int(seconds // size)}{unit}"
    return f"{int(seconds)}s"


def exact_duration(ms: int) -> str:
    """Writes a duration with nothing rounded, as in "1d 12h"."""
    parts = []
    for unit, size in {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}.items():
        count, ms = divmod(ms, size)
        if count:
            parts.append(f"{count}{unit}")
    return " ".join(parts) or "0s"


def show(items: Iterable[Any], columns: Columns, *, as_json: bool) -> None:
    """Prints items as JSON, or as a table whose columns of numbers are aligned to the right."""
    if as_json:
        click.echo(json.dumps(list(items), indent=2))
        return
    rows = [[read(item) for read in columns.values()] for item in items]
    show_rows([list(columns), *rows])


def show_rows(rows: Sequence[Sequence[object]]) -> None:
    """Prints rows with their cells in columns."""
    numeric = [any(isinstance(value, int | float) for value in column) for column in zip(*rows, strict=True)]
    lines = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for text, width, to_the_right in zip(line, widths, numeric, strict=True):
            gap = " " * (width - _width(text))
            cells.append(gap + text if to_the_right else text + gap)
        click.echo("  ".join(cells).rstrip())


def _cell(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:,.1f}"
    return "-" if value is None else harmless(str(value))


def _width(text: str) -> int:
    """Returns how many columns of a terminal a text takes."""
    if text.isascii():
        return len(text)
    return sum(
        2 if unicodedata.east_asian_width(each) in ("W", "F") else not unicodedata.combining(each)
        for each in text
    )


def remark(text: str) -> None:
    """Prints a note, unless it is empty. It goes to standard error, so that a script's input stays clean."""
    if text:
        click.echo(harmless(text), err=True)


def confirm(question: str, yes: bool) -> None:
    """Asks a question unless --yes was given, and ends the command if the answer is not yes."""
    if yes:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        raise click.ClickException("there is no terminal to ask for confirmation on; add --yes to go ahead")
    click.confirm(harmless(question), abort=True, err=True)


def follow(counts: Iterable[int], done: str) -> int:
    """Shows a running count on a terminal, and returns the last. A failure says how far it got."""
    count, drawn, live = 0, time.monotonic(), sys.stderr.isatty()
    try:
        for count in counts:
            if live and time.monotonic() > drawn + _REDRAW:
                drawn = time.monotonic()
                click.echo(f"\r{done} {count_of_messages(count)}...", nl=False, err=True)
    except click.ClickException as error:
        so_far = f" ({done} {count_of_messages(count)} by then)" if count else ""
        raise click.ClickException(error.message + so_far) from None
    except KeyboardInterrupt:
        raise click.ClickException(
            f"interrupted ({done} at least {count_of_messages(count)} by then)"
        ) from None
    finally:
        if live:
            click.echo("\r\x1b[K", nl=False, err=True)
    return count


def report(counts: Iterable[int], done: str, *, as_json: bool, missing: str | None = None) -> None:
    """Follows a change to its end, and prints its count after the verb `done`.

    If `missing` is given and the count is 0, the command fails with that text.
    """
    count = follow(counts, done)
    if missing and not count:
        raise click.ClickException(harmless(missing))
    click.echo(json.dumps({"count": count}) if as_json else f"{done} {count_of_messages(count)}")
