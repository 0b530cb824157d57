"""Implements the commands that tell what has happened to a message, and that show messages as they pass."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import click

from broker.cli.api import Api, with_api
from broker.cli.display import exact_moment, harmless, moment, remark, show_rows
from broker.cli.options import json_option

_MOST_GAPS = 10  # The latest so many destinations with gaps are named.
_POLL_WAIT = 2  # seconds
_MAY_MEAN = """\
That can mean:
  - It was never sent, or the broker refused it.
  - The name is only a part of its id, correlation id or key, or is only in its body or another header.
  - It is older than the trace, or came while its destination was sampled or had `trace` off.
  - It went to a temporary destination, or to one that you have no grant to read.
To look further:
  hoofbeat browse QUEUE --contains TEXT    searches the bodies in a queue, stream or dead-letter queue
  hoofbeat history DESTINATION             searches the archive, if there is one"""


def _show_story(story: Any) -> None:
    names = ", ".join(f"{header} {text}" for header, text in story["names"].items())
    click.echo(harmless(f"Message {story['id']}" + (f" ({names})" if names else "")))
    rows = []
    for event in story["events"]:
        if event["note"]:
            rows.append(["...", "", event["note"]])
        rows.append([exact_moment(event["time"]), event["destination"], event["text"]])
    for place in story["now"]:
        due = f" It is due at {moment(place['due'])}." if place["due"] else ""
        rows.append(["Now", place["destination"], place["text"] + due])
    show_rows([["", *row] for row in rows])
    click.echo()


def _gaps_in_words(gaps: list[Any]) -> Iterator[str]:
    """Yields a sentence for each destination and cause, since one flood leaves many gaps."""
    spans: dict[tuple[str, str], list[Any]] = {}
    for gap in gaps:
        key = gap["destination"], gap["cause"]
        spans[key] = [*spans.pop(key, []), gap]
    if len(spans) > _MOST_GAPS:
        yield f"Only the latest gaps are listed. --json has {len(spans) - _MOST_GAPS} more."
    for (destination, cause), alike in [*spans.items()][-_MOST_GAPS:]:
        since, until = moment(alike[0]["since"]), moment(max(gap["until"] for gap in alike))
        when = f"at {since}" if since == until else f"between {since} and {until}"
        if cause == "purged":
            yield f"{destination} was purged {when}, which records nothing for each message."
        elif destination == ">":
            yield f"Every destination without trace = all was sampled {when}: too many were busy at once."
        else:
            yield f"{destination} was sampled {when}: it was too busy for all its events to be recorded."


def _reach_in_words(found: Any) -> str:
    if not (since := moment(found["reaches_back_to"], with_zone=True)):
        return "The trace is empty."
    older = "when it began" if found["is_whole"] else "and older events have made room for newer ones"
    return f"The trace reaches back to {since}, {older}."


@click.command()
@click.argument("name", metavar="ID")
@json_option
@with_api
def trace(api: Api, name: str, as_json: bool) -> None:
    """Tell what has happened to a message, and where it is now.

    ID is a whole message id, handle, correlation id, replace-id, dedupe-id or job id. If several messages
    have it, the latest 20 are told, with the newest last. It exits with 1 if none is found.
    """
    found = api.call("GET", "trace", id=name)
    if as_json:
        click.echo(json.dumps(found, indent=2))
    else:
        for story in reversed(found["stories"]):
            _show_story(story)
        if not found["stories"]:
            click.echo(harmless(f"The trace has no message with the id, correlation id or key {name}."))
        if found["has_more"]:
            click.echo(f"These are the latest {len(found['stories'])}. Older messages have that name too.")
        for line in _reach_in_words(found), *_gaps_in_words(found["gaps"]):
            click.echo(harmless(line))
        if not found["stories"]:
            click.echo(f"\n{_MAY_MEAN}")
    if not found["stories"]:
        raise click.exceptions.Exit(1)


def _passing(api: Api, destination: str, selector: str | None) -> Iterator[Any]:
    """Yields messages without end, and remarks on each stretch in which some are missed."""
    query = {"destination": destination, "selector": selector}
    answer = api.call("GET", "tail", **query)
    if not re.search(r"[*>#]", destination) and (note := api.note_on(destination)):
        remark(
            note if "/" in destination else f"{note} For a topic or stream, begin with /topic/ or /stream/."
        )
    remark(f"Watching {destination}. Nothing is taken from it. Press Ctrl-C to stop.")
    was_sampled = False
    while True:
        answer = api.call("GET", "tail", **query, after=answer["next"], wait=_POLL_WAIT)
        if answer["is_sampled"] and not was_sampled:
            remark("Sampled: messages are coming faster than they can be shown, so some are left out.")
        elif was_sampled and not answer["is_sampled"]:
            remark("No longer sampled.")
        was_sampled = answer["is_sampled"]
        yield from answer["items"]


def _line_for(message: Any) -> str:
    if message["encoding"] == "base64":
        body = f"(binary, {message['size']:,} bytes)"
    elif message["is_cut"]:
        body = f"{message['body']}... ({message['size']:,} bytes)"
    else:
        body = message["body"] or "(empty)"
    return harmless("  ".join([exact_moment(message["time"]), message["destination"], message["id"], body]))


@click.command()
@click.argument("destination")
@click.option("--selector", help="Only those that this JMS selector fits.")
@click.option("-n", "--count", type=click.IntRange(1), help="Stop after so many messages.")
@json_option
@with_api
def tail(api: Api, destination: str, selector: str | None, count: int | None, as_json: bool) -> None:
    """Show messages as they pass, without taking them.

    DESTINATION is a queue, topic or stream, and may have wildcards. Each line has a message's time,
    destination and id, and the first 4 KiB of its body. With --json it is an object that has the headers too.
    """
    with contextlib.suppress(KeyboardInterrupt):
        for message in itertools.islice(_passing(api, destination, selector), count):
            click.echo(json.dumps(message) if as_json else _line_for(message))
