"""Makes a target of the Hoofbeat whose HTTP API the command uses."""

import copy
import re
from collections.abc import Iterator

import click

from broker.bridge.errors import MoveError, Refused
from broker.bridge.targets import Importer
from broker.cli.api import Api, Refusal, segment


def importer(shared: Api) -> Importer:
    api = copy.copy(shared)  # Each thread needs its own `last_report`.

    def request(address: str, lines: bytes) -> Iterator[int]:
        try:
            for count in api.progress(f"queues/{segment(address)}/import", lines):
                yield count + api.last_report.get("skipped", 0)
        except Refusal as refusal:
            raise Refused(re.sub(r"^line \d+: ", "", refusal.message)) from None
        except click.ClickException as error:
            raise MoveError(error.message) from None

    return Importer(request)
