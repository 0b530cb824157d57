"""The `hoofbeat` command."""

import click

from broker import __version__
from broker.cli.passwd import passwd
from broker.cli.receive import receive
from broker.cli.send import send
from broker.cli.serve import serve


@click.group(
    commands=[serve, send, receive, passwd], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, prog_name="hoofbeat")
def main() -> None:
    """A STOMP message broker that keeps its messages in Redis."""
