"""Which handler a request goes to."""

import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from urllib.parse import unquote

from broker.admin.web.failures import HttpError
from broker.admin.web.request import Request
from broker.admin.web.responses import Response, json_error
from broker.model.errors import ClientError, NotFound, quoted

Handler = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str  # `{name}` takes one segment, and `{name*}` all the rest; see Request.parts
    handler: Handler
    _: KW_ONLY
    error: Callable[[int, str], Response] = json_error  # shapes a status and its explanation
    large_body: bool = False  # it carries messages, so its cap follows max_body_size
    may_only_read: bool = False  # though it is no GET; `changes` and `connect` still guard themselves
    anonymous: bool = False  # no login, but the guards
    public: bool = False  # no login and no guards

    @property
    def changes_things(self) -> bool:
        return self.method != "GET" and not self.may_only_read


def _expression(path: str) -> re.Pattern[str]:
    pieces = re.split(r"\{(\w+\*?)\}", path)
    pieces[::2] = map(re.escape, pieces[::2])
    pieces[1::2] = (
        f"(?P<{name[:-1]}>.*)" if name.endswith("*") else f"(?P<{name}>[^/]+)" for name in pieces[1::2]
    )
    return re.compile("".join(pieces))


class Router:
    def __init__(self, routes: Iterable[Route]) -> None:
        self._table = [(_expression(route.path), route) for route in routes]

    def knows(self, path: str) -> bool:
        return any(expression.fullmatch(path) for expression, _ in self._table)

    def find(self, method: str, path: str) -> tuple[Route, dict[str, str]]:
        """The first route that fits, and the path's named parts, decoded."""
        allowed = set()
        for expression, route in self._table:
            if match := expression.fullmatch(path):
                # Under /api a GET can take a message, which a HEAD would lose.
                if route.method == method or (
                    (route.method, method) == ("GET", "HEAD") and not path.startswith("/api/")
                ):
                    return route, {name: _decode(text) for name, text in match.groupdict().items()}
                allowed.add(route.method)
        if allowed:
            methods = ", ".join(sorted(allowed))
            raise HttpError(405, f"this path takes only {methods}", {"Allow": methods})
        raise NotFound(f"there is nothing at {quoted(path)}")


def _decode(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        raise ClientError("the path is not percent-encoded UTF-8") from None
