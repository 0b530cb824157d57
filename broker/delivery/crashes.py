"""A bug met while serving one connection ends that connection, not the node."""

import contextlib
from collections.abc import Callable, Iterator

import structlog

from broker.model.errors import INTERNAL_ERROR

log = structlog.get_logger()


@contextlib.contextmanager
def confined(fail: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("a delivery crashed")
        fail(INTERNAL_ERROR)
