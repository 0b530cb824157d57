"""Implements `hoofbeat history` and `hoofbeat replay`."""

import json
from operator import itemgetter
from typing import Any

import click

from broker.cli.api import Api, with_api
from broker.cli.display import (
    PREVIEW,
    Columns,
    confirm,
    count_of_messages,
    moment,
    preview,
    remark,
    report,
    show,
)
from broker.cli.options import TIME_FORMS, again_option, json_option, limit_option, with_zone, yes_option

_until_option = click.option("--until", metavar="TIME", callback=with_zone, help="[default: now]")
_id_option = click.option("--id", help="Only this message.")
_correlation_option = click.option("--correlation-id", help="Only those that have it.")


@click.command(epilog=TIME_FORMS)
@click.argument("destination")
@click.option("--since", metavar="TIME", default="1h", show_default=True, callback=with_zone)
@_until_option
@_id_option
@_correlation_option
@limit_option
@json_option
@with_api
def history(api: Api, limit: int, as_json: bool, **search: str | None) -> None:
    """Search the archive for what was sent to DESTINATION.

    It may have wildcards, and '>' is every queue, topic and stream.
    The oldest come first. --json has their headers and whole bodies.
    """
    found: list[Any] = []
    terms = {**search, "most_bytes": None if as_json else PREVIEW}
    while True:
        page = api.call("GET", "history", limit=limit + 1 - len(found), **terms)
        found += page["items"]
        if len(found) > limit or not page["next"]:
            break
        terms["after"] = page["next"]
    columns: Columns = {
        "ID": itemgetter("id"),
        "SENT": lambda message: moment(message["enqueued"]),
        **({"TO": itemgetter("destination")} if len({each["destination"] for each in found}) > 1 else {}),
        "USER": lambda message: message["user"] or None,
        "CORRELATION": lambda message: message["headers"].get("correlation-id"),
        "SIZE": itemgetter("size"),
        "BODY": preview,
    }
    show(found[:limit], columns, as_json=as_json)
    if len(found) > limit:
        click.echo(f"These are the first {limit:,}. Raise --limit, or narrow the search.", err=True)
    if page["elsewhere"]:
        remark(f"A bare name is a queue's. There are messages under {' and '.join(page['elsewhere'])}.")
    if page["is_behind"]:
        remark("Some copies have yet to reach MySQL, so messages may be missing here.")


@click.command(epilog=TIME_FORMS)
@click.argument("destination")
@click.option("--since", metavar="TIME", required=True, callback=with_zone)
@_until_option
@_id_option
@_correlation_option
@click.option("--to", metavar="OTHER", help="Send them there instead.")
@again_option
@yes_option
@json_option
@with_api
def replay(api: Api, again: bool, yes: bool, as_json: bool, **choice: str | None) -> None:
    """Send DESTINATION's archived messages again.

    Run with the same arguments, it finishes what an earlier run began, and sends nothing twice.
    """
    job = json.dumps(choice, sort_keys=True)
    note = api.note_on(choice["to"]) if choice["to"] else ""
    if not yes:
        remark(note)
        span = api.call("GET", "history/count", job=job, again=str(again).lower(), **choice)
        for warning in span["warnings"]:
            remark(f"warning: {warning}")
        # The counted span replaces the given one, since a time such as 2h would slide while the user thinks.
        choice |= {"since": span["since"], "until": span["until"]}
        source, target = choice["destination"], choice["to"] or choice["destination"]
        confirm(f"Send {count_of_messages(span['count'])} of {source} again, to {target}?", yes)
    report(api.progress_with("replay", {**choice, "job": job, "again": again}), "replayed", as_json=as_json)
    if yes:
        remark(note)
    if api.last_report.get("was_done"):
        click.echo("This replay had already finished. Add --again to send it afresh.", err=True)
    if api.last_report.get("lapsed"):
        remark("It started afresh in the queues that have been emptied or made anew since its last run.")
    if api.last_report.get("in_doubt"):
        remark(
            "Messages have been purged or removed since it began, so some that it sent before may be gone. "
            "They were not sent again; --again sends them all."
        )
