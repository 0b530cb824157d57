"""Implements `hoofbeat conf`."""

from pathlib import Path

import click

_EXAMPLES = Path(__file__).with_name("examples")  # In a checkout this is a link to conf/. A wheel has copies.


@click.command()
@click.argument("name", required=False)
def conf(name: str | None) -> None:
    """Print an example file, such as the systemd unit.

    With no NAME, it lists the examples.
    """
    names = sorted(each.name for each in _EXAMPLES.iterdir())
    if name is None:
        click.echo("\n".join(names))
    elif name in names:
        click.echo((_EXAMPLES / name).read_bytes(), nl=False)
    else:
        raise click.BadParameter(f"the examples are {', '.join(names)}", param_hint="NAME")
