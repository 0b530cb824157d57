"""Finds a destination's messages, oldest first, in slices of bounded size."""

import itertools
import json
import re

from broker.archive.database import Connection
from broker.archive.records import Position, Query, Record, Slice, to_datetime, to_microseconds
from broker.archive.schema import TABLE, destination_key
from broker.model.destination import Destination
from broker.model.pattern import Pattern

_SLICE_BYTES = 4 * 2**20
_WHOLE = 2**31 - 1


def matches(connection: Connection, query: Query) -> tuple[str, ...]:
    """The destinations that the query's wildcard matches, among those that had messages in its span."""
    pattern, kind = Pattern(query.destination), query.destination.kind
    start = re.sub(r"[!%_]", r"!\g<0>", f"/{kind}/{pattern.prefix}")
    found = connection.run(
        f"SELECT MIN(destination) FROM {TABLE} WHERE time >= %s AND time < %s"
        " AND destination LIKE %s ESCAPE '!' GROUP BY destination_key",
        [to_datetime(query.since), to_datetime(query.until), start + "%"],
    )
    return tuple(name for (name,) in found if pattern.matches(Destination(kind, name.split("/", 2)[2])))


def read(
    connection: Connection, query: Query, after: Position | None, limit: int, most_bytes: int | None
) -> Slice:
    """Sizes are read first, since `limit` whole bodies might not fit in memory."""
    if query.matches == ():
        return Slice([], None)
    most = _WHOLE if most_bytes is None else min(most_bytes, _WHOLE)
    where, terms = _conditions(query, after)
    found = connection.run(
        f"SELECT time, id, LENGTH(headers) + LEAST(size, %s) FROM {TABLE}"
        f" WHERE {where} ORDER BY time, id LIMIT %s",
        [most, *terms, limit + 1],
    )
    if not found:
        return Slice([], None)
    totals = itertools.accumulate(size for _, _, size in found[:limit])
    count = max(1, sum(total <= _SLICE_BYTES for total in totals))
    last_time, last_id, _ = found[count - 1]
    rows = connection.run(
        f"SELECT id, time, destination, headers, priority, expires, flags, size, LEFT(body, %s) FROM {TABLE}"
        f" WHERE {where} AND time BETWEEN %s AND %s AND (time < %s OR id <= %s)",
        [most, *terms, found[0][0], last_time, last_time, last_id],
    )
    records = [
        Record(message_id, to_microseconds(time), destination, json.loads(headers), *rest)
        for message_id, time, destination, headers, *rest in rows
    ]
    records.sort(key=lambda record: (record.time, record.id))  # MySQL's sort buffer may be too small for it
    return Slice(records, Position(to_microseconds(last_time), last_id) if count < len(found) else None)


def _conditions(query: Query, after: Position | None) -> tuple[str, list[object]]:
    names = query.matches or (str(query.destination),)
    marks = ", ".join(["%s"] * len(names))
    conditions: dict[str, list[object]] = {
        "time >= %s AND time < %s": [to_datetime(query.since), to_datetime(query.until)],
        f"destination_key IN ({marks}) AND destination IN ({marks})": [*map(destination_key, names), *names],
    }
    if query.message_id:
        conditions["id = %s"] = [query.message_id.encode()]  # as bytes, since the column is ASCII
    if query.correlation_id:
        conditions["correlation_id = %s"] = [query.correlation_id]
    if after:
        time = to_datetime(after.time)
        conditions["time >= %s AND (time > %s OR id > %s)"] = [time, time, after.id]
    return " AND ".join(conditions), [term for terms in conditions.values() for term in terms]
