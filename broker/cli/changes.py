"""Implements the admin commands that change a queue as a whole, or a connection."""

import contextlib
import re
import time
from datetime import datetime
from urllib.parse import quote

import click

from broker.cli.api import Api, Refusal, segment, with_api
from broker.cli.display import confirm, count_of_messages, harmless, remark, report
from broker.cli.options import TIME_FORMS, json_option, with_zone, yes_option


@click.command()
@click.argument("name")
@click.option("--topic", help="Make NAME a durable subscription to this topic.")
@click.option("--client-id", help="The client that will resume the subscription.")
@click.option("--selector", default="", help="The subscription's selector.")
@with_api
def create(api: Api, name: str, topic: str | None, client_id: str | None, selector: str) -> None:
    """Create the queue NAME, and keep it even when it is idle.

    With --topic and --client-id, create a durable subscription, and print its address.
    """
    if topic and client_id:
        fields = {"client_id": client_id, "name": name, "topic": topic, "selector": selector}
        created = api.call("POST", "durables", fields)
        click.echo(harmless(created["address"]))
    elif topic is not None or client_id is not None or selector:
        raise click.UsageError("a durable subscription needs both --topic and --client-id")
    else:
        created = api.call("PUT", f"queues/{segment(name)}")
    if created["existed"]:
        remark(f"{created['address']} existed already")


@click.command()
@click.argument("queue")
@with_api
def pause(api: Api, queue: str) -> None:
    """Stop QUEUE from handing out messages."""
    api.call("POST", f"queues/{segment(queue)}/pause")


@click.command()
@click.argument("queue")
@with_api
def resume(api: Api, queue: str) -> None:
    """Let a paused QUEUE hand out messages again."""
    api.call("POST", f"queues/{segment(queue)}/resume")


def _contents(api: Api, queue: str) -> tuple[str, str]:
    """Returns words for how many messages wait in a queue, and the extent that keeps a change to those."""
    counted = api.call("GET", f"queues/{segment(queue)}/count", state="ready,delayed", extent="true")
    return count_of_messages(counted["count"]), counted["extent"]


@click.command()
@click.argument("queue")
@yes_option
@json_option
@with_api
def purge(api: Api, queue: str, yes: bool, as_json: bool) -> None:
    """Drop QUEUE's ready and delayed messages, or a stream's entries."""
    contents, extent = _contents(api, queue)
    confirm(f"Drop {contents} from {queue}?", yes)
    counts = api.progress_with(f"queues/{segment(queue)}/purge", {"extent": None if yes else extent})
    report(counts, "purged", as_json=as_json)


@click.command()
@click.argument("name")
@click.option("--durable", is_flag=True, help="NAME is the id of a durable subscription.")
@click.option("--group", help="Delete only this group of the stream NAME.")
@yes_option
@with_api
def delete(api: Api, name: str, durable: bool, group: str | None, yes: bool) -> None:
    """Delete the queue or stream NAME and its messages.

    It must have no consumers. A stream's groups go with it.
    """
    name = f"/durable/{name.removeprefix('/durable/')}" if durable else _group_address(name, group)
    path, (contents, extent) = f"queues/{segment(name)}", _contents(api, name)
    if not yes and api.call("GET", path)["is_in_use"]:
        raise click.ClickException(
            harmless(f"{name} has consumers; close their connections first, or purge it")
        )
    confirm(f"Delete {name} and its {contents}?", yes)
    try:
        api.call("DELETE", path, extent=None if yes else extent)
    except Refusal as refusal:
        if refusal.status != 412:
            raise
        # A queue that is being sent to would outgrow every count, so this question is not about a number.
        remark(f"{refusal.message}, and it now has {_contents(api, name)[0]}")
        confirm("Delete it with all that it has by then?", yes)
        api.call("DELETE", path)


def _stream_address(name: str) -> str:
    return f"/stream/{name.removeprefix('/stream/')}"


def _is_in_the_future(text: str) -> bool:
    """Whether a TIME, as `with_zone` leaves it, is yet to come. The broker takes such a time for now."""
    if re.fullmatch(r"[0-9]{12,16}", text):
        return int(text) > 1000 * time.time()
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text).timestamp() > time.time()
    return False


def _group_address(name: str, group: str | None) -> str:
    """Returns the address of a stream's group, or the name as it is if no group is given."""
    if group is None:
        return name
    return f"/group/{name.removeprefix('/stream/')}/{quote(group, safe='', errors='replace')}"


@click.command(epilog=TIME_FORMS)
@click.argument("stream")
@click.option("--keep", type=click.IntRange(0), help="Keep so many of the newest.")
@click.option("--before", metavar="ID|TIME", callback=with_zone, help="Drop those before it.")
@yes_option
@json_option
@with_api
def trim(api: Api, stream: str, keep: int | None, before: str | None, yes: bool, as_json: bool) -> None:
    """Drop STREAM's oldest entries, whether or not its groups have read them."""
    if (keep is None) == (not before):
        raise click.UsageError("give either --keep or --before")
    stream = _stream_address(stream)
    if before and _is_in_the_future(before):
        remark(f"warning: {before} is in the future, so every entry will go")
    which = f"those before {before}" if before else f"all but {keep:,}"
    confirm(f"Of the {_contents(api, stream)[0]} in {stream}, drop {which}?", yes)
    counts = api.progress_with(f"queues/{segment(stream)}/trim", {"keep": keep, "before": before})
    report(counts, "trimmed", as_json=as_json)


@click.command(epilog=TIME_FORMS)
@click.argument("stream")
@click.option("--group", help="Unless STREAM is written /group/STREAM/GROUP.")
@click.option("--to", required=True, callback=with_zone, help="first, last, next, an entry id or a TIME.")
@yes_option
@with_api
def rewind(api: Api, stream: str, group: str | None, to: str, yes: bool) -> None:
    """Move a group's place in STREAM, back or forward."""
    address = _group_address(stream, group)
    if _is_in_the_future(to):
        remark(f"warning: {to} is in the future, so the group will skip all that it has yet to read")
    confirm(f"Make {address} read on from {to}?", yes)
    ready = api.call("POST", f"queues/{segment(address)}/rewind", {"to": to})["ready"]
    click.echo(f"{count_of_messages(ready)} to read")


@click.command("discard-page")
@click.argument("page")
@yes_option
@with_api
def discard_page(api: Api, page: str, yes: bool) -> None:
    """Give up the messages of a damaged or lost PAGE.

    Its queue then goes on. The log and /healthz name the page.
    """
    name = page.strip().rpartition("/")[2]
    confirm(f"Give up the messages in page {name} for good?", yes)
    click.echo(f"dropped {count_of_messages(api.call('DELETE', f'pages/{segment(name)}')['count'])}")


@click.command()
@click.option("--to", metavar="HOST", default="", help="The replica to promote.  [default: the least behind]")
@with_api
def switchover(api: Api, to: str) -> None:
    """Move the primary to another member or replica.

    Clients wait for a moment, and nothing is lost or repeated.
    """
    done = api.call("POST", "switchover", {"to": to})
    click.echo(
        harmless(f"moved the primary from {done['old']} to {done['new']}, with a pause of {done['pause']} s")
    )


@click.command()
@click.argument("connection")
@yes_option
@with_api
def close(api: Api, connection: str, yes: bool) -> None:
    """Close CONNECTION, requeueing what it holds."""
    confirm(f"Close connection {connection}?", yes)
    api.call("DELETE", f"connections/{segment(connection)}")
