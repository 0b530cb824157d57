"""Implements `hoofbeat serve`."""

import gc
import os
import sys
from functools import partial
from pathlib import Path

import click

from broker.cli.options import config_option
from broker.model.errors import StartupError


@click.command()
@click.option("--host", metavar="ADDRESS", help="Address to listen on.  [default: 127.0.0.1]")
@click.option("--port", metavar="PORT", help="Port for STOMP.  [default: 61613]")
@click.option("--http-port", metavar="PORT", help="Port for HTTP, or 0 for none.  [default: 8161]")
@click.option("--ws-port", metavar="PORT", help="Port for STOMP over WebSocket.")
@click.option("--tls-port", metavar="PORT", help="Port for STOMP over TLS.")
@click.option("--wss-port", metavar="PORT", help="Port for STOMP over WebSocket over TLS.")
@click.option("--https-port", metavar="PORT", help="Port for HTTP over TLS.")
@click.option("--tls-cert", metavar="FILE", help="PEM certificate, followed by its chain.")
@click.option("--tls-key", metavar="FILE", help="PEM private key, if it is not in that file.")
@click.option("--data-dir", metavar="DIR", help="Folder of the private Redis.  [default: hoofbeat-data]")
@click.option(
    "--redis",
    metavar="URL",
    help="Use this Redis (redis://, rediss://, unix://, redis+sentinel://, redis+cluster://).",
)
@click.option("--peers", metavar="A,B,C", help="Be one of these members, which HOOFBEAT_PEER_SECRET admits.")
@click.option(
    "--fsync", metavar="always|everysec|no", help="When the private Redis syncs.  [default: always]"
)
@click.option(
    "--page-store",
    metavar="DIR|URL|off",
    help="Where deep queues are paged to.  [default: pages in the data folder; off with --redis]",
)
@click.option("--wait-replicas", metavar="N", help="Answer only once this many replicas have a write.")
@click.option("--workers", metavar="N", help="Run this many nodes on the same ports.  [default: 1]")
@click.option("--log-format", metavar="text|json", help="How logs are written.  [default: text]")
@config_option
def serve(config: Path | None, **flags: str | None) -> None:
    """Run a broker.

    Flags beat HOOFBEAT_* variables, which beat the config file.
    """
    # These two lines speed up the start: imports make no garbage, and structlog would load rich for nothing.
    gc.disable()
    sys.modules.setdefault("rich", None)  # type: ignore[arg-type]
    # The other commands should not wait for Twisted and Redis to be imported.
    from broker.config import load_settings
    from broker.process import logs, workers

    load = partial(load_settings, config, os.environ, flags)
    assignment = workers.Assignment.take()
    try:
        settings = load()
        if settings.has_one_redis and not settings.data_dir.exists():  # A new Redis has no users.
            settings.check_exposure(has_stored_users=False)
        logs.configure(settings)
        if settings.workers > 1 and not assignment:
            gc.enable()
            sys.exit(workers.run(settings))
        from broker.process import node

        sys.exit(node.run(settings, load, assignment))
    except StartupError as error:
        if assignment:  # The supervisor prints the error, once for all workers.
            assignment.report(str(error))
            sys.exit(1)
        raise click.ClickException(str(error)) from None
