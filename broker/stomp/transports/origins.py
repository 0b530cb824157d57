"""Which web pages may open a WebSocket. Without a check, any page that a user visits could."""

import re
from collections.abc import Iterable

from broker.model.hosts import is_loopback

_WEB_ORIGIN = re.compile(r"(?P<scheme>https?)://(?P<host>[\w.-]+|\[[0-9a-f:.]+\])(?P<port>:[0-9]+)?")
_DEFAULT_PORTS = {"http": 80, "https": 443}


class Origins:
    def __init__(self, allowed: Iterable[str]) -> None:
        self._patterns = [_pattern(entry) for entry in allowed]

    def allow(self, origin: str | None) -> bool:
        if origin is None:  # not a browser
            return True
        spellings = [origin.lower()]
        if web := _WEB_ORIGIN.fullmatch(spellings[0]):
            if is_loopback(web["host"].strip("[]")):
                return True
            if not web["port"]:
                spellings.append(f"{web[0]}:{_DEFAULT_PORTS[web['scheme']]}")
        return any(pattern.fullmatch(spelling) for pattern in self._patterns for spelling in spellings)


def _pattern(entry: str) -> re.Pattern[str]:
    """Case and any path are ignored, and no scheme stands for http and https."""
    scheme, separator, address = entry.strip().lower().rpartition("://")
    host = address.partition("/")[0]
    if separator:
        return re.compile(_glob(f"{scheme}://{host}"))
    return re.compile(_glob(host) if host in ("*", "null") else f"https?://{_glob(host)}")


def _glob(text: str) -> str:
    return ".*".join(map(re.escape, text.split("*")))
