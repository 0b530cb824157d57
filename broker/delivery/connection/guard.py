"""Which permissions a subscription or a message needs."""

import re
from collections.abc import Sequence

from broker.access import Permissions
from broker.delivery.consumer.options import SubscriptionOptions
from broker.delivery.publishing.bindings import Bindings
from broker.model.destination import Destination
from broker.model.glob import Glob
from broker.model.message import USER_HEADER, Message

# Some clients trim the names of headers, and would take one of these for the broker's.
_LIKE_USER_HEADER = re.compile(rf"\W*{USER_HEADER}\W*")


def sign(headers: dict[str, str], user: str) -> None:
    if USER_HEADER in "".join(headers):
        for name in list(filter(_LIKE_USER_HEADER.fullmatch, headers)):
            del headers[name]
    headers[USER_HEADER] = user


def check_reading(permissions: Permissions, options: SubscriptionOptions, bindings: Bindings) -> None:
    for destination in options.destinations:
        permissions.check_read(destination)
        if options.limits:  # they can remove what others sent
            permissions.check_write(destination)
    if options.durable and options.durable.shared:  # it may have collected other topics too
        for topic in bindings.topics_of(options.durable.queue):
            permissions.check_read(topic)


def check_writing(permissions: Permissions, destinations: Sequence[Destination], message: Message) -> None:
    # A broadcast passes over the queues that the user may not write to.
    named = (
        [each for each in destinations if Glob(each.name).is_literal] if message.broadcast else destinations
    )
    for destination in (*named, *message.reply_to):
        permissions.check_write(destination)
    for destination in destinations if message.max_length else ():
        permissions.check_read(destination)
