"""How a handler joins the API. One line gives its route and its entry in the OpenAPI document."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from broker.admin.web.routes import Handler, Route

_PREFIX = "/api/v1"


class Endpoint(NamedTuple):
    route: Route
    summary: str
    answer: Any  # the type of the answer's JSON
    query: Sequence[str]  # parameters, each of which openapi.py must describe
    body: Any  # the type of the request's JSON, or None
    description: str  # the handler's docstring


ENDPOINTS: list[Endpoint] = []


def endpoint(
    request_line: str,
    summary: str,
    answer: Any = dict,
    query: Sequence[str] = (),
    *,
    body: Any = None,
    large_body: bool = False,
    anonymous: bool = False,
) -> Callable[[Handler], Handler]:
    method, path = request_line.split()

    def register(handler: Handler) -> Handler:
        route = Route(method, _PREFIX + path, handler, large_body=large_body, anonymous=anonymous)
        ENDPOINTS.append(Endpoint(route, summary, answer, query, body, inspect.getdoc(handler) or ""))
        return handler

    return register
