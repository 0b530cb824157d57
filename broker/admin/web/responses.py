"""What handlers return."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

import pydantic_core


@dataclass(slots=True)
class Response:
    """A generator is read as fast as the client reads. Until its first chunk, an error sets the status."""

    body: bytes | AsyncGenerator[bytes, None] = b""
    content_type: str = "text/plain; charset=utf-8"
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)  # they replace the defaults of the same name


def to_json(value: object, without: set[str] | None = None) -> bytes:
    """Dataclasses are written field for field."""
    return pydantic_core.to_json(value, exclude=without)


def json_response(value: object, status: int = 200) -> Response:
    return Response(to_json(value) + b"\n", "application/json", status)


def json_error(status: int, text: str) -> Response:
    return json_response({"error": text}, status)


def text_error(status: int, text: str) -> Response:
    return Response(f"{text}\n".encode(), status=status)
