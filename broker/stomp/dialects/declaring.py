"""Reads the headers by which a SEND or SUBSCRIBE shapes its queue. They are RabbitMQ's queue arguments."""

import re

from broker.model import exchange
from broker.model.declaration import Declaration, Terms
from broker.model.destination import Destination, Kind
from broker.model.errors import ClientError, quoted
from broker.stomp.dialects.addresses import ONLY_FOR_STREAMS, Resolved, plain_queue
from broker.stomp.headers import Headers, number, optional

_GREATEST = 10**13  # Lua's JSON would round a longer number.
_AGE = re.compile(r"([0-9]{1,9})([YMDhms])")
_SECONDS = {"Y": 365 * 86_400, "M": 30 * 86_400, "D": 86_400, "h": 3600, "m": 60, "s": 1}


def limit(headers: Headers, name: str) -> int:
    """Reads a limit, which must be at least 1. Returns 0 if the header is absent."""
    return min(number(headers, name, least=1) or 0, _GREATEST)


def _rejects(headers: Headers) -> bool:
    if (overflow := optional(headers, "x-overflow") or "drop-head") not in ("drop-head", "reject-publish"):
        raise ClientError(f"x-overflow:{quoted(overflow)} is not supported; use drop-head or reject-publish")
    return overflow == "reject-publish"


def _max_age(headers: Headers) -> int:
    """Reads `x-max-age` as ms. Returns 0 if the header is absent."""
    if not (text := optional(headers, "x-max-age")):
        return 0
    if not (age := _AGE.fullmatch(text)) or not int(age[1]):
        raise ClientError(f"x-max-age must be a number and one of Y, M, D, h, m and s, not {quoted(text)}")
    return min(1000 * int(age[1]) * _SECONDS[age[2]], _GREATEST)


def _dead_letters(headers: Headers, exchanges: exchange.Exchanges, longest: int) -> Destination | None:
    """Returns the queue or the exchange that the headers name for dead letters, if they name one."""
    key = optional(headers, "x-dead-letter-routing-key")
    if "x-dead-letter-exchange" not in headers and not key:
        return None
    if (name := headers.get("x-dead-letter-exchange", "").strip()) in ("", '""'):
        if not key:
            raise ClientError(
                "with an empty x-dead-letter-exchange, name the queue in x-dead-letter-routing-key"
            )
        return plain_queue(key, longest)
    exchange.type_of(name, exchanges)
    if not key:
        return exchange.every_key(name)
    if len(key) > longest or not key.isprintable():
        raise ClientError(f"x-dead-letter-routing-key must be printable, and at most {longest} characters")
    return exchange.at_key(name, key)


def read_declaration(headers: Headers, named: Resolved, longest: int, own: Terms) -> Declaration | None:
    """Returns what a frame asks its queue or stream to be, or None if it asks nothing.

    `own` has the terms that SEND and SUBSCRIBE read in their own ways.
    """
    terms = own._replace(
        max_length=limit(headers, "x-max-length"),
        max_bytes=limit(headers, "x-max-length-bytes"),
        rejects=_rejects(headers),
        expire_after_ms=limit(headers, "x-expires"),
        keep_ms=_max_age(headers),
        has_priorities=bool(number(headers, "x-max-priority")),
        dead_letters=_dead_letters(headers, named.exchanges, longest),
        has_alias=named.declares_alias,
    )
    streams = [each for each in named.destinations if each.kind is Kind.STREAM]
    if streams and terms.expire_after_ms:
        raise ClientError("a stream takes no x-expires; use x-max-age or x-max-length-bytes")
    if terms.keep_ms and len(streams) < len(named.destinations):
        raise ClientError(ONLY_FOR_STREAMS["x-max-age"])
    declaration = Declaration(terms, named.collects, named.unless_alias)
    return None if declaration.is_empty else declaration
