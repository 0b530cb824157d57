"""The admin commands that look at messages, or pick some out."""

import json
import time
from operator import itemgetter

import click

from broker.cli.api import Api, segment, with_api
from broker.cli.display import PREVIEW, Columns, confirm, count_of_messages, moment, preview, report, show
from broker.cli.options import TIME_FORMS, json_option, limit_option, with_zone, yes_option
from broker.model.errors import ClientError


def _not_blank(_context: click.Context, _parameter: click.Parameter, text: str | None) -> str | None:
    """An unset shell variable must not choose every message."""
    if text is not None and not text.strip():
        raise click.BadParameter("it cannot be empty")
    return text


def _time_in_ms(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if not (zoned := with_zone(context, parameter, text)):
        return None
    from broker.model.times import past_time  # late, so that the other commands do not wait for pydantic

    try:
        return past_time(zoned, time.time_ns() // 1000) // 1000
    except ClientError as error:
        raise click.BadParameter(str(error)) from None


_selector_option = click.option(
    "--selector", callback=_not_blank, help="Only those that this JMS selector fits."
)
_id_option = click.option("--id", "message_id", callback=_not_blank, help="Only this one, by handle or id.")


@click.command(epilog=TIME_FORMS)
@click.argument("queue")
@click.option(
    "--state", type=click.Choice(["ready", "pending", "delayed"]), default="ready", show_default=True
)
@click.option("--since", metavar="TIME", callback=_time_in_ms, help="Only those sent from then on.")
@_selector_option
@limit_option
@json_option
@with_api
def browse(api: Api, queue: str, limit: int, as_json: bool, **filters: object) -> None:
    """Show QUEUE's messages without taking them.

    --json has their headers and whole bodies.
    """
    most_bytes = None if as_json else PREVIEW
    found = list(api.items(f"queues/{segment(queue)}/messages", limit, most_bytes=most_bytes, **filters))
    optional: Columns = {
        "DUE": lambda message: moment(message["due"]),
        "ORIGIN": lambda message: message["headers"].get("original-destination"),
        "REASON": lambda message: message["headers"].get("dlqDeliveryFailureCause"),
    }
    columns: Columns = {
        "HANDLE": itemgetter("handle"),
        "SENT": lambda message: moment(message["enqueued"]),
        "DELIVERIES": itemgetter("deliveries"),
        "SIZE": itemgetter("size"),
        **{heading: read for heading, read in optional.items() if any(map(read, found))},
        "BODY": preview,
    }
    show(found, columns, as_json=as_json)


def _which(
    api: Api, queue: str, message_id: str | None, selector: str | None, *searches: dict[str, str]
) -> str:
    """The words for what a command would take, which is the sum of the searches' counts."""
    if message_id:
        return f"message {message_id}"
    path = f"queues/{segment(queue)}/count"
    count = sum(api.call("GET", path, selector=selector, **search)["count"] for search in searches)
    return count_of_messages(count) + (f" with {selector}" if selector else "")


def _relocate(api: Api, queue: str, action: str, done: str, as_json: bool, **choice: str | None) -> None:
    missing = choice["id"] and f"{queue} has no message {choice['id']} that can be {done}"
    counts = api.progress_with(f"queues/{segment(queue)}/{action}", choice)
    report(counts, done, as_json=as_json, missing=missing)


@click.command()
@click.argument("queue")
@click.argument("given_id", metavar="[ID]", required=False, callback=_not_blank)
@_id_option
@_selector_option
@yes_option
@json_option
@with_api
def remove(
    api: Api,
    queue: str,
    given_id: str | None,
    message_id: str | None,
    selector: str | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Drop some ready or delayed messages from QUEUE.

    ID is a message's handle, as `browse` shows it, or its id.
    """
    if not ((message_id := given_id or message_id) or selector):
        raise click.UsageError("give an ID or --selector; `purge` drops them all")
    if not yes:
        which = _which(api, queue, message_id, selector, {"state": "ready"}, {"state": "delayed"})
        confirm(f"Drop {which} from {queue}?", yes)
    _relocate(api, queue, "remove", "removed", as_json, id=message_id, selector=selector)


@click.command()
@click.argument("queue")
@click.argument("to")
@_id_option
@_selector_option
@yes_option
@json_option
@with_api
def move(
    api: Api, queue: str, to: str, message_id: str | None, selector: str | None, yes: bool, as_json: bool
) -> None:
    """Move QUEUE's ready messages to the back of TO."""
    if not yes:
        which = _which(api, queue, message_id, selector, {"state": "ready"})
        confirm(f"Move {which} from {queue} to {to}?", yes)
    _relocate(api, queue, "move", "moved", as_json, to=to, id=message_id, selector=selector)


@click.command()
@click.argument("queue", default="ActiveMQ.DLQ")
@_id_option
@_selector_option
@yes_option
@json_option
@with_api
def retry(
    api: Api, queue: str, message_id: str | None, selector: str | None, yes: bool, as_json: bool
) -> None:
    """Send dead letters back to their queues.

    QUEUE is ActiveMQ.DLQ unless it is given.
    """
    if not yes:
        which = _which(api, queue, message_id, selector, {"retry": "true"})
        confirm(f"Retry {which} in {queue}?", yes)
    _relocate(api, queue, "retry", "retried", as_json, id=message_id, selector=selector)


@click.command()
@click.option("--cancel", "job", metavar="JOB", callback=_not_blank, help="Cancel this job.")
@limit_option
@yes_option
@json_option
@with_api
def scheduled(api: Api, job: str | None, limit: int, yes: bool, as_json: bool) -> None:
    """List scheduled jobs, or cancel one.

    Jobs are repeating messages, and delayed ones for topics and streams. For a queue's delayed
    messages, use `browse --state delayed`.
    """
    if job:
        confirm(f"Cancel job {job}?", yes)
        api.call("DELETE", f"scheduled/{segment(job)}")
        return
    columns: Columns = {
        "JOB": lambda message: message["headers"].get("scheduledJobId"),
        "DUE": lambda message: moment(message["due"]),
        "TO": lambda message: ",".join(json.loads(message["headers"]["hoofbeat-job"])["destinations"]),
        "BODY": preview,
        "REFUSED": lambda message: message["headers"].get("scheduledJobRefusal"),
    }
    show(
        api.items("scheduled", limit=limit, most_bytes=None if as_json else PREVIEW),
        columns,
        as_json=as_json,
    )
