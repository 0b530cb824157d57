"""The API's OpenAPI document. Its schemas come from the types that the handlers use."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from broker import __version__
from broker.admin import views
from broker.admin.api import bodies
from broker.admin.api.answers import JSON_LINES
from broker.admin.api.history import TIME_FORMS, Replaying
from broker.admin.history import ArchivedView
from broker.admin.records import Record
from broker.admin.views import MessageView, Page, QueueView
from broker.admin.web import Request, Response, json_response

PREFIX = "/api/v1"


class _Operation(NamedTuple):
    summary: str
    answer: Any = dict
    query: Sequence[str] = ()
    body: Any = None


_TEXT, _NUMBER = {"type": "string"}, {"type": "integer", "minimum": 0}
_PARAMETERS: dict[str, tuple[dict[str, Any], str]] = {
    "glob": (_TEXT, "A shell-style pattern for whole names."),
    "after": (_TEXT, "The `next` of the page before."),
    "limit": (_NUMBER | {"minimum": 1}, "The most items to answer with."),
    "queue": (_TEXT, "Keeps only this queue's consumers."),
    "state": ({"enum": ["ready", "pending", "delayed"], "default": "ready"}, "Which messages."),
    "since": (_NUMBER, "Keeps messages sent from this time on, in ms since 1970."),
    "selector": (_TEXT, "A JMS selector."),
    "most_bytes": (_NUMBER, "Cuts each body to this size."),
    "first_line": (_NUMBER, "The number that errors give the body's first line."),
    "destination": (_TEXT, "A queue, topic or stream. It is required."),
    "history.since": (_TEXT | {"default": "1h"}, TIME_FORMS),
    "until": (_TEXT, "Written as `since` is. The default is now."),
    "id": (_TEXT, "Keeps messages with this message-id."),
    "correlation_id": (_TEXT, "Keeps messages with this correlation-id."),
}
_SEARCHING = ("destination", "history.since", "until", "id", "correlation_id", "after", "limit", "most_bytes")
_PAGING = ("glob", "after", "limit")
_BROWSING = ("state", "since", "limit", "selector", "most_bytes")
_OPERATIONS = {
    "GET /openapi.json": _Operation("This document"),
    "GET /overview": _Operation("Sums over the queues that the user may read", views.Overview),
    "GET /me": _Operation("Who is logged in", bodies.Me),
    "GET /queues": _Operation("List queues", Page[QueueView], _PAGING),
    "GET /queues/{name}": _Operation("Describe a queue", QueueView),
    "PUT /queues/{name}": _Operation("Create a queue that stays when idle", QueueView),
    "DELETE /queues/{name}": _Operation("Delete a queue that has no consumers"),
    "POST /queues/{name}/pause": _Operation("Stop handing out messages", QueueView),
    "POST /queues/{name}/resume": _Operation("Hand out messages again", QueueView),
    "GET /queues/{name}/messages": _Operation("Browse, oldest first", Page[MessageView], _BROWSING),
    "DELETE /queues/{name}/messages/{id}": _Operation("Drop a ready or delayed message", bodies.Count),
    "POST /queues/{name}/purge": _Operation(
        "Drop ready and delayed messages", bodies.Count, (), bodies.Choice
    ),
    "POST /queues/{name}/remove": _Operation("The same as purge", bodies.Count, (), bodies.Choice),
    "POST /queues/{name}/move": _Operation("Move ready messages", bodies.Count, (), bodies.Transfer),
    "POST /queues/{name}/retry": _Operation("Return dead letters", bodies.Count, (), bodies.Choice),
    "GET /queues/{name}/export": _Operation("Copy out every message, one a line", MessageView),
    "POST /queues/{name}/import": _Operation(
        "Store messages, one a line", bodies.Count, ["first_line"], Record
    ),
    "GET /topics": _Operation("List topics", Page[views.TopicView], _PAGING),
    "GET /streams": _Operation("List streams and their groups", Page[views.StreamView], _PAGING),
    "GET /durables": _Operation("List durable subscriptions", Page[views.DurableView], _PAGING),
    "DELETE /durables/{id}": _Operation("Delete a durable subscription that is not in use"),
    "GET /scheduled": _Operation("List scheduled jobs", Page[MessageView], ["limit", "most_bytes"]),
    "DELETE /scheduled/{id}": _Operation("Cancel the job with this scheduledJobId"),
    "GET /connections": _Operation(
        "List connections", Page[views.ConnectionView], ["after", "limit", "queue"]
    ),
    "DELETE /connections/{id}": _Operation("Close a connection"),
    "GET /nodes": _Operation("List nodes", Page[views.NodeView]),
    "GET /history": _Operation("Search the archive, oldest first", Page[ArchivedView], _SEARCHING),
    "POST /replay": _Operation("Send archived messages again", bodies.Count, (), Replaying),
    "POST /send": _Operation("Send a message", bodies.Sent, (), bodies.Sending),
    "POST /receive": _Operation("Take a message and hold it", bodies.Received, (), bodies.Receiving),
    "POST /ack": _Operation("Acknowledge a held message, at any node", dict, (), bodies.Verdict),
    "POST /nack": _Operation("Reject a held message, at any node", dict, (), bodies.Verdict),
}
_ERROR = {"type": "object", "properties": {"error": _TEXT}, "required": ["error"]}
_PROGRESS = {
    "description": "A line for each slice. The last has `done` or `error`.",
    "type": "object",
    "properties": {"count": _NUMBER, "done": {"const": True}, "error": _TEXT},
}


async def serve(request: Request) -> Response:
    return json_response(_document())


@cache
def _document() -> dict[str, Any]:
    types = dict.fromkeys(kind for each in _OPERATIONS.values() for kind in (each.answer, each.body) if kind)
    found, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in types],
        ref_template="#/components/schemas/{model}",
    )
    schemas = {kind: schema for (kind, _), schema in found.items()}
    paths: dict[str, dict[str, Any]] = {}
    for request_line, operation in _OPERATIONS.items():
        method, path = request_line.split()
        paths.setdefault(PREFIX + path, {})[method.lower()] = _describe(method, path, operation, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Hoofbeat", "version": __version__},
        "security": [{"basic": []}, {}],
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"basic": {"type": "http", "scheme": "basic"}},
        },
    }


def _describe(method: str, path: str, operation: _Operation, schemas: dict[Any, Any]) -> dict[str, Any]:
    def content(kind: Any) -> dict[str, Any]:
        return {
            JSON_LINES if kind in (MessageView, Record) else "application/json": {"schema": schemas[kind]}
        }

    answer = content(operation.answer)
    if method == "POST" and operation.answer is bodies.Count:
        answer[JSON_LINES] = {"schema": _PROGRESS}
    responses: dict[str, Any] = {
        "200": {"description": "Done", "content": answer},
        "default": {"description": "Refused or failed", "content": {"application/json": {"schema": _ERROR}}},
    }
    if operation.answer is bodies.Received:
        responses["204"] = {"description": "No message came in time"}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": _TEXT}
        for name in re.findall(r"{(\w+)}", path)
    ] + [
        {"name": key.rpartition(".")[2], "in": "query", "schema": schema, "description": description}
        for key in operation.query
        for schema, description in [_PARAMETERS[key]]
    ]
    described: dict[str, Any] = {
        "summary": operation.summary,
        "parameters": parameters,
        "responses": responses,
    }
    if operation.body:
        required = operation.body is not bodies.Choice
        described["requestBody"] = {"required": required, "content": content(operation.body)}
    return described
