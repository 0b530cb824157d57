"""Says how the members are reached, and which of them this machine is."""

import asyncio
import contextlib
import ipaddress
import socket
from urllib.parse import urlencode

from broker.config import Settings
from broker.model.errors import StartupError
from broker.store.client.shard import Credentials, Login, Options, Shard
from broker.store.members.secret import Secret, write_privately
from broker.store.private.server import Directives

SERVICE = "hoofbeat"  # The sentinels know the primary by this name.
_TIMEOUT = 2  # A member has so many seconds to accept a connection, or to answer another.
_NAME_PATIENCE = 30  # A container's own name may take so many seconds to appear in DNS.


class Group:
    """The members as the settings describe them."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.names, self.majority = settings.peers, settings.majority
        self.redis_port, self.sentinel_port = settings.peer_port, settings.peer_port + 1
        self.secret = Secret(settings)
        self.folder = settings.data_dir.absolute() / "member"  # The sentinel runs here.
        self.sentinel_file = self.folder / "sentinel.conf"
        self._certificate = self.folder / "tls.pem"

    def prepare(self) -> None:
        """Writes the certificate, which Redis and OpenSSL take only from a file. It blocks."""
        try:
            self.settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_privately(self._certificate, self.secret.certificate())
        except OSError as error:
            raise StartupError(
                f"cannot use the data folder {self.settings.data_dir}: {error.strerror}"
            ) from None

    # As a client

    @property
    def _tls_options(self) -> dict[str, str]:
        """Holding the certificate proves membership, whatever the member's name."""
        return {"ssl_pinned": str(self._certificate)} if self.settings.peer_tls else {}

    @property
    def url(self) -> str:
        """The URL by which a node finds the primary. It holds passwords."""
        scheme = "rediss" if self.settings.peer_tls else "redis"
        hosts = ",".join(
            f"[{name}]:{self.sentinel_port}" if ":" in name else f"{name}:{self.sentinel_port}"
            for name in self.names
        )
        options = {
            "sentinel_password": self.secret.password("sentinels"),
            **dict.fromkeys(("socket_timeout", "socket_connect_timeout"), str(_TIMEOUT)),
            **self._tls_options,
        }
        return (
            f"{scheme}+sentinel://node:{self.secret.password('node')}@{hosts}/{SERVICE}?{urlencode(options)}"
        )

    def _shard(self, name: str, port: int, credentials: Credentials) -> Shard:
        options: Options = {"host": name, "port": port, "login": Login(credentials)}
        return Shard(options | self._tls_options, _TIMEOUT)

    def redis_of(self, name: str) -> Shard:
        return self._shard(name, self.redis_port, Credentials("member", self.secret.password("member")))

    def sentinel_of(self, name: str) -> Shard:
        return self._shard(name, self.sentinel_port, Credentials(password=self.secret.password("sentinels")))

    # As a server

    def listening(self, port: int, addresses: list[str]) -> Directives:
        """Returns the directives by which a Redis or a sentinel serves the other members."""
        directives: dict[str, list[object]] = {"bind": [*addresses], "protected-mode": ["no"], "port": [port]}
        if len(addresses) == 1 and not ipaddress.ip_address(addresses[0]).is_unspecified:
            directives["bind-source-addr"] = [*addresses]
        if self.settings.peer_tls:
            directives |= {
                "port": [0],
                "tls-port": [port],
                "tls-replication": ["yes"],
                "tls-protocols": ["TLSv1.3"],
            }
            directives |= {f"tls-{kind}-file": [self._certificate] for kind in ("cert", "key", "ca-cert")}
        return directives

    async def find_own_place(self) -> tuple[str, list[str]]:
        """Returns which of the members this is, and the addresses at which it is to serve the others."""
        host, deadline = self.settings.host, asyncio.get_running_loop().time() + _NAME_PATIENCE
        names = [self.settings.peer_name] if self.settings.peer_name else self.names
        while True:
            found = dict(zip(names, await asyncio.gather(*map(_addresses_of, names)), strict=True))
            local = {name: [*filter(_is_local, addresses)] for name, addresses in found.items()}
            own = [name for name in names if host in found[name]] or [name for name in names if local[name]]
            if own or all(found.values()) or asyncio.get_running_loop().time() > deadline:
                break
            await asyncio.sleep(1)
        if len(own) != 1:
            count = "several" if own else "none"
            raise StartupError(
                f"{count} of the peers ({', '.join(names)}) have an address of this machine; "
                "give --host the address of this member, or set peer_name"
            )
        if ipaddress.ip_address(host).is_unspecified:
            return own[0], [host]
        # A machine's own name often leads to a loopback address, by which the others cannot reach it.
        return own[0], sorted({*local[own[0]], *([host] if self.settings.is_exposed else [])})


async def _addresses_of(name: str) -> list[str]:
    with contextlib.suppress(OSError, UnicodeError):
        found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
        return sorted({str(address[0]) for *_, address in found})
    return []


def _is_local(address: str) -> bool:
    with (
        contextlib.suppress(OSError),
        socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe,
    ):
        probe.bind((address, 0))
        return True
    return False


def check_is_no_member(settings: Settings) -> None:
    """Raises StartupError if a lone broker would use a member's data, which the group would then undo."""
    folder = settings.data_dir.absolute() / "member"
    if (folder / "sentinel.conf").exists():
        raise StartupError(
            f"{folder.parent} belongs to a member; give --peers, or delete {folder} to make it a broker of "
            "its own, which can then never rejoin"
        )
