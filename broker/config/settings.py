"""Every setting, with its type and default. docs/configuration.rst explains them."""

import contextlib
import ipaddress
import os
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal, Self, get_args, get_origin
from urllib.parse import parse_qsl, urlsplit
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)

from broker.config.bridge_table import BridgeTable, check_together
from broker.config.policy_table import PolicyTable
from broker.config.tables import AnyCase, ArchiveTable, CommaSeparated, Table, TokensTable, UserTable
from broker.model.errors import StartupError
from broker.model.exchange import ExchangeType, check_name
from broker.model.hosts import Network
from broker.model.text import is_pem
from broker.model.units import Count, Duration, Size

MOST_PREFETCH = 32_767  # ActiveMQ's limit

_REDIS_SCHEMES = (
    *(f"{scheme}{shape}://" for shape in ("", "+sentinel", "+cluster") for scheme in ("redis", "rediss")),
    "unix://",
)
_Port = Annotated[Count, Field(le=65535)]
_Positive = Field(gt=0)
_SHORTEST_SECRET = 16


def _peer_name(text: str) -> str:
    """Returns a member's address or host name in the one spelling by which the members know it."""
    name = text.strip().strip("[]").lower()
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(name))
    if not re.fullmatch(r"[a-z0-9_]([a-z0-9_.-]*[a-z0-9.])?", name):
        raise ValueError(f"{text!r} is no address or host name; a port goes in peer_port")
    return name


class Settings(Table):
    """All of a node's settings, checked and immutable. Durations are in seconds, and sizes in bytes."""

    # Listening
    host: str = "127.0.0.1"
    port: _Port = 61613  # Any port may be 0, which turns that listener off.
    http_port: _Port = 8161
    # These globs are allowed as the HTTP Host, besides localhost and IP addresses.
    http_hosts: Annotated[tuple[str, ...], CommaSeparated] = ()
    ws_port: _Port = 0
    # These origins may open a WebSocket, besides those on this machine.
    ws_origins: Annotated[tuple[str, ...], CommaSeparated] = ()
    tls_port: _Port = 0
    wss_port: _Port = 0
    https_port: _Port = 0
    tls_cert: Path | None = None
    tls_key: Path | None = None  # This is needed only if the key is not in the certificate's file.
    tls_client_ca: Path | None = None  # If this is set, clients must show a certificate that it signed.
    tls_login: bool = False  # The common name of such a certificate is the user.
    workers: Annotated[Count, Field(ge=1, le=256)] = 1
    shutdown_notice: Duration = 0
    shutdown_grace: Duration = 30  # A stopping node gives its consumers so long to finish what they hold.
    allow_anonymous: bool = False
    users: tuple[UserTable, ...] = ()
    tokens: TokensTable | None = None
    trusted_proxies: tuple[Network, ...] = ()
    broker_name: str = Field("localhost", pattern=r"^[\w.-]+$")
    server_name: Annotated[str, Field(pattern=r"^[ -~]+$")] | None = None  # By default the dialect decides.

    # Redis
    redis: SecretStr | None = None  # This is a secret, because the URL may hold a password.
    namespace: str = Field("hb", pattern=r"^[A-Za-z0-9_.:-]+$")
    redis_timeout: Annotated[Duration, _Positive] = 10
    wait_replicas: Count | None = None  # Unless it is set, every replica that keeps up is waited for.
    allow_volatile_redis: bool = False  # It accepts a Redis with no append-only file and no replica.
    lease: Annotated[Duration, Field(ge=1)] = 5

    # The private Redis, which runs when `redis` is not set
    data_dir: Path = Path("hoofbeat-data")
    fsync: Annotated[Literal["always", "everysec", "no"], AnyCase] = "always"
    # The default is half of the machine's memory.
    max_memory: Annotated[Size, Field(ge=2 * 2**20)] | None = None

    # Members, each of which runs a private Redis and a sentinel
    peers: Annotated[tuple[str, ...], CommaSeparated] = ()  # This member is among them.
    peer_name: str | None = None  # This says which it is, if its addresses do not.
    peer_secret: SecretStr | None = None
    peer_port: Annotated[Count, Field(gt=0, lt=65535)] = 61680  # The sentinel has the next port.
    peer_tls: bool = True

    # Paging
    page_store: str | None = None  # This is a folder, an s3:// URL or "off". See `page_store_address`.
    page_above: float = Field(0.4, ge=0, le=0.5)  # This is a share of Redis's memory limit.
    page_size: Annotated[Size, Field(ge=1000, le=16 * 2**20)] = 2 * 2**20
    page_bodies_over: Annotated[Size, Field(ge=1000)] | None = None  # See `large_body_size`.

    # Delivery
    prefetch: Annotated[Count, Field(gt=0, le=MOST_PREFETCH)] = 1000
    prefetch_size: Size = 16 * 2**20
    idle_queue_time: Annotated[Duration, _Positive] = 15
    dialect: Annotated[Literal["activemq", "rabbitmq", "artemis"], AnyCase] = "activemq"
    # By default the dialect decides.
    reply_style: Annotated[Literal["activemq", "rabbitmq"], AnyCase] | None = None
    multicast_addresses: Annotated[tuple[str, ...], CommaSeparated] = ()  # Bare names that fit are topics.
    virtual_topic_prefix: str = "Consumer.*."
    virtual_host: Annotated[str, Field(min_length=1)] | None = None  # Only RabbitMQ's dialect reads it.
    timezone: ZoneInfo = ZoneInfo("UTC")
    dedupe_window: Annotated[Duration, _Positive] = 600
    max_queues: Annotated[Count, _Positive] = 1_000_000
    queues: tuple[PolicyTable, ...] = ()
    exchanges: dict[str, Annotated[ExchangeType, AnyCase]] = Field(default_factory=dict)
    archive: ArchiveTable | None = None
    bridges: Annotated[tuple[BridgeTable, ...], AfterValidator(check_together)] = ()

    # Limits on connections
    max_connections: Annotated[Count, _Positive] = 50_000
    max_connection_memory: Size = 384 * 2**20
    max_node_memory: Size = 2**30
    max_body_size: Annotated[Size, Field(le=256 * 2**20)] = 16 * 2**20
    max_header_size: Size = 64 * 2**10
    max_headers: Annotated[Count, _Positive] = 1000
    max_name_length: Annotated[Count, _Positive] = 1024
    max_subscriptions: Annotated[Count, _Positive] = 10_000
    max_transactions: Annotated[Count, _Positive] = 1000
    max_transaction_size: Annotated[Size, Field(le=512 * 2**20)] = 64 * 2**20
    connect_timeout: Annotated[Duration, _Positive] = 10
    heartbeat_grace: float = Field(2.5, ge=1, allow_inf_nan=False)

    # Metrics
    metrics_destinations: Count = 200  # This many of each kind get series of their own.
    otel: bool = False  # Spans are exported, as the standard OTEL_* variables say.

    # Logs
    log_format: Annotated[Literal["text", "json"], AnyCase] = "text"
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = "info"
    trace_size: Annotated[Size, Field(ge=2**16, le=2**28)] = 16 * 2**20  # The ring of events is so large.
    audit_length: Annotated[Count, Field(ge=10, le=1_000_000)] = 10_000  # So many changes are kept in Redis.

    @property
    def is_exposed(self) -> bool:
        """Whether other machines can reach the listeners."""
        return not ipaddress.ip_address(self.host).is_loopback

    @property
    def has_one_redis(self) -> bool:
        """Whether the private Redis is the only one, so that no other machine has a node or a replica."""
        return not (self.redis or self.peers)

    @property
    def majority(self) -> int:
        """How many members are more than half."""
        return len(self.peers) // 2 + 1

    @property
    def needs_login(self) -> bool:
        return bool(self.users or self.tokens or self.tls_login)

    def check_exposure(self, *, has_stored_users: bool) -> None:
        """Raises StartupError if other machines could connect with no login, and that was not asked for."""
        if self.is_exposed and not (self.needs_login or has_stored_users or self.allow_anonymous):
            raise StartupError(
                f"host {self.host} lets other machines in with no password; "
                "set HOOFBEAT_ADMIN_PASSWORD, add [[users]], "
                "or set allow_anonymous = true if that is what you want"
            )

    @property
    def page_store_address(self) -> str:
        """The folder or URL where pages are kept, or "" if paging is off.

        By default a lone private Redis pages into the data folder, and any other Redis does not page.
        """
        if self.page_store is None:
            return str(self.data_dir / "pages") if self.has_one_redis else ""
        return "" if self.page_store.lower() == "off" else self.page_store

    @property
    def large_body_size(self) -> int:
        """A body over this size is written to the page store, where that is suitable, and not to Redis."""
        return self.page_bodies_over or 32 * 2**10

    @field_validator("trusted_proxies", mode="before")
    @classmethod
    def _check_proxies(cls, texts: object) -> object:
        listed = texts.split(",") if isinstance(texts, str) else texts
        if not isinstance(listed, list | tuple):
            return texts
        return [ipaddress.ip_network(str(text).strip(), strict=False) for text in listed if str(text).strip()]

    @field_validator("page_store")
    @classmethod
    def _check_page_store(cls, address: str | None) -> str | None:
        if not address or "://" not in address:
            return os.path.expanduser(address or "") or None
        url = urlsplit(address)
        if url.scheme != "s3" or not url.netloc:
            raise ValueError('give a folder, a URL such as s3://bucket/prefix, or "off"')
        if "@" in address or not {name for name, _ in parse_qsl(url.query)} <= {"endpoint", "region"}:
            raise ValueError("the URL takes only endpoint and region; put credentials in AWS_* variables")
        return url.geturl()

    @field_validator("exchanges", mode="before")
    @classmethod
    def _check_exchanges(cls, given: object) -> object:
        if isinstance(given, str):  # A variable gives them as "orders=topic,audit=fanout".
            pairs = (each.partition("=") for each in given.split(",") if each.strip())
            given = {name.strip(): kind for name, _, kind in pairs}
        for name, kind in given.items() if isinstance(given, dict) else ():
            if isinstance(kind, dict):
                raise ValueError('put a name that has dots in quotes, as in "shop.orders" = "topic"')
            check_name(name)
        return given

    @field_validator("virtual_topic_prefix")
    @classmethod
    def _check_virtual_topic_prefix(cls, prefix: str) -> str:
        prefix = prefix.removesuffix(".") + "."
        if not re.fullmatch(r"(?:(?:\*|[\w-]+)\.)+", prefix):
            raise ValueError('give words and stars with dots between, such as "Consumer.*.*."')
        return prefix

    @field_validator("host")
    @classmethod
    def _check_host(cls, host: str) -> str:
        return "127.0.0.1" if host.lower() == "localhost" else str(ipaddress.ip_address(host.strip("[]")))

    @field_validator("peers")
    @classmethod
    def _check_peers(cls, peers: tuple[str, ...]) -> tuple[str, ...]:
        names = sorted(map(_peer_name, peers))
        if len(set(names)) < len(names):
            raise ValueError("a member is listed twice")
        if names and (len(names) < 3 or len(names) % 2 == 0):
            raise ValueError(
                "list three or five members, this one included, so that most can outvote the rest"
            )
        return tuple(names)

    @field_validator("peer_name")
    @classmethod
    def _check_peer_name(cls, name: str | None) -> str | None:
        return _peer_name(name) if name else None

    @model_validator(mode="after")
    def _check_members(self) -> Self:
        if not self.peers:
            return self
        if self.redis:
            raise ValueError("peers and redis are both set, but members run a Redis of their own")
        if not self.peer_secret or len(self.peer_secret.get_secret_value().strip()) < _SHORTEST_SECRET:
            raise ValueError(
                f"peers needs HOOFBEAT_PEER_SECRET, of {_SHORTEST_SECRET} characters or more and the same on "
                "every member; `openssl rand -hex 32` makes one"
            )
        if self.peer_name not in (None, *self.peers):
            raise ValueError("peer_name is not one of the peers")
        if self.wait_replicas is not None:
            raise ValueError("wait_replicas is not for members, which always wait for most of each other")
        if self.page_store_address and Path(self.page_store_address).absolute().is_relative_to(
            self.data_dir.absolute()
        ):
            raise ValueError("page_store is inside data_dir, but members need one that they all share")
        return self

    @field_validator("data_dir", mode="before")
    @classmethod
    def _check_data_dir(cls, folder: object) -> object:
        if isinstance(folder, str) and not folder.strip():
            raise ValueError("name a folder")
        return os.path.expanduser(folder) if isinstance(folder, str) else folder

    @field_validator("tls_cert", "tls_key", "tls_client_ca", mode="before")
    @classmethod
    def _check_file(cls, file: object) -> object:
        if isinstance(file, str) and is_pem(file):
            raise ValueError("give the path of a file, not its content")
        if isinstance(file, str):
            return os.path.expanduser(file.strip()) or None
        return file

    @field_validator("users")
    @classmethod
    def _check_users(cls, users: tuple[UserTable, ...]) -> tuple[UserTable, ...]:
        for name, count in Counter(user.name for user in users).items():
            if count > 1:
                raise ValueError(f"there are {count} users named {name!r}")
        return users

    @field_validator("redis")
    @classmethod
    def _check_redis(cls, secret: SecretStr | None) -> SecretStr | None:
        url = secret.get_secret_value().strip() if secret else ""
        if url and not url.startswith(_REDIS_SCHEMES):
            raise ValueError(f"the URL must start with one of {', '.join(_REDIS_SCHEMES)}")
        return SecretStr(url) if url else None

    @model_validator(mode="after")
    def _check_replicas(self) -> Self:
        if self.wait_replicas and not self.redis:
            raise ValueError("wait_replicas needs redis to be set, since the private Redis has no replicas")
        return self

    @model_validator(mode="after")
    def _check_ports(self) -> Self:
        if not (self.port or self.ws_port or self.tls_port or self.wss_port):
            raise ValueError("port is 0 and no other port for STOMP is set")
        if (self.tls_port or self.wss_port or self.https_port) and not self.tls_cert:
            raise ValueError("tls_port, wss_port and https_port need tls_cert")
        if self.tls_cert and not (self.tls_port or self.wss_port or self.https_port):
            raise ValueError("tls_cert is set, but none of tls_port, wss_port and https_port is")
        return self

    @model_validator(mode="after")
    def _check_logins(self) -> Self:
        if self.tls_login and not self.tls_client_ca:
            raise ValueError("tls_login needs tls_client_ca, which says whose certificates to believe")
        for number, user in enumerate(self.users, 1):
            if not (user.password_hash or self.tls_login):
                raise ValueError(
                    f"setting 'users[{number}].password_hash' is missing, and tls_login is not set"
                )
        return self


# The rest of this file says which settings are tables and which are secrets, as their types show. `TABLES`
# gives, for each setting that holds tables, their class and their heading in the file.
TABLES: dict[str, tuple[type[Table], str]] = {
    name: (kind, f"[[{name}]]" if get_origin(field.annotation) is tuple else f"[{name}]")
    for name, field in Settings.model_fields.items()
    for kind in (field.annotation, *get_args(field.annotation))
    if isinstance(kind, type) and issubclass(kind, Table)
}
# There is only one of each of these tables, so a variable can name a key of it, as HOOFBEAT_ARCHIVE_URL does.
SINGLE_TABLES = frozenset(name for name, (_, heading) in TABLES.items() if heading == f"[{name}]")
# Errors never show these values. Any part of a user counts, since people put passwords in the wrong key.
SECRETS = frozenset({"users"}).union(
    name
    for table in [table for table, _ in TABLES.values()] + [Settings]
    for name, field in table.model_fields.items()
    if SecretStr in (field.annotation, *get_args(field.annotation))
)
