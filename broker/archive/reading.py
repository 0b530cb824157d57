"""Finds a destination's messages, oldest first, in slices of bounded size."""

import itertools
import json

from broker.archive.database import Connection
from broker.archive.records import Position, Query, Record, Slice, to_datetime, to_microseconds
from broker.archive.schema import TABLE, destination_key

_SLICE_BYTES = 4 * 2**20
_WHOLE = 2**31 - 1


def read(
    connection: Connection, query: Query, after: Position | None, limit: int, most_bytes: int | None
) -> Slice:
    """Sizes are read first, since `limit` whole bodies might not fit in memory."""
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
    destination = str(query.destination)
    conditions: dict[str, list[object]] = {
        "time >= %s AND time < %s": [to_datetime(query.since), to_datetime(query.until)],
        "destination_key = %s AND destination = %s": [destination_key(destination), destination],
    }
    if query.message_id:
        conditions["id = %s"] = [query.message_id.encode()]  # as bytes, since the column is ASCII
    if query.correlation_id:
        conditions["correlation_id = %s"] = [query.correlation_id]
    if after:
        time = to_datetime(after.time)
        conditions["time >= %s AND (time > %s OR id > %s)"] = [time, time, after.id]
    return " AND ".join(conditions), [term for terms in conditions.values() for term in terms]
