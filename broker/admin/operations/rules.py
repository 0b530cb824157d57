"""Shows the rules that are in force for a destination, and where each comes from.

config/policy.py works the rules out. This module leaves out those that mean nothing for the destination, and
writes the rest for people.
"""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, get_args, get_type_hints

from broker.admin.operations.listings import Listings
from broker.admin.operations.names import address_of, check_prefix, destinations, new_queue, stored_at
from broker.config.policy import DECLARED, DEFAULT, Rule
from broker.config.policy_table import PolicyTable
from broker.model.destination import Destination, Kind
from broker.model.errors import ClientError, NotFound, quoted
from broker.model.pattern import Pattern
from broker.model.units import Duration, Rate, Size

_TOPIC_PREFIXES = ("/topic/", "topic://", "/exchange/")

# A topic or a stream has only the rules that are listed for it.
_ONLY_FOR = {
    Kind.TOPIC: {"max_message_size", "max_lag", "on_lag", "trace"},
    Kind.STREAM: {"max_length", "message_ttl", "max_message_size", "trace"},
}
# A queue of any kind has every rule but those that are listed for it, so a new policy is shown by itself.
_NOT_FOR = {
    Kind.QUEUE: {"max_lag", "on_lag"},
    Kind.DURABLE: {"max_lag", "on_lag", "format"},
    Kind.GROUP: {"max_lag", "on_lag", "format", "priority", "max_bytes", "budget", "overflow", "expire_after"}
    | _ONLY_FOR[Kind.STREAM] - {"trace"},
}
# A raw queue has no envelopes, in which a message's priority, group, expiry and failures are kept.
_NOT_FOR_RAW = {
    *("priority", "group_prefetch", "message_ttl", "expired"),
    *("backoff", "max_redelivery_delay", "max_redeliveries", "max_deliveries"),
}
# These say when a message is dead-lettered, which never happens in a dead-letter queue.
_NOT_FOR_DEAD_LETTERS = {"max_redeliveries", "max_deliveries", "expired"}
# The tables of a topic or a stream also hold for the queues of this kind that read it.
_READ_THROUGH = {Kind.TOPIC: Kind.DURABLE, Kind.STREAM: Kind.GROUP}

_TYPES = get_type_hints(PolicyTable, include_extras=True)
_ZERO_IS_A_VALUE = {"redelivery_delay", "max_redelivery_delay", "max_redeliveries"}  # Elsewhere it is "none".

_SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_BYTES_IN = {
    prefix + suffix: base**power
    for power, prefix in enumerate("KMGT", start=1)
    for suffix, base in {"B": 1000, "iB": 1024}.items()
}


@dataclass(frozen=True, slots=True)
class Source:
    """Where a rule comes from: the defaults, a client's headers, or a table in the file or in Redis."""

    kind: Literal["default", "declared", "config", "stored"]
    match: str | None = None  # It names the table.


@dataclass(frozen=True, slots=True)
class RuleView:
    """One rule. `value` is in seconds, bytes or messages a second, and `text` is the same for people."""

    name: str
    value: bool | int | float | str | None
    text: str
    source: Source
    # It is "durable" or "group" if a topic or stream has the rule only to pass it on to those.
    only_for: str | None = None


@dataclass(frozen=True, slots=True)
class RulesView:
    """A destination's rules, with those that are not defaults first."""

    address: str
    exists: bool | None  # It is None for a topic, which is only ever a name.
    alias_of: str | None  # The name stands for this stream, and the rules are the stream's.
    is_dead_letter_queue: bool  # If so, it has no dead-letter queue of its own.
    rules: list[RuleView]
    own_pattern: str | None = None  # This pattern matches just this destination, if any can.


async def rules_in_force(listings: Listings, name: str) -> RulesView:
    """Gives the rules of a topic, a stream or a queue of any kind, to a user who may see its figures."""
    policies = listings.broker.policies
    if name.startswith(_TOPIC_PREFIXES):
        topic = _topic(listings, name)
        return RulesView(
            name, None, None, False, _views(Kind.TOPIC, policies.rules_of(topic)), _own_pattern(topic)
        )

    asked = subject = stored_at(name)
    exists = await _look_up(listings, asked)
    if is_alias := policies.of(asked).is_alias:
        subject = Destination(Kind.STREAM, asked.name)
        exists = await _look_up(listings, subject)
    elif asked.kind is Kind.QUEUE and not exists:
        _check_could_be_queue(listings, name)
    rules = policies.rules_of(subject)
    return RulesView(
        address=address_of(asked),
        exists=exists,
        alias_of=address_of(subject) if is_alias else None,
        is_dead_letter_queue=rules["dead_letter_queue"].value is None,
        rules=_views(subject.kind, rules),
        own_pattern=_own_pattern(subject),
    )


def _own_pattern(destination: Destination) -> str | None:
    if destination.kind not in (Kind.QUEUE, Kind.TOPIC, Kind.STREAM) or "," in destination.name:
        return None
    return f"/{destination.kind}/" + re.sub(r"[*?\[>#]", r"[\g<0>]", destination.name)


def _topic(listings: Listings, name: str) -> Destination:
    """Reads a topic's name, and checks that the user may see its figures."""
    topic, *others = destinations(name, listings.broker.settings)
    if others or not topic.kind.is_topic or not Pattern(topic).is_literal:
        raise ClientError(f"{quoted(name)} is not the plain name of one topic, such as /topic/prices")
    if not listings.permissions.monitor:
        listings.permissions.check_read(topic)
    return topic


def _check_could_be_queue(listings: Listings, name: str) -> None:
    """Refuses a name such as `orders.*` or `/queues/orders`, whose rules are not the ones that were meant."""
    queue = new_queue(name, listings.broker.settings)
    if not Pattern(queue).is_literal:
        raise ClientError(f"{quoted(name)} is not the plain name of one queue, such as /queue/orders")
    if name == queue.name:
        check_prefix(name)


async def _look_up(listings: Listings, place: Destination) -> bool:
    """Returns whether a queue or stream exists, and brings this node's copy of its definition up to date.

    Reading the figures does both, since Redis turns back any work that assumes a stale definition. A durable
    subscription that does not exist raises NotFound, because it has no topic to take its rules from.
    """
    try:
        await listings.existing(address_of(place), figures_only=True)
    except NotFound:
        if place.kind is Kind.DURABLE:
            raise
        return False
    return True


def _names_that_apply(kind: Kind, rules: dict[str, Rule]) -> set[str]:
    """Returns the names of the rules that mean something for this kind of destination."""
    if kind in _ONLY_FOR:
        return _ONLY_FOR[kind]
    names = rules.keys() - _NOT_FOR[kind]
    if kind is Kind.QUEUE and rules["format"].value == "raw":
        names -= _NOT_FOR_RAW
    if rules["dead_letter_queue"].value is None:
        names -= _NOT_FOR_DEAD_LETTERS
    return names


def _views(kind: Kind, rules: dict[str, Rule]) -> list[RuleView]:
    """Describes the rules that apply, and those that a topic or stream passes on, with defaults last."""
    own, reader = _names_that_apply(kind, rules), _READ_THROUGH.get(kind)
    passed_on = _names_that_apply(reader, rules) - own if reader else set()
    views = [
        RuleView(name, rule.value, spell(name, rule.value), _source(rule), None if name in own else reader)
        for name, rule in rules.items()
        if name in own or (name in passed_on and rule.source != DEFAULT)
    ]
    return sorted(views, key=lambda view: view.source.kind == "default")


def _source(rule: Rule) -> Source:
    if rule.source == DEFAULT:
        return Source("default")
    if rule.source == DECLARED:
        return Source("declared")
    return Source("stored" if rule.is_stored else "config", match=rule.source)


def spell(name: str, value: bool | int | float | str | None) -> str:
    """Writes a value as the config file would have it, or in words if it is one that the file leaves out."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if value is None:
        return "dead-letter if persistent, else drop" if name == "expired" else "none"
    if value == 0 and name not in _ZERO_IS_A_VALUE:
        return "none"
    types = (_TYPES.get(name), *get_args(_TYPES.get(name)))  # The rest are the choices of `Size | None`.
    if Duration in types:
        return spell_duration(value)
    if Size in types:
        return spell_size(int(value))
    if Rate in types:
        return spell_rate(value)
    return str(value).removesuffix(".0")


def spell_duration(seconds: float) -> str:
    """Writes a duration as "30s" or "1h30m", or in ms if it is not a whole number of seconds."""
    ms = round(1000 * seconds)
    if ms % 1000:
        return f"{ms}ms"
    text, rest = "", ms // 1000
    for unit, length in _SECONDS_IN.items():
        count, rest = divmod(rest, length)
        if count:
            text += f"{count}{unit}"
    return text or "0s"


def spell_size(size: int) -> str:
    """Writes a size in the largest unit that divides it, so that nothing is rounded."""
    for unit, length in reversed(_BYTES_IN.items()):
        if size % length == 0:
            return f"{size // length}{unit}"
    return f"{size}B"


def spell_rate(per_second: float) -> str:
    """Writes a rate in the shortest unit that has a whole count, as in "30/m", or else as in "1/7s"."""
    for unit, length in reversed(_SECONDS_IN.items()):
        count = per_second * length
        if math.isclose(count, round(count)):
            return f"{round(count)}/{unit}"
    rate = Fraction(per_second).limit_denominator(365 * _SECONDS_IN["d"])
    return f"{rate.numerator}/{spell_duration(rate.denominator)}"
