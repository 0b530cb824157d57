"""Reads the options of `hoofbeat migrate`, asks the user to confirm, and prints the report."""

import os
import signal

import click

from broker.cli.api import Api, segment, with_api
from broker.cli.display import confirm, count_of_messages, follow, harmless, remark
from broker.cli.migrate.lines import Rules
from broker.cli.migrate.link import Address
from broker.cli.migrate.run import Run, destination_of
from broker.cli.migrate.source import Durable, Product, Source
from broker.cli.options import check_text, yes_option
from broker.model.destination import Kind
from broker.model.pattern import Pattern

_PASSCODE_VARIABLE = "MIGRATE_PASSCODE"
_FILE = click.Path(exists=True, dir_okay=False)
_STARTS_AFRESH = (
    "The source discards a subscription's backlog unless the topic and selector are exactly its client's,"
    " and that client does not use no-local."
)


@click.command()
@click.argument("url_of_source", metavar="SOURCE")
@click.argument("names", metavar="DEST...", nargs=-1, required=True)
@click.option("--follow", "follows", is_flag=True, help="Go on moving what arrives, until interrupted.")
@click.option("--dry-run", is_flag=True, help="List what would move and what cannot, and take nothing.")
@click.option(
    "--durable", metavar="NAME", callback=check_text, help="Move this subscription to the topic DEST."
)
@click.option("--client-id", callback=check_text, help="The subscription's client.")
@click.option("--selector", callback=check_text, help="The subscription's selector, or '' if it has none.")
@click.option("--to", metavar="QUEUE", help="Put one queue's messages here, such as in /durable/ID.")
@click.option(
    "--exclude", "excluded", metavar="DEST", multiple=True, help="Leave what fits this. It may be repeated."
)
@click.option("--compete", "competes", is_flag=True, help="Take from queues that have live consumers too.")
@click.option(
    "--group-from", metavar="HEADER", callback=check_text, help="Put messages in the groups that this names."
)
@click.option("--take-empty", is_flag=True, help="Believe that a message which comes with no body has none.")
@click.option("--no-scheduled", is_flag=True, help="Leave ActiveMQ's scheduled jobs.")
@click.option(
    "--idle",
    type=click.FloatRange(0, min_open=True),
    default=3,
    show_default=True,
    metavar="SECONDS",
    help="The silence after which a queue counts as empty.",
)
@click.option(
    "--source-is",
    type=click.Choice([each.lower() for each in Product], case_sensitive=False),
    help="Which broker the source is, if it does not say.",
)
@click.option("--source-ca", type=_FILE, help="A PEM file with the CA of the source's certificate.")
@click.option("--source-cert", type=_FILE, help="A PEM file with a client certificate and its key.")
@yes_option
@with_api
def migrate(
    api: Api,
    url_of_source: str,
    names: tuple[str, ...],
    *,
    follows: bool,
    dry_run: bool,
    durable: str | None,
    client_id: str | None,
    selector: str | None,
    to: str | None,
    excluded: tuple[str, ...],
    competes: bool,
    group_from: str | None,
    take_empty: bool,
    no_scheduled: bool,
    idle: float,
    source_is: str | None,
    source_ca: str | None,
    source_cert: str | None,
    yes: bool,
) -> None:
    """Move messages in from ActiveMQ, RabbitMQ or Artemis.

    SOURCE is stomp://USER:PASSWORD@HOST:PORT, or stomp+ssl://... for TLS, with /VHOST after it for RabbitMQ.
    MIGRATE_PASSCODE may give the password instead. Each DEST is a queue, or a wildcard such as 'orders.>'.
    ActiveMQ's scheduled jobs for a DEST come too, and for them it may be a topic.

    A message leaves the source only once Hoofbeat has it. If the command is killed, run it again.
    """
    _check_names(names + excluded)
    if to is not None and (len(names) > 1 or not Pattern(destination_of(names[0])).is_literal):
        raise click.UsageError("--to takes one DEST, with no wildcard")
    if group_from == "":
        raise click.UsageError("--group-from takes a header's name")
    subscription = _subscription(names, durable, client_id, selector, to)
    if subscription and (excluded or competes):
        raise click.UsageError("--exclude and --compete are for queues, not for a subscription")
    address = Address.parse(url_of_source, os.environ.get(_PASSCODE_VARIABLE, ""), source_ca, source_cert)
    source = Source.identify(address, api, Product[source_is.upper()] if source_is else None)
    run = Run(
        source,
        api,
        names,
        subscription,
        to,
        with_jobs=not no_scheduled,
        rules=Rules(group_from, take_empty),
        excluded=excluded,
        competes=competes,
    )
    backlogs = run.backlogs()
    survey = [f"The source is {source.product} at {address}.", *run.survey(backlogs)]
    if subscription and source.product is not Product.ARTEMIS:
        survey.append(_STARTS_AFRESH)
    if dry_run:
        _show([*survey, "Nothing was moved."])
        return

    for line in survey:
        remark(line)
    what = f"the subscription {durable} to {names[0]}" if subscription else ", ".join(names)
    confirm(f"Take the messages of {what} out of {source.product} at {address}?", yes)
    if subscription:
        topic = str(destination_of(names[0])._replace(kind=Kind.TOPIC))
        fields = {"client_id": client_id, "name": durable, "topic": topic, "selector": selector}
        run.to = api.call("POST", "durables", fields)["address"]
        backlogs = run.backlogs()
    for backlog in backlogs:  # A target that is wrong or forbidden is found before anything is taken.
        api.call("GET", f"queues/{segment(backlog.target)}/import")

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: _wind_down(run))
    try:
        count = follow(run.move(backlogs, None if follows else idle), "moved")
    finally:
        _show(run.tally.report())
    click.echo(f"moved {count_of_messages(count)}")
    if run.stop.is_set() and not follows:
        raise click.ClickException("interrupted; run it again to move the rest")
    if not run.tally.is_complete:
        raise click.ClickException("not everything could be moved")


def _wind_down(run: Run) -> None:
    """Handles a signal by letting the batches under way finish. A second one ends the command at once."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    run.stop.set()


def _check_names(names: tuple[str, ...]) -> None:
    """Refuses a DEST that is not one destination's name. One that may hold a password is not repeated."""
    for name in names:
        if "@" in name and ":" in name.partition("@")[0].replace("::", "").replace("queue://", ""):
            raise click.UsageError("a DEST looks like a broker's URL; SOURCE comes first, and only once")
        if not name.isprintable() or not destination_of(name).name or "," in name:
            raise click.UsageError(f"'{harmless(name)}' is not one destination's name; give each as a DEST")


def _subscription(
    names: tuple[str, ...], name: str | None, client_id: str | None, selector: str | None, to: str | None
) -> Durable | None:
    """Returns the durable subscription that the options name, or None if they name none."""
    if name is None and client_id is None and selector is None:
        return None
    if not (name and client_id) or len(names) > 1 or to is not None:
        raise click.UsageError("a subscription takes --durable, --client-id and one topic, and no --to")
    if selector is None:
        raise click.UsageError(f"give --selector too, as '' if there is none. {_STARTS_AFRESH}")
    return Durable(client_id, name, selector)


def _show(lines: list[str]) -> None:
    for line in lines:
        click.echo(harmless(line))
