"""The rules that are in force for a destination, and the one place where they are worked out.

They come from two sources. The *tables*, of the config file and the register, are the same on every node. A
queue's *definition* has the terms that clients have declared, and lives in Redis. A node remembers the
definitions that it has met, and its work names the version that it assumed. If that is out of date, Redis
turns the work back with the current definition (see store/lua/definition.lua), so no rule is ever applied
from a stale copy.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from broker.config.policy_table import OWN_NAME, PolicyTable
from broker.config.tables import ArchiveTable
from broker.model import exchange
from broker.model.declaration import Definition, Terms
from broker.model.destination import SHARED_DEAD_LETTERS, Destination, Kind, stream_and_group
from broker.model.fate import RetryRule
from broker.model.pattern import GlobPattern

DEFAULT, DECLARED = "default", "declared"  # Any other source of a rule is a table, which goes by its `match`.

_MOST_POLICIES, _MOST_DEFINITIONS = 8192, 100_000  # A node remembers at most this many.
_NO_DEFINITION = Definition()


class Rule(NamedTuple):
    """One setting in force. Its value is as `PolicyTable` has it, so durations are in seconds."""

    value: Any
    source: str = DEFAULT
    is_stored: bool = False  # Its table is in the register, and not in the config file.


@dataclass(frozen=True, slots=True, eq=False)
class Policy:
    """A destination's rules in the form that the broker acts on. Durations are in ms, and 0 means no limit.

    The commit script can read any field that is a number, a text or a flag as `queue.policy.<name>`.
    """

    version: str  # This is the version of the definition that went into the policy.

    # These say what becomes of a message that is not acknowledged.
    retry: RetryRule
    max_deliveries: int  # It is 0 too where crashes cannot be recorded, or there is no dead-letter queue.
    nacks_are_deliveries: bool  # NACKs count towards a max_deliveries that the config file has set.
    ack_timeout_ms: int
    names_dead_letters: bool  # The config file says where dead letters go, so no client can.
    declares_dead_letters: bool  # They go where a client has said.
    # If this is set, dead letters go there first, with the key below or else their own.
    dead_letter_exchange: str | None
    dead_letter_routing_key: str | None
    expired_go_to: Destination | None
    drops_volatile_expired: bool  # Only those that were sent with persistent:true go there.

    # These say in what order and how fast messages are handed out.
    priority: bool
    group_prefetch: int
    max_rate: float  # per second
    max_pending: int
    exclusive: bool

    # These say what is stored, and for how long.
    raw: bool
    max_message_size: int
    max_length: int
    max_bytes: int
    budgets: dict[str, int]  # Each pattern that has a budget for the queue is here, with that budget.
    counts_bytes: bool  # It has a max_bytes or a budget.
    counts_delayed_bytes: bool  # Delayed messages take up room under those.
    overflow: str  # It is empty if there is no cap.
    overflow_goes_to: Destination | None
    caps_dead_letters: bool  # Dead letters that do not fit are dropped.
    ttl_ms: int
    expire_after_ms: int
    auto_delete: bool
    archive: ArchiveTable | None  # It is set if what is sent here is archived.

    # These are for streams. See `Terms` for aliases.
    keep_length: int
    keep_bytes: int
    keep_ms: int
    has_alias: bool
    is_alias: bool

    trace: str  # This says whose events are recorded: "all", "sampled" or "off".

    # These are for plain topics.
    max_lag: int
    drops_when_lagging: bool


class _Case(NamedTuple):
    """All that a destination's rules depend on. Most destinations are the same case, and share one policy."""

    kind: Kind
    subject_kind: Kind  # See `Policies._subject`.
    own_name: str  # This is the subject's name, but only if its dead-letter queue is named after it.
    tables: tuple[int, ...]  # These are the positions of the tables that match, and the last one wins.
    definition: Definition
    is_named_for_dead_letters: bool
    is_archived: bool


class _Remembered(dict[Destination, Policy]):
    """A cache that works a policy out when it is first asked for. A look-up is then as quick as a dict's."""

    def __init__(self, policies: "Policies") -> None:
        self._policies = policies

    def __missing__(self, destination: Destination) -> Policy:
        if len(self) >= _MOST_POLICIES:
            self.clear()
        definition = self._policies.definition_of(destination)
        policy = self[destination] = self._policies.under(destination, definition)
        return policy


class Policies:
    """Gives each destination's policy, as `of(destination)`."""

    def __init__(self, tables: tuple[PolicyTable, ...], archive: ArchiveTable | None = None) -> None:
        self._archive = archive
        self._archived = [GlobPattern.parse(text) for text in archive.match] if archive else []
        self._topics: dict[Destination, Destination] = {}  # This has each durable subscription's topic.
        self._definitions: dict[Destination, Definition] = {}
        self._remembered = _Remembered(self)
        self.of = self._remembered.__getitem__
        self._configured = lru_cache(maxsize=256)(self._lay_tables)
        self._policy_for = lru_cache(maxsize=256)(self._work_out)
        self.replace(tables)

    # What the rules are made from

    def replace(self, tables: tuple[PolicyTable, ...]) -> None:
        """Takes the tables of the config file, followed by those of the register."""
        # Later tables override earlier ones: the most precise, and among equals the first in the file.
        self._tables = sorted(tables, key=lambda table: table.precision, reverse=True)[::-1]
        self._patterns = [table.pattern for table in self._tables]
        self.budgeted = {table.key for table in tables if table.budget}  # These are patterns.
        names = {SHARED_DEAD_LETTERS, *(table.dead_letter_queue for table in tables)}
        self._dead_letter_names = re.compile("|".join(re.escape(n).replace(OWN_NAME, ".+") for n in names))
        self._configured.cache_clear()
        self._policy_for.cache_clear()
        self._remembered.clear()

    def follow_topic(self, durable: Destination, topic: Destination | None) -> None:
        """Gives a durable subscription's queue the tables of its topic."""
        if topic:
            self._topics[durable] = topic
        else:
            self._topics.pop(durable, None)
        self._remembered.pop(durable, None)

    def define(self, queue: Destination, definition: Definition) -> None:
        """Remembers a definition that Redis has reported.

        If there are too many, the oldest is forgotten. That is safe, because Redis reports it again when it
        matters.
        """
        self._definitions.pop(queue, None)
        self._remembered.pop(queue, None)
        if definition.version:
            self._definitions[queue] = definition
        if len(self._definitions) > _MOST_DEFINITIONS:
            self.define(next(iter(self._definitions)), _NO_DEFINITION)

    def definition_of(self, queue: Destination) -> Definition:
        """Returns the queue's definition as this node last heard it, which may be out of date."""
        return self._definitions.get(queue, _NO_DEFINITION)

    # Merging them

    def rules_of(self, destination: Destination) -> dict[str, Rule]:
        """Returns every rule in force and where it comes from, by its name in the config file."""
        return self._merge(self._case_of(destination, self.definition_of(destination)))

    def under(self, destination: Destination, definition: Definition) -> Policy:
        """Returns the policy that a destination has, or would have, with this definition."""
        return self._policy_for(self._case_of(destination, definition))

    def is_named_for_dead_letters(self, queue: Destination) -> bool:
        """Whether the tables, or the defaults, make a queue of this name a dead-letter queue."""
        return queue.kind is Kind.QUEUE and bool(self._dead_letter_names.fullmatch(queue.name))

    def _subject(self, destination: Destination, terms: Terms) -> Destination:
        """Returns the destination whose tables apply to this one.

        That is the stream for a group or an alias, the topic for a durable subscription, and otherwise
        itself.
        """
        if destination.kind is Kind.GROUP or terms.is_alias:
            return stream_and_group(destination)[0]
        return self._topics.get(destination, destination)

    def _case_of(self, destination: Destination, definition: Definition) -> _Case:
        subject = self._subject(destination, definition.terms)
        tables = tuple(number for number, each in enumerate(self._patterns) if each.matches(subject))
        archived = subject if definition.terms.is_alias else destination
        return _Case(
            destination.kind,
            subject.kind,
            subject.name if OWN_NAME in self._configured(tables)["dead_letter_queue"].value else "",
            tables,
            definition,
            self.is_named_for_dead_letters(destination),
            any(each.matches(archived) for each in self._archived),
        )

    def _lay_tables(self, numbers: tuple[int, ...]) -> dict[str, Rule]:
        """Returns the default rules, overridden by each of these tables in turn."""
        defaults = PolicyTable.model_construct(match="").model_dump(exclude={"match"})
        rules = {name: Rule(value) for name, value in defaults.items()}
        for table in map(self._tables.__getitem__, numbers):
            given = table.model_dump(exclude_unset=True, exclude={"match"})
            # A queue may be named "default" or "declared", and its table must not pass for that source.
            source = f"/queue/{table.match}" if table.match in (DEFAULT, DECLARED) else table.match
            rules.update((name, Rule(value, source, table.is_stored)) for name, value in given.items())
        return rules

    def _merge(self, case: _Case) -> dict[str, Rule]:
        """Returns the rules that the tables and a definition's terms give together.

        Of two limits the stricter counts, and otherwise a table wins.
        """
        rules, terms = dict(self._configured(case.tables)), case.definition.terms
        has_configured_cap = rules["max_length"].value or rules["max_bytes"].value

        def limit(name: str, value: float) -> None:
            if value and not 0 < (rules[name].value or 0) <= value:
                rules[name] = Rule(value, DECLARED)

        def offer(name: str, value: object) -> None:
            if value and (name not in rules or rules[name].source == DEFAULT):
                rules[name] = Rule(value, DECLARED)

        limit("max_length", terms.max_length)
        limit("max_bytes", terms.max_bytes)
        limit("message_ttl", (terms.keep_ms or terms.ttl_ms) / 1000)
        offer("expire_after", terms.expire_after_ms / 1000)
        offer("auto_delete", terms.auto_delete)
        offer("exclusive", terms.exclusive)
        if terms.has_priorities and not rules["priority"].value and rules["format"].value != "raw":
            rules["priority"] = Rule(True, DECLARED)

        name = rules["dead_letter_queue"].value.replace(OWN_NAME, case.own_name)
        rules["dead_letter_queue"] = rules["dead_letter_queue"]._replace(value=name)
        if (target := terms.dead_letters) and not target.kind.is_topic:
            offer("dead_letter_queue", target.name)
        elif target and rules["dead_letter_queue"].source == DEFAULT:
            exchange_name, key = exchange.exchange_and_key(target)
            offer("dead_letter_exchange", exchange_name)
            if rules["dead_letter_exchange"].source == DECLARED and target != exchange.every_key(
                exchange_name
            ):
                offer("dead_letter_routing_key", key)
        is_declared = DECLARED in (rules["dead_letter_queue"].source, rules["dead_letter_exchange"].source)
        if (terms.max_length or terms.max_bytes or terms.rejects) and not has_configured_cap:
            if terms.rejects:
                offer("overflow", "reject")
            else:
                offer("overflow", "dead-letter" if is_declared else "drop-oldest")
        if is_declared:
            offer("expired", "dead-letter")
        by_exchange = rules["dead_letter_exchange"]
        if by_exchange.value and rules["expired"].source == DEFAULT:
            rules["expired"] = by_exchange._replace(value="dead-letter")
        # A dead-letter queue has none of its own, so a message that is NACKed there is retried for ever.
        if case.is_named_for_dead_letters:
            rules["dead_letter_queue"] = rules["dead_letter_exchange"] = Rule(None)
        elif terms.takes_dead_letters and not (is_declared or by_exchange.value):
            rules["dead_letter_queue"] = Rule(None, DECLARED)
        return rules

    def _work_out(self, case: _Case) -> Policy:
        rules, terms, kind = self._merge(case), case.definition.terms, case.kind

        def value(name: str) -> Any:
            return rules[name].value

        def ms(name: str) -> int:
            return round(1000 * float(value(name)))

        def is_configured(name: str) -> bool:
            return rules[name].source not in (DEFAULT, DECLARED)

        dead_letters = value("dead_letter_queue") and Destination(Kind.QUEUE, value("dead_letter_queue"))
        # A stream's tables describe the stream itself, and not the queues through which it is read.
        is_stream = kind is Kind.STREAM
        stores = case.subject_kind is not Kind.STREAM
        has_cap = stores and bool(value("max_length") or value("max_bytes"))
        overflow = value("overflow") if has_cap else ""
        is_raw = value("format") == "raw" and case.subject_kind is kind is Kind.QUEUE
        # A cap on every queue is there to hold producers back, and is no reason to lose a dead letter.
        tables = [self._tables[number] for number in case.tables]
        is_singled_out = any(table.caps_by_name for table in tables)
        # Budgets do not override each other, since a team's may have a smaller one within it.
        budgets = {table.key: table.budget for table in tables if table.budget and stores}
        max_bytes = (value("max_bytes") or 0) if stores else 0
        records_crashes = dead_letters and kind is not Kind.SYSTEM and not is_raw
        keeps_expired = value("expired") != "drop" and kind is not Kind.TEMP_QUEUE
        return Policy(
            version=case.definition.version,
            retry=RetryRule(
                first_delay_ms=ms("redelivery_delay"),
                longest_delay_ms=ms("max_redelivery_delay"),
                backoff=value("backoff"),
                max_redeliveries=value("max_redeliveries"),
                dead_letters=dead_letters,
                is_delay_set=is_configured("redelivery_delay"),
            ),
            max_deliveries=value("max_deliveries") if records_crashes else 0,
            nacks_are_deliveries=is_configured("max_deliveries"),
            ack_timeout_ms=ms("ack_timeout"),
            names_dead_letters=is_configured("dead_letter_queue") or is_configured("dead_letter_exchange"),
            dead_letter_exchange=value("dead_letter_exchange"),
            dead_letter_routing_key=value("dead_letter_routing_key") or None,
            declares_dead_letters=bool(dead_letters) and rules["dead_letter_queue"].source == DECLARED,
            expired_go_to=dead_letters if keeps_expired else None,
            drops_volatile_expired=value("expired") is None,
            priority=stores and value("priority"),
            group_prefetch=value("group_prefetch"),
            max_rate=value("max_rate"),
            max_pending=value("max_pending"),
            exclusive=terms.exclusive,
            raw=is_raw,
            max_message_size=value("max_message_size") or 0,
            max_length=value("max_length") if stores else 0,
            max_bytes=max_bytes,
            budgets=budgets,
            counts_bytes=bool(max_bytes or budgets),
            # A queue that makes room for a message does so only when that is due.
            counts_delayed_bytes=overflow == "reject" if max_bytes else bool(budgets),
            overflow=overflow,
            overflow_goes_to=dead_letters if overflow == "dead-letter" else None,
            caps_dead_letters=is_singled_out or rules["overflow"].source == DECLARED,
            ttl_ms=ms("message_ttl") if stores else 0,
            expire_after_ms=ms("expire_after") if stores else 0,
            auto_delete=terms.auto_delete,
            archive=self._archive if case.is_archived else None,
            keep_length=value("max_length") if is_stream else 0,
            keep_bytes=terms.max_bytes if is_stream else 0,
            keep_ms=ms("message_ttl") if is_stream else 0,
            has_alias=terms.has_alias,
            is_alias=terms.is_alias,
            trace=value("trace"),
            max_lag=value("max_lag"),
            drops_when_lagging=value("on_lag") == "drop-oldest",
        )
