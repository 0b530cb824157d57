"""Implements `hoofbeat bridges`."""

from operator import itemgetter

import click

from broker.cli.api import Api, with_api
from broker.cli.display import Columns, duration, show
from broker.cli.options import json_option


@click.command()
@json_option
@with_api
def bridges(api: Api, as_json: bool) -> None:
    """List what the bridges carry, with its state and lag."""
    columns: Columns = {
        **{name.upper(): itemgetter(name) for name in ("bridge", "direction", "destination", "state")},
        "LAG": lambda flow: duration(flow["lag"]),
        **{name.upper(): itemgetter(name) for name in ("waiting", "carried", "left", "node")},
        "": itemgetter("cause"),
    }
    show(api.items("bridges"), columns, as_json=as_json)
