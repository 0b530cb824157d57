"""`hoofbeat history` and `hoofbeat replay`."""

import itertools
import json
from datetime import datetime
from operator import itemgetter

import click

from broker.cli.api import Api, with_api
from broker.cli.display import Columns, confirm, json_option, moment, report, show, yes_option
from broker.cli.messages import PREVIEW, preview

_TIMES = "A TIME is how long ago (2h), a date and time (2025-03-04T09:30), or ms since 1970."


def _with_zone(_context: click.Context, _parameter: click.Parameter, text: str | None) -> str | None:
    """Times are shown in this machine's zone, so they are read in it too. The broker reads the rest."""
    if text is None or text.isdigit():
        return text
    try:
        return datetime.fromisoformat(text).astimezone().isoformat()
    except (ValueError, OverflowError):
        return text


_until_option = click.option("--until", metavar="TIME", callback=_with_zone, help="[default: now]")
_id_option = click.option("--id", help="Only this message.")
_correlation_option = click.option("--correlation-id", help="Only those that have it.")


@click.command(epilog=_TIMES)
@click.argument("destination")
@click.option("--since", metavar="TIME", default="1h", show_default=True, callback=_with_zone)
@_until_option
@_id_option
@_correlation_option
@click.option("--limit", type=click.IntRange(1), default=100, show_default=True, help="The most to show.")
@json_option
@with_api
def history(api: Api, limit: int, as_json: bool, **search: str | None) -> None:
    """Search the archive for what was sent to DESTINATION.

    The oldest come first. --json has their headers and whole bodies.
    """
    items = api.items("history", limit=limit + 1, most_bytes=None if as_json else PREVIEW, **search)
    found = list(itertools.islice(items, limit + 1))
    columns: Columns = {
        "ID": itemgetter("id"),
        "SENT": lambda message: moment(message["enqueued"]),
        "USER": lambda message: message["user"] or None,
        "CORRELATION": lambda message: message["headers"].get("correlation-id"),
        "SIZE": itemgetter("size"),
        "BODY": preview,
    }
    show(found[:limit], columns, as_json=as_json)
    if len(found) > limit:
        click.echo(f"These are the first {limit:,}. Raise --limit, or narrow the search.", err=True)


@click.command(epilog=_TIMES)
@click.argument("destination")
@click.option("--since", metavar="TIME", required=True, callback=_with_zone)
@_until_option
@_id_option
@_correlation_option
@click.option("--to", metavar="OTHER", help="Send them there instead.")
@yes_option
@json_option
@with_api
def replay(api: Api, yes: bool, as_json: bool, **choice: str | None) -> None:
    """Send DESTINATION's archived messages again."""
    source, target = choice["destination"], choice["to"] or choice["destination"]
    confirm(f"Send {source}'s chosen messages since {choice['since']} again, to {target}?", yes)
    body = json.dumps({name: value for name, value in choice.items() if value is not None}).encode()
    report(api.progress("replay", body), "replayed", as_json=as_json)
