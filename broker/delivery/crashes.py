"""A bug met while serving one connection ends that connection, not the node."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import structlog

from broker.model.errors import INTERNAL_ERROR

log = structlog.get_logger()

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


def confined(fail: Callable[[str], None], action: Callable[[*Ts], T], *arguments: *Ts) -> T | None:
    try:
        return action(*arguments)
    except Exception:
        log.exception("a delivery crashed")
        fail(INTERNAL_ERROR)
        return None
