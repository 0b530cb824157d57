"""Assembles the `hoofbeat` command from its subcommands. A subcommand's docstring is its help text."""

import click

from broker import __version__
from broker.cli import changes, exchanges, listings, messages, policies, transfer, users
from broker.cli.backup import backup, restore
from broker.cli.bridges import bridges
from broker.cli.check import check
from broker.cli.conf import conf
from broker.cli.history import history, replay
from broker.cli.migrate.command import migrate
from broker.cli.passwd import passwd
from broker.cli.send_receive import cancel, receive, send
from broker.cli.serve import serve
from broker.cli.trace import tail, trace
from broker.cli.trend import trend

_SECTIONS = {
    "Run": [serve, check, conf, passwd, backup, restore],
    "Send and receive": [send, cancel, receive],
    "Look": [
        *(listings.queues, listings.topics, listings.streams, listings.durables, listings.connections),
        *(listings.attention, listings.subscribers, listings.holders, messages.dead_letters),
        *(listings.nodes, bridges, listings.exists, trend, trace, tail),
        *(messages.browse, messages.scheduled, transfer.export),
    ],
    "Change": [
        *(changes.create, changes.pause, changes.resume, changes.purge, changes.delete),
        *(messages.remove, messages.move, messages.retry, messages.correct, transfer.import_, migrate),
        *(messages.release, changes.trim, changes.rewind),
        *(changes.discard_page, changes.close, changes.switchover),
    ],
    "Users and policies": [
        users.users,
        users.user,
        users.revoke,
        policies.policies,
        policies.policy,
        exchanges.exchanges,
        exchanges.exchange,
        users.audit,
    ],
    "Archive": [history, replay],
}


class _SectionedGroup(click.Group):
    """A group whose help lists its commands under headings, and not in alphabetical order."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(str(each.name), each.get_short_help_str(64)) for each in commands])


@click.group(
    cls=_SectionedGroup,
    commands=[command for commands in _SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="hoofbeat")
def main() -> None:
    """A STOMP message broker that keeps its messages in Redis."""
