"""Implements the admin commands that list things."""

import contextlib
import json
from operator import itemgetter
from typing import Any

import click

from broker.cli.api import Api, Refusal, segment, with_api
from broker.cli.display import Columns, duration, harmless, moment, remark, show
from broker.cli.options import json_option, limit_option

_glob_argument = click.argument("glob", default="*")


def _fields(*names: str) -> Columns:
    """Returns columns that show these fields of an item, each under its name in capitals."""
    return {name.upper(): itemgetter(name) for name in names}


def _hindrance(queue: Any) -> str:
    """Says what keeps a queue from handing out messages, if anything does."""
    if queue["paused"]:
        return "paused"
    return "rate limited" if queue["rate_limited"] else ""


_QUEUE_FIGURES: Columns = {
    **_fields("ready", "pending", "delayed", "consumers"),
    "IN/S": lambda queue: float(queue["enqueue_rate"]),
    "ACK/S": lambda queue: float(queue["ack_rate"]),
    "OLDEST": lambda queue: duration(queue["oldest_age"]),
    "HELD": lambda queue: duration(queue["oldest_pending"]),
}
_SORTS = (
    "name",
    "ready",
    "pending",
    "delayed",
    "consumers",
    "enqueue_rate",
    "ack_rate",
    "oldest_age",
    "oldest_pending",
)
_LARGEST_PAGE = 10_000


@click.command()
@_glob_argument
@click.option("--sort", type=click.Choice(_SORTS), help="The greatest first, with totals.")
@click.option("--limit", type=click.IntRange(1), help="The most to show.")
@json_option
@with_api
def queues(api: Api, glob: str, sort: str | None, limit: int | None, as_json: bool) -> None:
    """List queues, or those that match GLOB."""
    columns: Columns = {
        **_fields("name"),
        **_QUEUE_FIGURES,
        "": _hindrance,
    }
    if not sort:
        show(api.items("queues", limit, glob=glob), columns, as_json=as_json)
        return
    page = api.call("GET", "queues", glob=glob, sort=sort, limit=limit or _LARGEST_PAGE)
    show(page["items"], columns, as_json=as_json)
    sums = ", ".join(f"{page['sums'][name]:,} {name}" for name in ("ready", "pending", "delayed"))
    remark(f"{len(page['items']):,} of {page['total']:,} queues; in all {sums}")


@click.command()
@limit_option
@json_option
@with_api
def attention(api: Api, limit: int, as_json: bool) -> None:
    """List what needs attention, the most urgent first."""
    found = api.call("GET", "attention", limit=limit)
    if as_json:
        click.echo(json.dumps(found, indent=2))
        return
    for warning in found["warnings"]:
        click.echo(f"warning: {harmless(warning)}")
    why: Columns = {
        "WHY": lambda queue: ", ".join(queue["attention"]).replace("_", " "),
        "SINCE": lambda queue: moment(min(queue["since"].values(), default=None)),
    }
    show(found["items"], {**_fields("address"), **_QUEUE_FIGURES, **why}, as_json=False)
    if found["total"] > len(found["items"]):
        remark(f"These are {len(found['items']):,} of {found['total']:,}.")


@click.command()
@click.argument("queue")
@json_option
@with_api
def holders(api: Api, queue: str, as_json: bool) -> None:
    """List who holds QUEUE's pending messages, and for how long."""
    columns: Columns = {
        **_fields("connection", "client_id", "user", "peer", "count"),
        "HELD": lambda holder: duration(holder["seconds"]),
    }
    show(api.items(f"queues/{segment(queue)}/holders"), columns, as_json=as_json)


@click.command()
@click.argument("topic")
@json_option
@with_api
def subscribers(api: Api, topic: str, as_json: bool) -> None:
    """List whatever takes TOPIC's messages."""
    columns: Columns = {
        **_fields("kind", "name", "client_id"),
        "TOPICS": lambda subscriber: ",".join(subscriber["topics"]),
        "READY": lambda subscriber: subscriber["queue"] and subscriber["queue"]["ready"],
        **_fields("selector"),
    }
    show(api.items(f"topics/{segment(topic)}/subscribers"), columns, as_json=as_json)


@click.command()
@click.argument("queue")
@with_api
def exists(api: Api, queue: str) -> None:
    """Test whether QUEUE exists.

    The exit status is 0 if it does, 1 if it does not, and 2 if that cannot be told.
    """
    try:
        api.call("GET", f"queues/{segment(queue)}")
    except click.ClickException as error:
        if isinstance(error, Refusal) and error.status == 404:
            raise SystemExit(1) from None
        error.show()
        raise SystemExit(2) from None


@click.command()
@_glob_argument
@json_option
@with_api
def topics(api: Api, glob: str, as_json: bool) -> None:
    """List topics that have subscribers or recent messages.

    COPIES were made for subscribers, and WAITING are in their queues still. A wildcard has the sums of the
    topics that it matches.
    """
    columns: Columns = {
        **_fields("name", "consumers", "enqueued"),
        "COPIES": itemgetter("dispatched"),
        **_fields("waiting"),
    }
    show(api.items("topics", glob=glob), columns, as_json=as_json)


@click.command()
@_glob_argument
@json_option
@with_api
def streams(api: Api, glob: str, as_json: bool) -> None:
    """List streams, with each group's lag."""
    found: Any = api.items("streams", glob=glob)
    if not as_json:
        nobody = dict.fromkeys(("name", "lag", "pending", "consumers"))
        found = (
            group | {"stream": stream["name"], "length": stream["length"], "group": group["name"]}
            for stream in found
            for group in stream["groups"] or [nobody]
        )
    show(found, _fields("stream", "length", "group", "lag", "pending", "consumers"), as_json=as_json)


@click.command()
@_glob_argument
@json_option
@with_api
def durables(api: Api, glob: str, as_json: bool) -> None:
    """List durable subscriptions."""
    columns: Columns = {
        **_fields("id", "client_id", "name"),
        "TOPICS": lambda durable: ",".join(durable["topics"]),
        "READY": lambda durable: durable["queue"]["ready"],
        "PENDING": lambda durable: durable["queue"]["pending"],
        "CONSUMERS": lambda durable: durable["queue"]["consumers"],
        **_fields("selector"),
    }
    show(api.items("durables", glob=glob), columns, as_json=as_json)


@click.command()
@click.option("--queue", metavar="QUEUE", help="Only its consumers.")
@click.option("--search", metavar="TEXT", help="In the id, address, user, client id or destinations.")
@json_option
@with_api
def connections(api: Api, queue: str | None, search: str | None, as_json: bool) -> None:
    """List the connections to all nodes."""
    columns: Columns = {
        **_fields("id", "peer", "user", "client_id"),
        "OPENED": lambda connection: moment(connection["opened"]),
        "SUBSCRIPTIONS": itemgetter("subscription_count"),
        "UNACKED": lambda connection: sum(each["unacked"] for each in connection["subscriptions"]),
        "": lambda connection: (
            "stalled" if any(each["stalled"] for each in connection["subscriptions"]) else ""
        ),
    }
    show(api.items("connections", queue=queue, search=search), columns, as_json=as_json)


def _trouble_of(member: Any) -> str:
    return str(member["trouble"] or ("" if member["has_sentinel"] else "its sentinel does not answer"))


def _outlook(can_survive: int) -> str:
    if can_survive < 0:
        return "The broker is stopped until most members are back."
    if not can_survive:
        return "One more failure would stop the broker."
    return f"The broker can survive the loss of {can_survive} more member{'' if can_survive == 1 else 's'}."


def _show_members(standing: Any) -> None:
    """Prints the members. They come before the nodes, which cannot be listed while there is no primary."""
    if standing["items"]:
        columns: Columns = {
            "MEMBER": itemgetter("name"),
            **_fields("role"),
            "BYTES BEHIND": itemgetter("lag"),
            "": _trouble_of,
        }
        show(standing["items"], columns, as_json=False)
        click.echo(f"{_outlook(standing['can_survive'])}\n")


@click.command()
@json_option
@with_api
def nodes(api: Api, as_json: bool) -> None:
    """List the broker's nodes, and its members if it has any."""
    if not as_json:
        with contextlib.suppress(Refusal):  # The request for the nodes will say what is wrong.
            _show_members(api.call("GET", "members"))
    columns: Columns = {
        **_fields("id", "host"),
        "PID": lambda node: str(node["pid"] or ""),
        **_fields("version", "connections"),
        "STARTED": lambda node: moment(node["started"]),
        "": lambda node: "" if node["answering"] else "not answering",
    }
    show(found := list(api.items("nodes")), columns, as_json=as_json)
    for node in () if as_json else found:
        if node["differs_in"]:
            click.echo(
                harmless(
                    f"warning: node {node['id']} differs from this one in: {', '.join(node['differs_in'])}"
                )
            )
