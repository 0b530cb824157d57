"""A bug met while serving one connection ends that connection, not the node."""

from collections.abc import Callable

import structlog

from broker.model.errors import INTERNAL_ERROR

log = structlog.get_logger()


def report_crash(fail: Callable[[str], None]) -> None:
    """Call it while handling the exception."""
    log.exception("a delivery crashed")
    fail(INTERNAL_ERROR)
