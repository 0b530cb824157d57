"""Calls the HTTP API for the admin commands. Every failure is a ClickException of one line."""

import base64
import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit

import click

from broker.cli.display import harmless
from broker.cli.options import LOGIN_OPTIONS, from_environment
from broker.model.hosts import is_loopback

_TIMEOUT = 60  # seconds of silence
# A search gets far longer, since a selector may read a long queue and find nothing to report.
_SEARCH_TIMEOUT = 3600
_JSON_LINES = "application/x-ndjson"


class Refusal(click.ClickException):
    """The broker answered, with an error."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(harmless(text))
        self.status = status


def with_api(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that `Api` takes to a command, and passes it an `Api` as its first argument."""

    @functools.wraps(command)
    def run(url: str, login: str | None, passcode: str | None, **arguments: Any) -> None:
        command(Api(url, login, passcode), **arguments)

    url = {"default": "http://127.0.0.1:8161", "help": "The broker's HTTP address."}
    return from_environment(run, url=url, **LOGIN_OPTIONS)


def segment(name: str) -> str:
    """Percent-encodes a name or id, so that it is one segment of a URL's path."""
    if not name:
        raise click.UsageError("a name or id cannot be empty")
    return quote(os.fsencode(name), safe="")


class Api:
    """A client of one broker's HTTP API. Its methods take paths that follow `/api/v1/`."""

    def __init__(self, url: str, login: str | None, passcode: str | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise click.BadParameter("write it as http://HOST:PORT", param_hint="--url") from None
        self._base = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        self._is_local = is_loopback(parts.hostname) or parts.hostname in ("0.0.0.0", "::")
        self.last_report: dict[str, Any] = {}  # This is the last line that `progress` has read.
        self._login = login or unquote(parts.username or "")
        self._passcode = passcode or unquote(parts.password or "")

    def call(
        self, method: str, path: str, fields: Mapping[str, object] | None = None, /, **query: object
    ) -> Any:
        """Makes one request, with `fields` as its JSON body, and returns the answer's JSON."""
        with self._open(method, path, query, json.dumps(fields).encode() if fields else None) as response:
            return json.load(response)

    def items(self, path: str, limit: int | None = None, **query: object) -> Iterator[Any]:
        """Yields a listing's items from one page after another, up to `limit` in all."""
        while limit is None or limit > 0:
            page = self.call("GET", path, limit=limit, **query)
            yield from page["items"]
            if page["next"] is None:
                return
            query["after"] = page["next"]
            if limit is not None:
                limit -= len(page["items"])

    def lines(self, path: str) -> Iterator[bytes]:
        """Yields the lines of an answer as they arrive."""
        with self._open("GET", path, {}) as response:
            rest = bytearray()
            while chunk := response.read1():  # Unlike readline, read1 notices an answer that was cut short.
                whole, line_end, unfinished = chunk.rpartition(b"\n")
                if line_end:
                    yield from (bytes(rest) + whole + line_end).splitlines(keepends=True)
                    rest.clear()
                rest += unfinished

    def progress(self, path: str, body: bytes, **query: object) -> Iterator[int]:
        """Starts a long operation, and yields its running count."""
        with self._open("POST", path, query, body) as response:
            for report in map(json.loads, response):
                self.last_report = report
                yield report["count"]
                if "error" in report:
                    raise Refusal(response.status, report["error"])
                if report.get("done"):
                    return
            raise ConnectionError("the answer was cut short")

    def progress_with(self, path: str, fields: Mapping[str, object]) -> Iterator[int]:
        """Does as `progress` does, with a JSON body of the fields that are not None."""
        given = {name: value for name, value in fields.items() if value is not None}
        return self.progress(path, json.dumps(given).encode())

    def note_on(self, target: str) -> str:
        """Returns a warning if sending messages to the target would make a new queue, or else ""."""
        if target.startswith(("/topic/", "topic://", "/stream/", "/durable/", "/group/")):
            return ""
        exists, guess = self._guess(segment(target.removeprefix("queue://")))
        return "" if exists else f"{harmless(target)} is a new queue{guess or '.'}"

    def lacks(self, queue: str) -> bool:
        """Whether the broker says that there is no such queue."""
        return not self._guess(segment(queue))[0]

    def _guess(self, encoded_name: str) -> tuple[bool, str]:
        """Returns whether a queue exists, and if it does not, words that suggest other names.

        They are only a courtesy, so if the broker cannot tell, the queue is taken to exist.
        """
        with contextlib.suppress(click.ClickException):
            found = self.call("GET", f"queues/{encoded_name}/similar")
            names = harmless(" or ".join(found["similar"]))
            return found["exists"], names and f"; did you mean {names}?"
        return True, ""

    @contextlib.contextmanager
    def _open(
        self, method: str, path: str, query: dict[str, object], body: bytes | None = None
    ) -> Iterator[Any]:
        """Sends a request, and gives its response if the status is 200.

        Any failure becomes a ClickException, even one that comes while the block reads the response.
        """
        # These are imported late, so that the other commands do not pay for them.
        from http.client import HTTPException, IncompleteRead
        from urllib import request

        from broker.model.tls import client_context

        given = {name: os.fsencode(str(value)) for name, value in query.items() if value is not None}
        url = f"{self._base}/api/v1/{path}" + (f"?{urlencode(given)}" if given else "")
        headers = {} if body is None else {"Accept": _JSON_LINES, "Content-Type": "application/json"}
        if self._login or self._passcode:  # A token needs no login.
            credentials = base64.b64encode(os.fsencode(f"{self._login}:{self._passcode}"))
            headers["Authorization"] = f"Basic {credentials.decode()}"
        # This opener follows no redirects, which would pass the password on.
        opener = request.OpenerDirector()
        secure = request.HTTPSHandler(context=client_context() if url.startswith("https:") else None)
        for handler in (request.HTTPHandler(), secure, request.UnknownHandler()):
            opener.add_handler(handler)
        if not self._is_local:
            opener.add_handler(request.ProxyHandler())
        may_search = given.keys() & {"selector", "contains"} or path.endswith(("/count", "/dead-letters"))
        timeout = _SEARCH_TIMEOUT if body or may_search else _TIMEOUT
        response = None
        try:
            with opener.open(request.Request(url, body, headers, method=method), timeout=timeout) as response:
                if response.status != 200:
                    refusal = self._refusal(response)
                    if response.status == 404 and re.fullmatch(r"queues/[^/]+(?:/(?!similar)[\w-]+)?", path):
                        refusal = Refusal(404, refusal.message + self._guess(path.split("/")[1])[1])
                    raise refusal
                yield response
        except (OSError, IncompleteRead) as error:
            cause = getattr(error, "reason", error)
            reason = harmless(str(getattr(cause, "strerror", None) or cause))
            if response:
                raise click.ClickException(f"lost the connection to {self._base}") from None
            raise click.ClickException(f"cannot reach a broker at {self._base}: {reason}") from None
        except (HTTPException, ValueError):
            raise click.ClickException(f"{self._base} is not a Hoofbeat's HTTP port") from None

    def _refusal(self, response: Any) -> click.ClickException:
        if response.status == 401 and not (self._login or self._passcode):
            return Refusal(401, "the broker needs --login and --passcode")
        try:
            return Refusal(response.status, json.load(response)["error"])
        except (ValueError, KeyError, TypeError):
            return click.ClickException(
                f"{self._base} answered {response.status} {harmless(response.reason)}"
            )
