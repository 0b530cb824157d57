"""Implements `hoofbeat check`."""

import os
from pathlib import Path

import click

from broker.cli.display import harmless
from broker.cli.options import config_option
from broker.model.errors import StartupError


@click.command()
@config_option
@click.option("--redis", metavar="URL", help="Review this Redis, whatever the settings name.")
@click.option("--data-dir", metavar="DIR", help="Folder of the private Redis.")
@click.option("--peers", metavar="A,B,C", help="The members, as `serve` is given them.")
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
def check(config: Path | None, strict: bool, **flags: str | None) -> None:
    """Review the settings and the Redis behind them.

    It reads what `serve` would, and starts and changes nothing. The exit status is 1 if `serve`
    would refuse to start.
    """
    # The other commands should not wait for these.
    import asyncio

    from broker.admin.checkup import findings
    from broker.config import load_settings

    async def review() -> bool:
        warned = False
        async for level, text in findings(load_settings(config, os.environ, flags)):
            click.echo(f"{level}: {harmless(text)}")
            warned |= level == "warning"
        return warned

    try:
        if asyncio.run(review()) and strict:
            raise click.ClickException("there are warnings, and --strict was given")
    except StartupError as error:
        raise click.ClickException(str(error)) from None
