"""Implements the admin commands that look at messages, or pick some out to change."""

import base64
import json
import os
import time
from collections.abc import Callable
from operator import itemgetter
from typing import Any, BinaryIO

import click

from broker.cli.api import Api, segment, with_api
from broker.cli.display import (
    PREVIEW,
    Columns,
    confirm,
    count_of_messages,
    duration,
    exact_duration,
    harmless,
    moment,
    preview,
    remark,
    report,
    show,
)
from broker.cli.options import TIME_FORMS, header_option, json_option, limit_option, with_zone, yes_option
from broker.model.destination import SHARED_DEAD_LETTERS
from broker.model.errors import ClientError


def _not_blank(_context: click.Context, _parameter: click.Parameter, text: str | None) -> str | None:
    """Refuses a blank value, so that an unset shell variable does not choose every message."""
    if text is not None and not text.strip():
        raise click.BadParameter("it cannot be empty")
    return text


def _time_in_ms(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if not (zoned := with_zone(context, parameter, text)):
        return None
    # It is imported late, so that the other commands do not wait for pydantic.
    from broker.model.units import past_time

    try:
        return past_time(zoned, time.time_ns() // 1000) // 1000
    except ClientError as error:
        raise click.BadParameter(str(error)) from None


def _filter_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, text in {
        "--reason": "Only dead letters with this reason.",
        "--origin": "Only dead letters from there.",
        "--contains": "Only those with this text in the body.",
        "--selector": "Only those that this JMS selector fits.",
    }.items():
        command = click.option(name, callback=_not_blank, help=text)(command)
    return command


_id_option = click.option("--id", "message_id", callback=_not_blank, help="Only this one, by handle or id.")


def _time_of_death(message: Any) -> str | None:
    text = message["headers"].get("dead-lettered-at", "")
    return moment(int(text)) if text.isdecimal() and len(text) < 16 else None


def _count(api: Api, queue: str, **filters: object) -> Any:
    """Has the broker count the messages that fit, and shows any hints about a selector that matches none."""
    counted = api.call("GET", f"queues/{segment(queue)}/count", **filters)
    for hint in counted.get("hints", ()):
        remark(f"hint: {hint}")
    return counted


@click.command(epilog=TIME_FORMS)
@click.argument("queue")
@click.option(
    "--state", type=click.Choice(["ready", "pending", "delayed"]), default="ready", show_default=True
)
@click.option("--since", metavar="TIME", callback=_time_in_ms, help="Only those enqueued from then on.")
@click.option("--newest-first", is_flag=True, help="Read a stream backwards.")
@click.option("--from", "start", metavar="ID|TIME", callback=with_zone, help="Begin there in a stream.")
@_filter_options
@limit_option
@json_option
@with_api
def browse(
    api: Api, queue: str, newest_first: bool, start: str | None, limit: int, as_json: bool, **filters: object
) -> None:
    """Show QUEUE's messages without taking them.

    --json has their headers and whole bodies. A search also says how many match in all.
    """
    reading = {
        "most_bytes": None if as_json else PREVIEW,
        "order": "newest" if newest_first else None,
        "from": start,
    }
    found = list(api.items(f"queues/{segment(queue)}/messages", limit, **reading, **filters))
    optional: Columns = {
        "DUE": lambda message: moment(message["due"]),
        "HOLDER": lambda message: message["holder"] and message["holder"]["connection"],
        "CLIENT_ID": lambda message: message["holder"] and message["holder"]["client_id"],
        "HELD": lambda message: message["holder"] and duration(message["holder"]["seconds"]),
        "DIED": _time_of_death,
        "ORIGIN": lambda message: message["headers"].get("original-destination"),
        "REASON": lambda message: message["headers"].get("dlqDeliveryFailureCause"),
    }
    columns: Columns = {
        "HANDLE": itemgetter("handle"),
        "SENT": lambda message: moment(message["sent"]),
        "DELIVERIES": itemgetter("deliveries"),
        "SIZE": itemgetter("size"),
        **{heading: read for heading, read in optional.items() if any(map(read, found))},
        "BODY": preview,
    }
    show(found, columns, as_json=as_json)
    if any(value for name, value in filters.items() if name != "state"):
        total = len(found) if 0 < len(found) < limit and not start else _count(api, queue, **filters)["count"]
        remark(f"{count_of_messages(total)} matched")


def _describe_choice(
    api: Api, queue: str, message_id: str | None, filters: dict[str, str | None], **search: str
) -> tuple[str, str | None]:
    """Returns words for what a command would take, and the extent that keeps it to those messages."""
    if message_id:
        return f"message {message_id}", None
    counted = _count(api, queue, **filters, **search, extent="true")
    terms = [text if name == "selector" else f"{name} {text!r}" for name, text in filters.items() if text]
    words = count_of_messages(counted["count"]) + (f" with {' and '.join(terms)}" if terms else "")
    return words, counted["extent"]


def _relocate(
    api: Api, queue: str, action: str, done: str, as_json: bool, choice: dict[str, str | None]
) -> None:
    """Has the broker remove, move or retry the chosen messages, and reports how many it took."""
    missing = choice["id"] and f"{queue} has no message {choice['id']} that can be {done}"
    counts = api.progress_with(f"queues/{segment(queue)}/{action}", choice)
    report(counts, done, as_json=as_json, missing=missing)


@click.command()
@click.argument("queue")
@click.argument("given_id", metavar="[ID]", required=False, callback=_not_blank)
@_id_option
@_filter_options
@yes_option
@json_option
@with_api
def remove(
    api: Api,
    queue: str,
    given_id: str | None,
    message_id: str | None,
    yes: bool,
    as_json: bool,
    **filters: str | None,
) -> None:
    """Drop some ready or delayed messages from QUEUE.

    ID is a message's handle, as `browse` shows it, or its id.
    """
    if not ((message_id := given_id or message_id) or any(filters.values())):
        raise click.UsageError("give an ID, or a filter such as --selector; `purge` drops them all")
    if not yes:
        which, filters["extent"] = _describe_choice(api, queue, message_id, filters, state="ready,delayed")
        confirm(f"Drop {which} from {queue}?", yes)
    _relocate(api, queue, "remove", "removed", as_json, {"id": message_id, **filters})


@click.command()
@click.argument("queue")
@click.argument("to")
@_id_option
@_filter_options
@yes_option
@json_option
@with_api
def move(
    api: Api, queue: str, to: str, message_id: str | None, yes: bool, as_json: bool, **filters: str | None
) -> None:
    """Move QUEUE's ready messages to the back of TO."""
    note = api.note_on(to)
    if not yes:
        remark(note)
        which, filters["extent"] = _describe_choice(api, queue, message_id, filters, state="ready")
        confirm(f"Move {which} from {queue} to {to}?", yes)
    _relocate(api, queue, "move", "moved", as_json, {"to": to, "id": message_id, **filters})
    if yes:
        remark(note)


@click.command()
@click.argument("queue", default=SHARED_DEAD_LETTERS)
@_id_option
@_filter_options
@yes_option
@json_option
@with_api
def retry(
    api: Api, queue: str, message_id: str | None, yes: bool, as_json: bool, **filters: str | None
) -> None:
    """Send dead letters back to their queues.

    QUEUE is ActiveMQ.DLQ unless it is given.
    """
    # The shared queue is made only by its first dead letter, so its absence is no mistake.
    if not message_id and queue == SHARED_DEAD_LETTERS and api.lacks(queue):
        report([0], "retried", as_json=as_json)
        return
    if not yes:
        which, filters["extent"] = _describe_choice(api, queue, message_id, filters, retry="true")
        confirm(f"Retry {which} in {queue}?", yes)
    _relocate(api, queue, "retry", "retried", as_json, {"id": message_id, **filters})


@click.command()
@click.argument("queue")
@click.argument("message_id", metavar="ID", callback=_not_blank)
@click.option("--body", metavar="TEXT", help="The new body.")
@click.option("--body-file", type=click.File("rb"), help="A file with the new body, or - for standard input.")
@header_option("corrected MESSAGE")
@click.option(
    "--remove-header", "removed", metavar="NAME", multiple=True, help="A header to remove. Repeatable."
)
@yes_option
@json_option
@with_api
def correct(
    api: Api,
    queue: str,
    message_id: str,
    body: str | None,
    body_file: BinaryIO | None,
    headers: dict[str, str],
    removed: tuple[str, ...],
    yes: bool,
    as_json: bool,
) -> None:
    """Change a dead letter's body or headers, and send it back.

    ID is its handle in QUEUE, as `browse` shows it, or its id. The original is removed in the same step.
    """
    if body is not None and body_file:
        raise click.UsageError("give --body or --body-file, and not both")
    if both := headers.keys() & removed:
        raise click.UsageError(f"the header {min(both)} cannot be both set and removed")
    content = body_file.read() if body_file else None if body is None else os.fsencode(body)
    fields: dict[str, object] = {"id": message_id, "headers": {**headers, **dict.fromkeys(removed)}}
    changes = [f"the header {name}" for name in (*headers, *removed)]
    if content is not None:
        fields |= {"body": base64.b64encode(content).decode(), "encoding": "base64"}
        changes.insert(0, f"the body (to {len(content):,} bytes)")
    if not changes:
        raise click.UsageError("give a new body or some headers; `retry` sends a dead letter back as it is")
    confirm(f"Change {', '.join(changes)} of {message_id} in {queue}, and send it back?", yes)
    answer = api.call("POST", f"queues/{segment(queue)}/correct", fields)
    click.echo(json.dumps(answer) if as_json else harmless(f"corrected, and sent back to {answer['to']}"))


@click.command("dead-letters")
@click.argument("queue", default=SHARED_DEAD_LETTERS)
@json_option
@with_api
def dead_letters(api: Api, queue: str, as_json: bool) -> None:
    """Count dead letters by origin and reason.

    QUEUE is ActiveMQ.DLQ unless it is given. `retry` and `remove` take a group by --origin and --reason.
    """
    columns: Columns = {
        **{name.upper(): itemgetter(name) for name in ("origin", "count", "retryable")},
        "FIRST DIED": lambda group: moment(group["first_died"]),
        "LAST DIED": lambda group: moment(group["last_died"]),
        "REASON": itemgetter("reason"),
    }
    show(api.items(f"queues/{segment(queue)}/dead-letters"), columns, as_json=as_json)


@click.command()
@click.argument("queue")
@_id_option
@click.option("--connection", callback=_not_blank, help="Only what this one holds.")
@yes_option
@json_option
@with_api
def release(
    api: Api, queue: str, message_id: str | None, connection: str | None, yes: bool, as_json: bool
) -> None:
    """Take QUEUE's pending messages back from their consumers.

    With --id, it is the consumer that holds that message. A consumer loses all that it holds, and gets
    nothing more until it next answers.
    """
    if message_id:
        who = f"the holder of {message_id}"
    elif connection:
        who = f"connection {connection}"
    else:
        who = "every consumer"
    confirm(f"Requeue all that {who} holds of {queue}?", yes)
    choice = {name: text for name, text in (("id", message_id), ("connection", connection)) if text}
    report(
        [api.call("POST", f"queues/{segment(queue)}/release", choice)["count"]], "released", as_json=as_json
    )


def _about_job(api: Api, job: str) -> str:
    """Returns words that describe a job, to follow its id, or "" if it is not listed, as while it fires."""
    kind = "all" if "@" in job else "jobs"  # A delayed message's id has that sign, and there may be millions.
    for message in api.items("scheduled", search=job, kind=kind, most_bytes=PREVIEW):
        if message["job"] and message["job"]["id"] == job:
            return f", which sends {preview(message)!r} to {', '.join(message['job']['destinations'])}"
    return ""


def _repeats(job: Any) -> str:
    """Says when a job is sent after its next turn."""
    terms = [f"{job['cron']} ({job['zone']})"] if job["cron"] else []
    if job["repeat"]:
        more = f", {job['repeat']:,} more" if job["repeat"] > 0 else ""
        terms.append(f"every {exact_duration(job['period'])}{more}")
    return " then ".join(terms)


@click.command()
@click.option("--search", metavar="TEXT", help="In the id, key, destination, cron entry or body.")
@click.option("--kind", type=click.Choice(["jobs", "delayed", "all"]), default="all", show_default=True)
@click.option("--cancel", "job", metavar="JOB", callback=_not_blank, help="Cancel this one.")
@limit_option
@yes_option
@json_option
@with_api
def scheduled(api: Api, job: str | None, limit: int, yes: bool, as_json: bool, **filters: str | None) -> None:
    """List what waits for its time, the soonest first, or cancel one.

    Jobs are repeating messages, and delayed ones for topics and streams. Queues' delayed messages and
    retries are listed among them.
    """
    if job:
        if not yes:
            confirm(f"Cancel job {job}{_about_job(api, job)}?", yes)
        api.call("DELETE", f"scheduled/{segment(job)}")
        return
    columns: Columns = {
        "JOB": lambda message: (message["job"] or {}).get("id") or message["headers"].get("scheduledJobId"),
        "KEY": lambda message: (message["job"] and message["job"]["key"]) or None,
        "DUE": lambda message: moment(message["due"], with_zone=True),
        "TO": lambda message: message["job"] and ",".join(message["job"]["destinations"]),
        "REPEATS": lambda message: (message["job"] and _repeats(message["job"])) or None,
        "BODY": preview,
        "REFUSED": lambda message: message["headers"].get("scheduledJobRefusal"),
    }
    found = api.items("scheduled", limit, most_bytes=None if as_json else PREVIEW, **filters)
    show(found, columns, as_json=as_json)
