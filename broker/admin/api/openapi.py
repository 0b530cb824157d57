"""Builds the API's OpenAPI document. Its schemas come from the types that the handlers use."""

import re
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from broker import __version__
from broker.admin.api import bodies
from broker.admin.api.answers import JSON_LINES
from broker.admin.api.endpoints import ENDPOINTS, Endpoint, endpoint
from broker.admin.api.history import TIME_FORMS
from broker.admin.operations.ranking import SORTS
from broker.admin.operations.records import ExportedMessage
from broker.admin.operations.scheduled import KINDS
from broker.admin.operations.views import MessageView
from broker.admin.web import Request, Response, json_response

_TEXT, _NUMBER = {"type": "string"}, {"type": "integer", "minimum": 0}
_PARAMETERS: dict[str, tuple[dict[str, Any], str]] = {
    "glob": (_TEXT, "A shell-style pattern for whole names."),
    "after": (_TEXT, "The `next` of the page before."),
    "limit": (_NUMBER | {"minimum": 1}, "The most items to answer with."),
    "queue": (_TEXT, "Keeps only this queue's consumers."),
    "audit.queue": (_TEXT, "Keeps the entries about this destination, which need not exist any more."),
    "audit.since": (_TEXT, f"Keeps the entries from this time on. {TIME_FORMS}"),
    "user": (_TEXT, "Keeps this user's entries."),
    "action": (_TEXT, "Keeps the entries with this action, such as `purge`."),
    "may_drop": ({"type": "boolean"}, "Without it, a change that would drop stored messages gets 412."),
    "state": ({"enum": ["ready", "pending", "delayed"], "default": "ready"}, "Which messages."),
    "count.state": ({"enum": ["ready", "pending", "delayed", "ready,delayed"]}, "The default is ready."),
    "extent": ({"type": "boolean"}, "Asks for the `extent` that keeps a change to what was counted."),
    "delete.extent": (_TEXT, "As a count gave it. If messages have come since, the answer is 412."),
    "since": (_TEXT, f"Keeps messages enqueued from this time on. {TIME_FORMS}"),
    "selector": (_TEXT, "A JMS selector."),
    "contains": (_TEXT, "Keeps messages with this text in the body, letter for letter."),
    "any_spacing": ({"type": "boolean"}, bodies.ANY_SPACING),
    "message.id": (_TEXT, "Keeps the messages with this id or handle."),
    "order": ({"enum": ["oldest", "newest"], "default": "oldest"}, "Which of a stream's entries come first."),
    "from": (_TEXT, f"Where in a stream to begin: an entry's id, or a time. {TIME_FORMS}"),
    "origin": (_TEXT, "Keeps dead letters from here, as their group has it."),
    "reason": (_TEXT, "Keeps dead letters with this reason."),
    "zone": (_TEXT, bodies.ZONE),
    "sort": ({"enum": list(SORTS)}, "The greatest figure comes first."),
    "search": (_TEXT, "Keeps those with this text in a name, an id or the like, in any case."),
    "kind": ({"enum": list(KINDS), "default": "jobs"}, "Scheduled jobs, queues' delayed messages, or both."),
    "attention": ({"type": "boolean"}, "Keeps those that need attention."),
    "retry": ({"type": "boolean"}, "Keeps only the dead letters that can be sent back."),
    "most_bytes": (_NUMBER, "Cuts each body to this size."),
    "first_line": (_NUMBER, "The number that errors give the body's first line."),
    "last": ({"type": "boolean"}, "Says that these lines finish the job, as they do without `first_line`."),
    "job": (_TEXT, "Any name for the job, by which a later run finishes it and doubles nothing."),
    "to": (_TEXT, "As for a replay."),
    "again": ({"type": "boolean"}, "As for a replay."),
    "destination": (_TEXT, "A queue, topic or stream, which may have wildcards. It is required."),
    "history.since": (_TEXT | {"default": "1h"}, TIME_FORMS),
    "until": (_TEXT, "Written as `since` is. The default is now."),
    "id": (_TEXT, "Keeps messages with this message-id."),
    "trace.id": (_TEXT, "A message id, correlation id, replace-id, dedupe-id or job id. It is required."),
    "wait": (_NUMBER | {"default": 1}, "Seconds to wait for a message, up to 30."),
    "correlation_id": (_TEXT, "Keeps messages with this correlation-id."),
}
_NAMES = (
    "Under /queues, `{name}` is one percent-encoded segment: a queue (`orders` or `/queue/orders`), a durable"
    " subscription (`/durable/ID`), a stream's group (`/group/STREAM/GROUP`) or a stream (`/stream/NAME`)."
    " Listings give it as `address`."
)
_SO_FAR = _NUMBER | {"description": "How many messages were dealt with before the failure, if any were."}
_ERROR = {"type": "object", "properties": {"error": _TEXT, "count": _SO_FAR}, "required": ["error"]}
_PROGRESS = {
    "description": "A line for each slice. The last has `done` or `error`.",
    "type": "object",
    "properties": {"count": _NUMBER, "skipped": _NUMBER, "done": {"const": True}, "error": _TEXT},
}


@endpoint("GET /openapi.json", "This document")
async def serve(request: Request) -> Response:
    return json_response(_document())


@cache
def _document() -> dict[str, Any]:
    types = dict.fromkeys(kind for each in ENDPOINTS for kind in (each.answer, each.body) if kind)
    found, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in types],
        ref_template="#/components/schemas/{model}",
    )
    schemas = {kind: schema for (kind, _), schema in found.items()}
    paths: dict[str, dict[str, Any]] = {}
    for each in ENDPOINTS:
        paths.setdefault(each.route.path, {})[each.route.method.lower()] = _describe(each, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Hoofbeat", "version": __version__, "description": _NAMES},
        "security": [{"basic": []}, {}],
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"basic": {"type": "http", "scheme": "basic"}},
        },
    }


def _describe(operation: Endpoint, schemas: dict[Any, Any]) -> dict[str, Any]:
    """Returns the document's entry for one endpoint. `schemas` has the JSON schema of each type."""

    def content(kind: Any) -> dict[str, Any]:
        is_lines = kind in (MessageView, ExportedMessage)
        return {JSON_LINES if is_lines else "application/json": {"schema": schemas[kind]}}

    answer = content(operation.answer)
    if (
        operation.route.method == "POST"
        and operation.answer is bodies.Count
        and operation.body is not bodies.Releasing
    ):
        answer[JSON_LINES] = {"schema": _PROGRESS}
    responses: dict[str, Any] = {
        "200": {"description": "Done", "content": answer},
        "default": {"description": "Refused or failed", "content": {"application/json": {"schema": _ERROR}}},
    }
    if operation.answer is bodies.Received:
        responses["204"] = {"description": "No message came in time"}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": _TEXT}
        for name in re.findall(r"{(\w+)}", operation.route.path)
    ] + [
        {"name": key.rpartition(".")[2], "in": "query", "schema": schema, "description": description}
        for key in operation.query
        for schema, description in [_PARAMETERS[key]]
    ]
    described: dict[str, Any] = {
        "summary": operation.summary,
        "description": operation.description,
        "parameters": parameters,
        "responses": responses,
    }
    if operation.body:
        required = operation.body not in (bodies.Choice, bodies.Removal, bodies.Releasing)
        described["requestBody"] = {"required": required, "content": content(operation.body)}
    return described
