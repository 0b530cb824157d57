"""Checks that a user has the permissions that a subscription or a message needs."""

import re
from collections.abc import Sequence

from broker.access import Permissions
from broker.delivery.consumer.options import SubscriptionOptions
from broker.delivery.publishing.bindings import Bindings
from broker.delivery.publishing.publisher import Publisher
from broker.model.declaration import Declaration
from broker.model.destination import Destination, Kind
from broker.model.errors import Forbidden, quoted
from broker.model.message import USER_HEADER, Message, Series
from broker.model.pattern import Glob

# Some clients trim the names of headers, and would take one of these for the broker's.
_LIKE_USER_HEADER = re.compile(rf"\W*{USER_HEADER}\W*")


def sign(headers: dict[str, str], user: str) -> None:
    """Names the sender in the user header, and removes any header that could be taken for it."""
    if USER_HEADER in "".join(headers):
        for name in list(filter(_LIKE_USER_HEADER.fullmatch, headers)):
            del headers[name]
    headers[USER_HEADER] = user


def _check_declaring(
    permissions: Permissions, destination: Destination, declaration: Declaration, bindings: Bindings
) -> None:
    """Raises Forbidden if a term would let the user remove, refuse or read what they otherwise could not."""
    terms = declaration.terms
    if terms.has_limits or terms.has_alias or declaration.collects:
        permissions.check_write(destination)
    # Any queue may come to be bound to an exchange, so the user counts as able to read what goes there.
    target = terms.dead_letters
    could_read_dead = target and (target.kind.is_topic or permissions.may_read(target))
    if terms.has_limits or terms.auto_delete or could_read_dead:
        permissions.check_read(destination)
        bindings.check_topics(permissions, destination)
    if terms.dead_letters:
        permissions.check_write(terms.dead_letters)
    if declaration.collects:
        permissions.check_read(declaration.collects)
    if terms.has_alias:  # The messages of those who send to the queue's name would go elsewhere.
        permissions.check_read(alias := Destination(Kind.QUEUE, destination.name))
        permissions.check_write(alias)


def check_reading(permissions: Permissions, options: SubscriptionOptions, publisher: Publisher) -> None:
    """Raises Forbidden unless the user may make this subscription, with all that it declares."""
    for destination in options.destinations:
        permissions.check_read(destination)
        if options.declaration:
            terms = publisher.applicable(
                options.declaration, options.durable.queue if options.durable else destination
            )
            _check_declaring(permissions, destination, terms, publisher.bindings)
    # These queues may have collected other topics too.
    shared = [options.durable.queue] if options.durable and options.durable.shared else options.destinations
    for queue in shared:
        publisher.bindings.check_topics(permissions, queue)


def check_still_shared(
    earlier: Permissions, permissions: Permissions, options: SubscriptionOptions, bindings: Bindings
) -> None:
    """Raises Forbidden if a subscription may rest on a grant to share that its user has just lost.

    Only Redis knows who owns its queue. If that is this user, it can subscribe again.
    """
    if not (options.durable or options.group):
        return
    sources = [*options.destinations, *(bindings.topics_of(options.durable.queue) if options.durable else ())]
    if earlier.may_share(sources) and not permissions.may_share(sources):
        raise Forbidden(f"user {quoted(permissions.name)} no longer shares {quoted(str(sources[0]))}")


def check_writing(
    permissions: Permissions,
    destinations: Sequence[Destination],
    message: Message | Series,
    publisher: Publisher,
) -> None:
    """Raises Forbidden unless the user may write to the destinations and reply-to, and declare as asked."""
    named = destinations
    # A broadcast's globs are not checked, since they pass over the queues that are forbidden.
    if isinstance(message, Message) and message.broadcast:
        named = [each for each in destinations if Glob(each.name).is_literal]
    for destination in (*named, *(message.reply_to if isinstance(message, Message) else ())):
        permissions.check_write(destination)
    if message.declaration:
        for destination in named:
            terms = publisher.applicable(message.declaration, destination)
            _check_declaring(permissions, destination, terms, publisher.bindings)
