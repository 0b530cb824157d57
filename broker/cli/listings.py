"""The admin commands that list things."""

from operator import itemgetter
from typing import Any

import click

from broker.cli.api import Api, Refusal, segment, with_api
from broker.cli.display import Columns, duration, moment, show
from broker.cli.options import json_option

_glob_argument = click.argument("glob", default="*")


def _fields(*names: str) -> Columns:
    return {name.upper(): itemgetter(name) for name in names}


@click.command()
@_glob_argument
@json_option
@with_api
def queues(api: Api, glob: str, as_json: bool) -> None:
    """List queues, or those that match GLOB."""
    columns: Columns = {
        **_fields("name", "ready", "pending", "delayed", "consumers"),
        "IN/S": lambda queue: float(queue["enqueue_rate"]),
        "ACK/S": lambda queue: float(queue["ack_rate"]),
        "OLDEST": lambda queue: duration(queue["oldest_age"]),
        "": lambda queue: "paused" if queue["paused"] else "rate limited" if queue["rate_limited"] else "",
    }
    show(api.items("queues", glob=glob), columns, as_json=as_json)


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
    """List topics that have subscribers or recent messages."""
    columns = _fields("name", "consumers", "enqueued", "dispatched")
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
        **_fields("id"),
        "TOPICS": lambda durable: ",".join(durable["topics"]),
        "READY": lambda durable: durable["queue"]["ready"],
        "PENDING": lambda durable: durable["queue"]["pending"],
        "CONSUMERS": lambda durable: durable["queue"]["consumers"],
        **_fields("selector"),
    }
    show(api.items("durables", glob=glob), columns, as_json=as_json)


@click.command()
@click.option("--queue", metavar="QUEUE", help="Only its consumers.")
@json_option
@with_api
def connections(api: Api, queue: str | None, as_json: bool) -> None:
    """List the connections to all nodes."""
    columns: Columns = {
        **_fields("id", "peer", "user", "client_id"),
        "OPENED": lambda connection: moment(connection["opened"]),
        "SUBSCRIPTIONS": itemgetter("subscription_count"),
        "UNACKED": lambda connection: sum(each["unacked"] for each in connection["subscriptions"]),
    }
    show(api.items("connections", queue=queue), columns, as_json=as_json)


@click.command()
@json_option
@with_api
def nodes(api: Api, as_json: bool) -> None:
    """List the broker's nodes."""
    columns: Columns = {
        **_fields("id", "host"),
        "PID": lambda node: str(node["pid"] or ""),
        **_fields("version", "connections"),
        "STARTED": lambda node: moment(node["started"]),
        "": lambda node: "" if node["answering"] else "not answering",
    }
    show(api.items("nodes"), columns, as_json=as_json)
