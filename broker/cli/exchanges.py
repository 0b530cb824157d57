"""Implements the admin commands that show and change exchanges and bindings."""

from operator import itemgetter
from typing import Any, get_args

import click

from broker.cli.api import Api, segment, with_api
from broker.cli.display import SOURCES, Columns, harmless, show
from broker.cli.options import json_option
from broker.model.errors import quoted
from broker.model.exchange import ExchangeType


@click.command()
@click.argument("name", required=False)
@json_option
@with_api
def exchanges(api: Api, name: str | None, as_json: bool) -> None:
    """List the exchanges, or the bindings of the one called NAME.

    UNROUTED counts the dead letters that no bound queue took, and that went to a dead-letter queue instead.
    """
    if name is not None:
        _show_bindings(api, name, as_json)
        return
    columns: Columns = {
        "EXCHANGE": itemgetter("name"),
        "TYPE": lambda each: each["type"] or "",
        "FROM": lambda each: SOURCES.get(each["source"], each["source"]),
        "BINDINGS": lambda each: len(each["bindings"]),
        "UNROUTED": lambda each: "" if each["unrouted"] is None else each["unrouted"],
    }
    show(api.items("exchanges"), columns, as_json=as_json)


def _show_bindings(api: Api, name: str, as_json: bool) -> None:
    found = next((each for each in api.items("exchanges") if each["name"] == name), None)
    if not found:
        raise click.ClickException(f"there is no exchange {quoted(name)}")
    show(found["bindings"], {"QUEUE": itemgetter("queue"), "KEY": _spell_key}, as_json=as_json)


def _spell_key(binding: Any) -> str:
    return f"{binding['key']} {'(takes every key)' * binding['takes_every_key']}".strip()


@click.group()
def exchange() -> None:
    """Set or remove a stored exchange, or bind a queue to one."""


@exchange.command("set")
@click.argument("name")
@click.argument("kind", metavar="TYPE", type=click.Choice(get_args(ExchangeType), case_sensitive=False))
@with_api
def set_exchange(api: Api, name: str, kind: str) -> None:
    """Store an exchange whose TYPE is direct, topic or fanout.

    If that changes its type, each binding keeps its meaning until it is made again.
    """
    api.call("PUT", f"exchanges/{segment(name)}", {"type": kind})
    click.echo(harmless(f"{name} is a {kind} exchange"))


@exchange.command("remove")
@click.argument("name")
@with_api
def remove_exchange(api: Api, name: str) -> None:
    """Remove a stored exchange. Its queues keep their messages and bindings."""
    api.call("DELETE", f"exchanges/{segment(name)}")
    click.echo(harmless(f"removed the exchange {name}"))


@exchange.command()
@click.argument("queue")
@click.argument("source")
@with_api
def bind(api: Api, queue: str, source: str) -> None:
    """Have QUEUE take copies from SOURCE, such as /exchange/orders/new.*."""
    api.call("PUT", f"queues/{segment(queue)}/bindings/{segment(source)}")
    click.echo(harmless(f"bound {queue} to {source}"))


@exchange.command()
@click.argument("queue")
@click.argument("source")
@with_api
def unbind(api: Api, queue: str, source: str) -> None:
    """Stop QUEUE taking copies from SOURCE. It keeps what it has."""
    api.call("DELETE", f"queues/{segment(queue)}/bindings/{segment(source)}")
    click.echo(harmless(f"unbound {queue} from {source}"))
