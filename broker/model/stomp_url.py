"""Reads the URL by which a user names another STOMP broker."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

_URL = re.compile(
    r"(?:(?P<scheme>[a-z+]+)://)?(?:(?P<login>[^:]*)(?::(?P<passcode>.*))?@)?"
    r"(?P<host>\[[0-9a-f:.]+\]|[\w.-]+)(?::(?P<port>[0-9]{1,5}))?(?:/(?P<vhost>[^?]*))?",
    re.IGNORECASE,
)
_PLAIN, _SECURE = ("stomp", "stomp+nio", "tcp"), ("stomp+ssl", "stomp+nio+ssl", "stomp+tls", "stomps", "ssl")


@dataclass(frozen=True, slots=True)
class StompUrl:
    """Says where a broker is, and how to log in there. `str` leaves the login out."""

    host: str
    port: int
    vhost: str = "/"
    login: str = ""
    passcode: str = field(default="", repr=False)
    is_secure: bool = False

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @staticmethod
    def parse(url: str, passcode: str = "") -> "StompUrl":
        """Reads a URL, whose password may have a bare `@`, `/` or `#`. `passcode` counts if it has none.

        It raises ValueError, which quotes nothing, since the URL may hold that password.
        """
        match = _URL.fullmatch(url.strip())
        scheme = ((match and match["scheme"]) or "stomp").lower()
        if not match or scheme not in _PLAIN + _SECURE or not 0 < int(match["port"] or 1) < 2**16:
            raise ValueError("write it as stomp://USER:PASSWORD@HOST:PORT, or stomp+ssl://...")
        vhost, login, given = (unquote(match[part] or "") for part in ("vhost", "login", "passcode"))
        if not (vhost + login + (given or passcode)).isprintable():
            raise ValueError("the user, password and virtual host must be printable text")
        is_secure = scheme in _SECURE
        port = int(match["port"] or (61614 if is_secure else 61613))
        return StompUrl(match["host"].strip("[]"), port, vhost or "/", login, given or passcode, is_secure)
