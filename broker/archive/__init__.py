"""Message history in MySQL. A node loads the driver only if `[archive]` is set."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from broker.config import Settings
from broker.delivery.broker import Broker
from broker.model.errors import StartupError

if TYPE_CHECKING:
    from broker.archive.service import Archive


def check_driver(settings: Settings) -> None:
    if settings.archive and not find_spec("pymysql"):
        raise StartupError('[archive] needs the MySQL driver; install it with: pip install ".[mysql]"')


def open_archive(broker: Broker) -> "Archive | None":
    if not broker.settings.archive:
        return None
    from broker.archive.service import Archive

    return Archive(broker, broker.settings.archive)
