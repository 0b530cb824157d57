"""Implements `hoofbeat backup` and `hoofbeat restore`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import click

from broker.cli.display import harmless
from broker.cli.options import config_option
from broker.model.errors import StartupError


def _command(function: Callable[..., None]) -> click.Command:
    """Makes a function a command, with the folder and the options that both commands take."""
    for decorate in (
        click.option("--page-store", metavar="DIR|URL|off", help="Where the broker's pages are."),
        click.option("--data-dir", metavar="DIR", help="Folder of the private Redis."),
        click.option("--peers", metavar="A,B,C", help="The members, as `serve` is given them."),
        click.option("--redis", metavar="URL", help="Use this Redis, whatever the settings name."),
        config_option,
        click.argument("folder", type=click.Path(path_type=Path)),
    ):
        function = decorate(function)
    return click.command()(function)


@_command
@click.option(
    "--no-verify", is_flag=True, help="Do not load the snapshots to prove that they can be restored."
)
def backup(folder: Path, config: Path | None, no_verify: bool, **flags: str | None) -> None:
    """Copy Redis and the pages to a new folder.

    The broker may be running. It reads the settings that `serve` would.
    """
    pages = _run("back_up", folder, config, flags, verify=not no_verify)
    click.echo(f"Backed up Redis and {pages} to {harmless(str(folder))}")


@_command
def restore(folder: Path, config: Path | None, **flags: str | None) -> None:
    """Put a backup into an empty data folder or Redis.

    It reads the settings that `serve` would, checks the backup first, and overwrites nothing.
    """
    pages = _run("restore", folder, config, flags)
    click.echo(f"Restored Redis and {pages} from {harmless(str(folder))}")


def _run(
    job: Literal["back_up", "restore"],
    folder: Path,
    config: Path | None,
    flags: dict[str, str | None],
    **options: bool,
) -> str:
    """Runs the store's function that `job` names, and returns the number of pages in words."""
    # The other commands should not wait for these.
    import asyncio

    from broker import store
    from broker.config import load_settings
    from broker.process import logs

    try:
        logs.configure(settings := load_settings(config, os.environ, flags))
        pages = asyncio.run(getattr(store, job)(settings, folder.expanduser(), **options))
    except (StartupError, OSError) as error:
        raise click.ClickException(harmless(str(error))) from None
    return f"{pages:,} page{'' if pages == 1 else 's'}"
