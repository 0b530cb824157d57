"""The `[[bridges]]` tables."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from broker.config.tables import AnyCase, CommaSeparated, Table
from broker.model.destination import ADVISORY_PREFIX, STATISTICS_PREFIX, Kind
from broker.model.flow import OWN_PREFIX, Flow, destination_of
from broker.model.pattern import Pattern
from broker.model.stomp_url import StompUrl
from broker.model.text import is_pem
from broker.model.units import Count, Duration

# Each machine may have its own way to the other broker, so nodes may differ in these keys.
WAY_THERE = frozenset({"url", "passcode", "passcode_file", "ca_file", "cert_file"})


class BridgeTable(Table):
    """One `[[bridges]]` table: another STOMP broker, and what is carried from and to it."""

    name: str = Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")
    url: SecretStr
    passcode: SecretStr | None = None
    passcode_file: Path | None = None
    ca_file: Path | None = None
    cert_file: Path | None = None
    product: Annotated[Literal["activemq", "rabbitmq", "artemis", "hoofbeat"], AnyCase] | None = None
    inbound: Annotated[tuple[str, ...], CommaSeparated] = ()
    outbound: Annotated[tuple[str, ...], CommaSeparated] = ()
    max_hops: Annotated[Count, Field(gt=0)] = 1  # A topic's message crosses at most so many bridges.
    group_from: str | None = Field(None, min_length=1)
    take_empty: bool = False
    warn_after: Annotated[Duration, Field(ge=1)] = 60

    @property
    def address(self) -> StompUrl:
        """The other broker's address and login, apart from a password that is in `passcode_file`."""
        passcode = self.passcode.get_secret_value() if self.passcode else ""
        return StompUrl.parse(self.url.get_secret_value(), passcode)

    @property
    def flows(self) -> list[Flow]:
        inbound = [Flow(self.name, "inbound", each) for each in self.inbound]
        return inbound + [Flow(self.name, "outbound", each) for each in self.outbound]

    @field_validator("url")
    @classmethod
    def _check_url(cls, secret: SecretStr) -> SecretStr:
        StompUrl.parse(secret.get_secret_value())
        return secret

    @field_validator("passcode_file", "ca_file", "cert_file")
    @classmethod
    def _check_file(cls, file: Path | None) -> Path | None:
        if file and is_pem(str(file)):
            raise ValueError("give the path of a file, not its content")
        return file and file.expanduser()

    @field_validator("inbound", "outbound")
    @classmethod
    def _check_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for number, text in enumerate(names, 1):
            name = (destination := destination_of(text)).name
            is_odd = not (name and name.isprintable()) or "," in name or "?" in name
            has_other_prefix = "://" in name or (text == name and name.startswith("/"))
            if is_odd or has_other_prefix or not Pattern(destination).is_literal or "#" in name.split("."):
                raise ValueError(
                    f"entry {number} is not the plain name of a queue or topic, which are all that can cross"
                )
            if name.startswith((OWN_PREFIX, ADVISORY_PREFIX, STATISTICS_PREFIX)):
                raise ValueError(f"{text!r} is a broker's own, and cannot be carried")
        for destination, count in Counter(map(destination_of, names)).items():
            if count > 1:
                raise ValueError(f"{destination} is listed {count} times")
        return names

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if not self.flows:
            raise ValueError("it carries nothing; list queues or topics in inbound or outbound")
        for each in {*map(destination_of, self.inbound)} & {*map(destination_of, self.outbound)}:
            if each.kind is Kind.QUEUE:
                raise ValueError(f"{each} is inbound and outbound, so its messages would go round for ever")
        in_url = StompUrl.parse(self.url.get_secret_value()).passcode
        if sum(map(bool, (in_url, self.passcode, self.passcode_file))) > 1:
            raise ValueError("give the password in only one of url, passcode and passcode_file")
        if not self.address.is_secure and (self.ca_file or self.cert_file):
            raise ValueError("ca_file and cert_file need a stomp+ssl:// url")
        return self


def check_together(bridges: tuple[BridgeTable, ...]) -> tuple[BridgeTable, ...]:
    """Refuses two bridges with one name, and two that would undo or compete with each other's work."""
    for name, count in Counter(each.name for each in bridges).items():
        if count > 1:
            raise ValueError(f"there are {count} bridges named {name!r}")
    carriers: dict[object, str] = {}
    for table in bridges:
        there = str(table.address), table.address.vhost
        for flow in table.flows:
            queue = flow.destination
            if queue.kind is not Kind.QUEUE:
                continue
            for claim in [(queue, there), *([queue] if flow.direction == "outbound" else [])]:
                if (other := carriers.setdefault(claim, table.name)) != table.name:
                    raise ValueError(f"the bridges {other!r} and {table.name!r} both carry {queue}")
    return bridges
