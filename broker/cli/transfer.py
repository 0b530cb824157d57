"""`hoofbeat export` and `hoofbeat import`."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import click

from broker.cli.api import Api, segment, with_api
from broker.cli.display import count_of_messages, follow, harmless, report
from broker.cli.options import json_option

_REQUEST_SIZE = 2**19  # bytes of lines, well under the broker's cap


@click.command()
@click.argument("queue")
@click.argument("file", type=click.File("wb", lazy=True), default="-")
@with_api
def export(api: Api, queue: str, file: BinaryIO) -> None:
    """Copy QUEUE's messages to FILE as JSON Lines.

    With no FILE, they go to standard output. Pause a queue that has consumers first.
    """

    def copy() -> Iterator[int]:
        lines = api.lines(f"queues/{segment(queue)}/export")
        first = list(itertools.islice(lines, 1))  # a refusal leaves an existing file as it was
        to_terminal = file.isatty()
        for count, line in enumerate(itertools.chain(first, lines), 1):
            file.write(f"{harmless(line.decode().rstrip())}\n".encode() if to_terminal else line)
            yield count
        file.flush()

    with _file_trouble("write"):
        count = follow(copy(), "exported")
    click.echo(f"exported {count_of_messages(count)}", err=True)


@click.command("import")
@click.argument("queue")
@click.argument("file", type=click.File("rb"), default="-")
@json_option
@with_api
def import_(api: Api, queue: str, file: BinaryIO, as_json: bool) -> None:
    """Add an export's messages to QUEUE.

    With no FILE, they come from standard input. It stops at the first line that is wrong.
    """

    def send() -> Iterator[int]:
        total, first_line = 0, 1
        for lines in _requests(file):
            count = 0
            for count in api.progress(
                f"queues/{segment(queue)}/import", b"".join(lines), first_line=first_line
            ):
                yield total + count
            total, first_line = total + count, first_line + len(lines)

    report(send(), "imported", as_json=as_json)


def _requests(lines: Iterable[bytes]) -> Iterator[list[bytes]]:
    gathered, size = [], 0
    with _file_trouble("read"):
        for line in lines:
            gathered.append(line)
            if (size := size + len(line)) >= _REQUEST_SIZE:
                yield gathered
                gathered, size = [], 0
    yield gathered


@contextlib.contextmanager
def _file_trouble(verb: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # click ends quietly, as `| head` expects
    except OSError as error:
        raise click.ClickException(f"cannot {verb} the file: {error.strerror}") from None
