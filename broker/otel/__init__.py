"""Exports OpenTelemetry spans of messages, if `otel` is set. docs/opentelemetry.rst describes them.

Making and encoding a span takes many times as long as passing a message, and in a thread it would still hold
the interpreter's lock. So a node only forwards its events (`forwarder`) to a process of its own (`exporter`),
and that alone uses the SDK.
"""

import contextlib
import os
from importlib.util import find_spec
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from broker.config import Settings
from broker.model.errors import StartupError
from broker.store import Store

if TYPE_CHECKING:
    from broker.otel.forwarder import Forwarder

_NEEDED = ("opentelemetry.sdk.trace", "opentelemetry.exporter.otlp.proto.http")


def check_otel(settings: Settings) -> None:
    """Raises StartupError if spans are asked for and cannot be exported."""
    if not _is_on(settings):
        return
    if not all(map(_is_installed, _NEEDED)):
        raise StartupError('otel needs the OpenTelemetry SDK; install it with: pip install ".[otel]"')
    if _variable("OTEL_TRACES_EXPORTER") not in ("", "otlp"):
        raise StartupError("OTEL_TRACES_EXPORTER must be otlp or none")
    if _variable(name := _otlp_variable("PROTOCOL")) not in ("", "http/protobuf"):
        raise StartupError(f"{name} must be http/protobuf, which receivers usually take on port 4318")
    if (url := _variable(name := _otlp_variable("ENDPOINT"))) and not _is_http(url):
        raise StartupError(f"{name} must be a URL that begins with http:// or https://")


def open_otel(settings: Settings, store: Store) -> "Forwarder | None":
    """Returns the node's forwarder, not yet started, or None if no spans are asked for."""
    if not _is_on(settings):
        return None
    from broker.otel.forwarder import Forwarder

    return Forwarder(store)


def _is_on(settings: Settings) -> bool:
    is_disabled = _variable("OTEL_SDK_DISABLED") == "true" or _variable("OTEL_TRACES_EXPORTER") == "none"
    return settings.otel and not is_disabled


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _otlp_variable(option: str) -> str:
    """Returns the name of the variable that decides an option. The one for traces beats the general one."""
    for_traces = f"OTEL_EXPORTER_OTLP_TRACES_{option}"
    return for_traces if _variable(for_traces) else f"OTEL_EXPORTER_OTLP_{option}"


def _is_http(text: str) -> bool:
    with contextlib.suppress(ValueError):
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    return False


def _is_installed(module: str) -> bool:
    with contextlib.suppress(ModuleNotFoundError):  # This is raised if a package above it is missing.
        return find_spec(module) is not None
    return False
