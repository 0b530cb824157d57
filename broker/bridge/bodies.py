"""Decides whether a message's body has come, so that no message is taken from the source without it.

ActiveMQ delivers JMS's map, object, stream and blob messages exactly as it does empty text. On request it
converts the first two to JSON, but it drops the connection at an object whose class it lacks or distrusts.
So conversions are asked for on a connection of their own, and only for the messages that are in doubt.

Artemis converts nothing. It reads every body but bytes as if it were text, so an object comes empty, and a
map comes as a few characters of its encoding.
"""

import re
from collections.abc import Callable, Iterator

from broker.bridge.errors import ConnectionLost
from broker.bridge.link import Link
from broker.bridge.source import Product
from frames import Frame

# These are values for `transformation`. ActiveMQ does not know the second, and so converts nothing.
AS_JSON, UNCONVERTED = "jms-json", "none"
IN_DOUBT = "with no body in STOMP: a JMS map comes as JSON, as may an object, and the rest stay at the source"

_SELECTOR_SIZE = 4000  # characters of ids, since brokers limit the size of a header
_FROM_STOMP = re.compile(r"ID:.*:-1:\d+:\d+")  # ActiveMQ numbers a STOMP producer's session -1.
_EMPTY = (
    "it came with no body, as JMS messages do that STOMP cannot carry."
    " If it is only empty text, --take-empty moves it"
)
_GARBLED = "it is a JMS map, of which Artemis delivers only a few garbled characters over STOMP"
_NOT_CONVERTED = (
    "it has no body in STOMP, and ActiveMQ could not convert it to text."
    " That needs XStream and Jettison, and for an object a class that ActiveMQ has and trusts"
)


def is_in_doubt(frame: Frame, product: Product) -> bool:
    """Returns whether the message may have a body that the source has left out of this frame."""
    if _is_garbled(frame, product):
        return True
    if frame.body or "content-length" in frame.headers:
        return False
    if product is Product.ACTIVEMQ:
        # A STOMP producer can send only text and bytes, unless it asks for a transformation.
        return "transformation" in frame.headers or not _FROM_STOMP.fullmatch(frame.headers["message-id"])
    return product is Product.ARTEMIS


def _is_garbled(frame: Frame, product: Product) -> bool:
    """Returns whether this is what Artemis makes of a map: text that begins with a NUL.

    Bytes may begin so too, but Artemis writes their content-length before the message-id.
    """
    if product is not Product.ARTEMIS or not frame.body.startswith(b"\0"):
        return False
    names = list(frame.headers)
    return names.index("content-length") > names.index("message-id")


def reason_to_leave(
    converted: Frame | None, message_id: str, product: Product, *, take_empty: bool
) -> str | None:
    """Returns why a message that was in doubt must stay at the source, or None if it can move.

    `converted` is what came of its conversion, or None if that failed.
    """
    if converted is None:
        return _NOT_CONVERTED
    if _is_garbled(converted, product):
        return _GARBLED
    if converted.body or take_empty or _FROM_STOMP.fullmatch(message_id):
        return None
    return _EMPTY


def with_body_of(converted: Frame, frame: Frame) -> Frame:
    """Returns the frame with the converted body, and with the header that says what that was made from."""
    if not converted.body:
        return frame
    form = {"transformation": converted.headers["transformation"]}
    return Frame(frame.command, frame.headers | form, converted.body)


def convert(
    main: Link, ids: list[str], read: Callable[[Link, str], Iterator[tuple[str, Frame]]]
) -> dict[str, Frame]:
    """Returns ActiveMQ's conversions of the messages with these ids, apart from those that it fails to make.

    `read` is given a new link, and some of the ids as a list for a selector's IN. It yields each message that
    ActiveMQ converts, beside its id. The `main` link is only kept alive meanwhile.
    """
    found: dict[str, Frame] = {}
    waiting, has_failed = list(dict.fromkeys(ids)), False
    while waiting:
        # After a failure the messages are tried one at a time, which shows which of them is to blame.
        count = 1 if has_failed else max(1, _SELECTOR_SIZE // (4 + max(map(len, waiting))))
        asked, waiting = waiting[:count], waiting[count:]
        main.keep_alive()
        with Link(main.address) as link:
            try:
                for message_id, frame in read(link, ", ".join(map(_literal, asked))):
                    found[message_id] = frame
                has_failed = False
            except ConnectionLost:
                has_failed = True
        if has_failed and len(asked) > 1:
            waiting = [each for each in asked if each not in found] + waiting
    return found


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
