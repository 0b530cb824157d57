"""Headers that ask for something the broker does not do. They are refused, never silently ignored."""

from broker.model.errors import ClientError
from broker.stomp.headers import Headers

UNSUPPORTED = ("AMQ_SCHEDULER_ACTION", "x-overflow", "x-max-length-bytes", "x-expires")


def refuse_unsupported(headers: Headers) -> None:
    for name in UNSUPPORTED:
        if headers.get(name, "").strip().lower() not in ("", "false"):
            raise ClientError(f"the header {name!r} is not supported")
