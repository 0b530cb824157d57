"""What the `dialect` setting settles: the few things in which the three brokers contradict each other."""

from typing import NamedTuple

from broker import __version__
from broker.config import Settings


class Dialect(NamedTuple):
    server: str  # Some clients choose their headers by it.
    is_rabbitmq: bool = False  # It wins in a frame that speaks two, and its words are no application's own.
    is_artemis: bool = False
    replies_subscribe: bool = False  # A temporary reply-to is also a SUBSCRIBE.
    marks_first_delivery: bool = False  # with redelivered:false
    needs_subscription_id: bool = False  # from STOMP 1.1 on


_DIALECTS = {
    "activemq": Dialect("ActiveMQ", needs_subscription_id=True),
    "rabbitmq": Dialect("RabbitMQ", is_rabbitmq=True, replies_subscribe=True, marks_first_delivery=True),
    "artemis": Dialect("ActiveMQ-Artemis", is_artemis=True, marks_first_delivery=True),
}


def dialect_of(settings: Settings) -> Dialect:
    dialect = _DIALECTS[settings.dialect]
    return dialect._replace(
        server=settings.server_name or f"Hoofbeat/{__version__} ({dialect.server} compatible)",
        replies_subscribe=_DIALECTS[settings.reply_style or settings.dialect].replies_subscribe,
    )
