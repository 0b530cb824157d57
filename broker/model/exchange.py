"""Exchanges, which are RabbitMQ's families of topics.

A message is sent to an exchange with a routing *key*, and each key is a topic of the kind EXCHANGE. The
exchange's type counts only when something is bound to it or subscribes. It then decides whether the key that
is given stands for itself, for a wildcard or for every key, and the binding's kind records that. So routing
never asks for a type, and a binding holds even if its exchange is changed or removed.
"""

import re
from collections.abc import Mapping
from typing import Literal

from broker.model.destination import Destination, Kind
from broker.model.errors import ClientError, quoted

ExchangeType = Literal["direct", "topic", "fanout"]
Exchanges = Mapping[str, ExchangeType]

DIRECT, TOPIC, FANOUT = "amq.direct", "amq.topic", "amq.fanout"  # The keys of amq.topic are the plain topics.
BUILT_IN: Exchanges = {DIRECT: "direct", TOPIC: "topic", FANOUT: "fanout"}
KEY_HEADER = "routing-key"  # A plain queue's copy has its key here, since its `destination` is the queue.

_NAME = re.compile(r"[\w.:-]{1,255}")
_RUNS, _ONE_WORD = ("#", ">"), "*"
_EVERY_TOPIC = Destination(Kind.TOPIC, "#")


def check_name(name: str) -> str:
    """Returns the name of an operator's exchange. Raises ValueError."""
    if not _NAME.fullmatch(name):
        raise ValueError("an exchange's name has up to 255 letters, digits, dots, colons, - and _")
    if name.startswith("amq."):
        raise ValueError("names that begin with amq. are kept for the exchanges that are built in")
    return name


def type_of(name: str, exchanges: Exchanges) -> ExchangeType:
    """Returns the type of an exchange that is built in or among these. Raises ClientError."""
    if found := BUILT_IN.get(name) or exchanges.get(name):
        return found
    raise ClientError(
        f"there is no exchange {quoted(name)}; use amq.topic, amq.direct or amq.fanout, "
        "or define it in [exchanges] or with `hoofbeat exchange set`"
    )


def at_key(exchange: str, key: str) -> Destination:
    """Returns the topic to which a message with this key goes."""
    if exchange == TOPIC:
        return Destination(Kind.TOPIC, key)
    return Destination(Kind.EXCHANGE, f"{exchange}/{key}" if key else exchange)


def every_key(exchange: str) -> Destination:
    """Returns the wildcard for a whole exchange."""
    return _EVERY_TOPIC if exchange == TOPIC else Destination(Kind.EXCHANGE_FANOUT, exchange)


def exchange_and_key(topic: Destination) -> tuple[str, str]:
    """Undoes `at_key`. It takes a binding too."""
    if topic.kind is Kind.TOPIC:
        return TOPIC, topic.name
    exchange, _, key = topic.name.partition("/")
    return exchange, key


def binding_for(topic: Destination, exchanges: Exchanges) -> Destination:
    """Returns what a subscriber means by an exchange and a key. Raises ClientError."""
    exchange, key = exchange_and_key(topic)
    kind = type_of(exchange, exchanges)
    if exchange == FANOUT:  # Its type cannot change, so its bindings need no kind of their own.
        return at_key(FANOUT, "")
    if kind == "fanout":
        return topic._replace(kind=Kind.EXCHANGE_FANOUT)
    if kind == "topic" and not {*_RUNS, _ONE_WORD}.isdisjoint(key.split(".")):
        return topic._replace(kind=Kind.EXCHANGE_WILDCARD)
    return topic


def grant_for(text: str) -> Destination:
    """Returns what follows /exchange/ in a grant or a policy's pattern, as a wildcard.

    With no key it is the whole exchange, except that amq.direct is only its empty key.
    """
    if text == DIRECT:
        return at_key(DIRECT, "")
    return Destination(Kind.EXCHANGE_WILDCARD if "/" in text else Kind.EXCHANGE_FANOUT, text)


def words_of(topic: Destination) -> list[str]:
    """Returns the exchange and the words of the key. Each has a dot before it, so that none is a wildcard."""
    exchange, key = exchange_and_key(topic)
    return [f".{word}" for word in (exchange, *(key.split(".") if key else ()))]


def segments_of_binding(binding: Destination) -> list[str | None]:
    """Returns the segments that `words_of` must fit, with None for each run. See pattern.py."""
    exchange, *words = words_of(binding)
    if binding.name == ">":
        return [None]
    if binding.kind is Kind.EXCHANGE_FANOUT or binding.name == FANOUT:
        return [exchange, None]
    if binding.kind is Kind.EXCHANGE:
        return [exchange, *words]
    wildcards = {f".{_ONE_WORD}": _ONE_WORD, **{f".{run}": None for run in _RUNS}}
    return [exchange, *(wildcards.get(word, word) for word in words)]
