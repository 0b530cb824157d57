"""Implements the command that shows how the figures have changed."""

import json
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import click

from broker.cli.api import Api, segment, with_api
from broker.cli.display import Columns, duration, moment, remark, show
from broker.cli.options import TIME_FORMS, json_option, with_zone


def _rate(name: str) -> Callable[[Any], float | None]:
    return lambda point: None if point[name] is None else float(point[name])


_COLUMNS: Columns = {
    "TIME": lambda point: moment(point["time"]),
    **{name.upper(): itemgetter(name) for name in ("ready", "pending", "delayed")},
    "IN/S": _rate("enqueue_rate"),
    "PEAK IN/S": _rate("peak_enqueue_rate"),
    "ACK/S": _rate("ack_rate"),
    "PEAK ACK/S": _rate("peak_ack_rate"),
    "OLDEST": lambda point: duration(point["oldest_age"] or None),
}


@click.command(epilog=TIME_FORMS)
@click.argument("destination", required=False)
@click.option("--since", metavar="TIME", default="1h", show_default=True, callback=with_zone)
@click.option("--until", metavar="TIME", callback=with_zone, help="[default: now]")
@json_option
@with_api
def trend(api: Api, destination: str | None, since: str, until: str | None, as_json: bool) -> None:
    """Show past depth, rates and oldest age, for up to 48 hours.

    Without DESTINATION, it shows the sums over all queues. Depths and ages are the peaks of each interval.
    """
    path = "trend" if destination is None else f"queues/{segment(destination)}/trend"
    found = api.call("GET", path, since=since, until=until)
    if as_json:
        click.echo(json.dumps(found, indent=2))
        return
    show(points := found["points"], _COLUMNS, as_json=False)
    if found["is_partial"]:
        remark("Some samples lack figures, since busier destinations took the room or a shard was silent.")
    elif not points:
        remark("No sample was taken in that time. They are kept for 48 hours.")
    elif destination and not any(
        point[name] for point in points for name in ("ready", "pending", "delayed", "enqueued", "acked")
    ):
        remark(f"{found['address']} was empty and idle in every sample, or did not exist.")
