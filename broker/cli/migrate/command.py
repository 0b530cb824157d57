"""Reads the options of `hoofbeat migrate`, asks the user to confirm, and prints the report."""

import contextlib
import os
import signal
from collections.abc import Iterator

import click

from broker.bridge.errors import MoveError
from broker.bridge.lines import Rules
from broker.bridge.link import Address
from broker.bridge.source import Durable, Peer, Product
from broker.cli.api import Api, segment, with_api
from broker.cli.display import confirm, count_of_messages, follow, harmless, remark
from broker.cli.migrate.run import Run
from broker.cli.options import check_text, yes_option
from broker.model.destination import Kind
from broker.model.flow import destination_of
from broker.model.pattern import Pattern
from broker.model.stomp_url import StompUrl

_PRODUCT = click.Choice([each.lower() for each in Product], case_sensitive=False)
_FILE = click.Path(exists=True, dir_okay=False)
_STARTS_AFRESH = (
    "ActiveMQ discards a subscription's backlog unless the topic and selector are exactly its client's,"
    " and that client does not use no-local."
)


@contextlib.contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except MoveError as error:
        raise click.ClickException(harmless(str(error))) from None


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
@click.option("--no-scheduled", is_flag=True, help="Leave the scheduled jobs.")
@click.option(
    "--idle",
    type=click.FloatRange(0, min_open=True),
    default=3,
    show_default=True,
    metavar="SECONDS",
    help="The silence after which a queue counts as empty.",
)
@click.option("--source-is", type=_PRODUCT, help="Which broker the source is, if it does not say.")
@click.option("--source-ca", type=_FILE, help="A PEM file with the CA of the source's certificate.")
@click.option("--source-cert", type=_FILE, help="A PEM file with a client certificate and its key.")
@click.option("--into", metavar="URL", help="Move out of Hoofbeat, which is then SOURCE, into this broker.")
@click.option("--into-is", type=_PRODUCT, help="As --source-is, for that broker.")
@click.option("--into-ca", type=_FILE, help="As --source-ca, for that broker.")
@click.option("--into-cert", type=_FILE, help="As --source-cert, for that broker.")
@yes_option
@with_api
@_explaining_failures()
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
    into: str | None,
    into_is: str | None,
    into_ca: str | None,
    into_cert: str | None,
    yes: bool,
) -> None:
    """Move messages in from ActiveMQ, RabbitMQ or Artemis, or back.

    SOURCE is stomp://USER:PASSWORD@HOST:PORT, or stomp+ssl://... for TLS, with /VHOST after it for RabbitMQ.
    MIGRATE_PASSCODE may give the password instead. Each DEST is a queue, or a wildcard such as 'orders.>'.
    ActiveMQ's scheduled jobs for a DEST come too, and for them it may be a topic.

    With --into, SOURCE is this Hoofbeat's own STOMP address, and its delayed and repeating messages go too.
    MIGRATE_INTO_PASSCODE may give the other broker's password.

    A message leaves the source only once the target has it. If the command is killed, run it again.
    """
    _check_names(names + excluded)
    if to is not None and (len(names) > 1 or not Pattern(destination_of(names[0])).is_literal):
        raise click.UsageError("--to takes one DEST, with no wildcard")
    if group_from == "":
        raise click.UsageError("--group-from takes a header's name")
    subscription = _subscription(names, durable, client_id, selector, to if into is None else None)
    if subscription and (excluded or competes):
        raise click.UsageError("--exclude and --compete are for queues, not for a subscription")
    if into is None and (into_is or into_ca or into_cert):
        raise click.UsageError("--into-is, --into-ca and --into-cert need --into")
    if into is not None and subscription and not to:
        raise click.UsageError("with --into, a subscription needs --to, the queue there that is to take it")
    address = _address(url_of_source, "the source", "MIGRATE_PASSCODE", source_ca, source_cert)
    source = _identify(address, api, source_is, "--source-is", is_ours=into is not None)
    target = None
    if into is not None:
        there = _address(into, "the target", "MIGRATE_INTO_PASSCODE", into_ca, into_cert)
        target = _identify(there, api, into_is, "--into-is", is_ours=False)
        source = Peer(address, Product.HOOFBEAT)  # It may have been told to go by another name.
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
        into=target,
    )
    backlogs = run.backlogs()
    survey = [f"The source is {source.product} at {address.url}.", *run.survey(backlogs)]
    if target:
        survey.insert(1, f"The target is {target.product} at {target.address.url}.")
    if subscription and source.product is Product.ACTIVEMQ:
        survey.append(_STARTS_AFRESH)
    if dry_run:
        _show([*survey, "Nothing was moved."])
        return

    for line in survey:
        remark(line)
    what = f"the subscription {durable} to {names[0]}" if subscription else ", ".join(names)
    confirm(f"Take the messages of {what} out of {source.product} at {address.url}?", yes)
    if subscription and not target:
        topic = str(destination_of(names[0])._replace(kind=Kind.TOPIC))
        fields = {"client_id": client_id, "name": durable, "topic": topic, "selector": selector}
        run.to = api.call("POST", "durables", fields)["address"]
        backlogs = run.backlogs()
    # A queue here that is wrong or forbidden is found before anything is taken.
    for backlog in () if target else backlogs:
        api.call("GET", f"queues/{segment(backlog.target)}/import")

    remark("Moving. The report follows.")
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


def _address(text: str, role: str, variable: str, ca_file: str | None, cert_file: str | None) -> Address:
    """Reads a broker's URL, whose password may be in the environment variable."""
    try:
        url = StompUrl.parse(text, os.environ.get(variable, ""))
    except ValueError as error:
        raise click.UsageError(f"bad URL for {role}: {error}") from None
    if (ca_file or cert_file) and not url.is_secure:
        raise click.UsageError(f"certificates need a stomp+ssl:// URL for {role}")
    return Address.of(url, role, ca_file, cert_file)


def _identify(address: Address, api: Api, named: str | None, option: str, *, is_ours: bool) -> Peer:
    """Finds out which kind of broker this is, and checks whether it is the Hoofbeat that the API is of."""

    def check(client_id: str) -> None:
        is_found = any(each["client_id"] == client_id for each in api.items("connections"))
        if is_found and not is_ours:
            raise MoveError(f"{address} is the Hoofbeat that --url names; use `hoofbeat move` there")
        if is_ours and not is_found:
            raise MoveError(f"with --into, {address} must be the Hoofbeat that --url names")

    return Peer.identify(address, Product[named.upper()] if named else None, option, check)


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
