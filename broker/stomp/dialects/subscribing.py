"""Reads the headers of SUBSCRIBE, UNSUBSCRIBE and NACK."""

import re
from urllib.parse import parse_qsl

from broker.config.settings import MOST_PREFETCH, Settings
from broker.delivery.consumer.options import AckMode, Durable, SubscriptionOptions
from broker.delivery.selector import parse_selector
from broker.model import jms_map
from broker.model.declaration import Terms
from broker.model.destination import EXCHANGES, Destination, Kind, virtual_topic_of
from broker.model.errors import ClientError, quoted
from broker.model.fate import Nack
from broker.model.pattern import Pattern
from broker.stomp.dialects.addresses import ONLY_FOR_STREAMS, Resolved, is_bare
from broker.stomp.dialects.declaring import limit, read_declaration
from broker.stomp.dialects.dialect import Dialect
from broker.stomp.dialects.sending import read_delay
from broker.stomp.dialects.table import check_supported
from broker.stomp.headers import Headers, first_of, flag, moment, number, optional
from frames import Frame

_ENTRY_ID = re.compile(r"(?:offset=)?([0-9]{1,19})(?:-([0-9]{1,19}))?")
_DURABLE_NAMES = (
    "activemq.subscriptionName",
    "activemq.subcriptionName",  # ActiveMQ accepts this misspelling, and clients send it.
    "durable-subscription-name",
    "durable-subscriber-name",
)
# These headers are left out of a frame that speaks two dialects, if RabbitMQ's is the one that loses.
_RABBITMQ_QUEUE = (
    *("x-queue-name", "durable", "persistent", "auto-delete", "exclusive"),
    *("x-dead-letter-exchange", "x-dead-letter-routing-key"),
)
_LEAST_ENTRY_TIME = 10**12  # A lower offset is an entry's number.


def in_one_dialect(frame: Frame, destinations: tuple[Destination, ...], dialect: Dialect) -> Headers:
    """Returns a frame's headers, with its destination's options, and without those of a losing dialect.

    Some clients name a RabbitMQ queue and give ActiveMQ's options too, for each broker to take its own. The
    two would contradict each other here, so the `dialect` setting decides which count.
    """
    headers = {**_destination_options(frame.headers.get("destination", "")), **frame.headers}
    others = [name for name in headers if name.startswith("activemq.")]
    if not (others and optional(headers, "x-queue-name")):
        return headers
    if dialect.is_rabbitmq:
        losers = [*_DURABLE_NAMES]
        if "prefetch-count" in headers:
            losers.append("activemq.prefetchSize")
    else:
        losers = [*_RABBITMQ_QUEUE]
        if not all(each.kind.is_topic for each in destinations):
            losers += _DURABLE_NAMES
    return {name: value for name, value in headers.items() if name not in losers}


def read_subscription(
    frame: Frame, source: Resolved, client_id: str, settings: Settings, dialect: Dialect
) -> SubscriptionOptions:
    """Returns what a SUBSCRIBE asks for. Raises ClientError."""
    destinations, longest = source.destinations, settings.max_name_length
    headers = in_one_dialect(frame, destinations, dialect)
    check_supported("SUBSCRIBE", headers)
    named = Destination(Kind.QUEUE, optional(headers, "x-queue-name") or "")
    if (virtual_topic_of(named),) == destinations:  # That queue collects the topic by its very name.
        destinations = (named,)
    selector = first_of(headers, "selector", "activemq.selector") or ""
    browser = flag(headers, "browser") or flag(headers, "activemq.browser")
    if browser and not all(destination.kind.is_stored for destination in destinations):
        raise ClientError("only a queue can be browsed")
    is_said_to_be_a_queue = not is_bare(headers["destination"]) or "subscription-type" in headers
    if dialect.is_artemis and is_said_to_be_a_queue and all(each.kind is Kind.QUEUE for each in destinations):
        durable = None  # Artemis takes no notice of a durable subscription's name on an anycast queue.
    else:
        durable = _durable_for(destinations, headers, client_id, longest)
    is_private = flag(headers, "exclusive")
    if durable:
        auto_delete = durable.shared and not _is_lasting(headers)
    else:
        auto_delete = flag(headers, "auto-delete", default=is_private)
    own = Terms(ttl_ms=limit(headers, "x-message-ttl"), auto_delete=auto_delete, exclusive=is_private)
    declaration = read_declaration(headers, source._replace(destinations=destinations), longest, own)
    group = _stream_group(headers, destinations, settings)
    if group and selector:
        raise ClientError("a group gets every message of its stream, so it cannot have a selector")
    if source.durable:
        if selector or browser:
            raise ClientError("a durable subscription that is read by its name takes no selector or browser")
        # With no destinations, it leaves the subscription's bindings and terms as they are.
        destinations, durable, declaration = (), source.durable, None
    return SubscriptionOptions(
        destinations=destinations,
        ack=_ack_mode(headers),
        prefetch=_prefetch(headers, settings.prefetch),
        prefetch_size=_prefetch_size(headers),
        redelivery_delay_ms=number(headers, "activemq.redeliveryDelay"),
        max_redeliveries=number(headers, "activemq.maximumRedeliveries", least=-1),
        selector_text=selector,
        selector=parse_selector(selector) if selector else None,
        exclusive=is_private or flag(headers, "activemq.exclusive"),
        priority=_consumer_priority(headers),
        no_local=flag(headers, "activemq.noLocal") or flag(headers, "no-local"),
        retroactive=flag(headers, "activemq.retroactive"),
        durable=durable,
        keeps_backlog=flag(headers, "keep-backlog"),
        ack_timeout_ms=number(headers, "ack-timeout"),
        declaration=declaration,
        group=group,
        after=_entry_before(headers),
        browser=browser,
        since=(moment(headers, "since") or 0) if browser else 0,
        limit=number(headers, "limit") if browser else None,
    )


def read_durable(headers: Headers, client_id: str) -> Durable | None:
    """Returns the durable subscription that a SUBSCRIBE or UNSUBSCRIBE names, in either dialect."""
    name = first_of(headers, *_DURABLE_NAMES)
    if name and client_id:
        return Durable.of_client(client_id, name)
    if shared_name := optional(headers, "x-queue-name"):
        return Durable.named(shared_name, is_transient=not _is_lasting(headers))
    if _is_lasting(headers):
        return Durable.of_topic(optional(headers, "destination") or "", optional(headers, "id") or "")
    if name:
        raise ClientError("a durable subscription needs a client-id on CONNECT")
    return None


def _is_lasting(headers: Headers) -> bool:
    """Whether RabbitMQ's headers ask for a queue that outlives its consumers.

    A named queue that is not auto-delete lasts even without `durable`, since nothing here is lost at a
    restart.
    """
    is_durable = says_durable(headers) or bool(optional(headers, "x-queue-name"))
    return is_durable and not (flag(headers, "auto-delete", True) or flag(headers, "exclusive"))


def says_durable(headers: Headers) -> bool:
    return flag(headers, "durable") or flag(headers, "persistent")


def wants_json_maps(subscribe: Frame) -> bool:
    return (optional(subscribe.headers, "transformation") or "").lower() in (jms_map.JSON, "jms-json")


def read_nack(nack: Frame, dialect: Dialect) -> Nack:
    return Nack(flag(nack.headers, "requeue", default=True), read_delay(nack.headers), dialect.is_rabbitmq)


def wants_drain(unsubscribe: Frame) -> bool:
    return flag(unsubscribe.headers, "drain")


def _durable_for(
    destinations: tuple[Destination, ...], headers: Headers, client_id: str, longest: int
) -> Durable | None:
    """Returns the durable subscription that a SUBSCRIBE to these destinations asks for, if any."""
    if not all(destination.kind in (Kind.TOPIC, Kind.ADVISORY, *EXCHANGES) for destination in destinations):
        # A client that speaks both dialects at once sends these for queues too, which are durable anyway.
        if first_of(headers, *_DURABLE_NAMES) and "durable" not in headers:
            raise ClientError(
                "a durable subscription needs a topic; a queue is durable already, and a name with no prefix"
                " is a queue's unless multicast_addresses has it"
            )
        return None
    if len(first_of(headers, *_DURABLE_NAMES, "x-queue-name") or "") > longest:
        raise ClientError(f"the durable subscription's name is over {longest} characters (max_name_length)")
    durable = read_durable(headers, client_id)
    # All such subscribers to a topic would be taken for one, and each would get only some of its messages.
    if durable and durable.shared and "id" not in headers and not optional(headers, "x-queue-name"):
        raise ClientError("a durable subscription needs the header 'id' or 'x-queue-name', which names it")
    return durable


def _stream_group(headers: Headers, destinations: tuple[Destination, ...], settings: Settings) -> str:
    """Returns the name of the stream's group to join, or "". It refuses what does not go with a stream."""
    streams = [destination for destination in destinations if destination.kind is Kind.STREAM]
    if len(streams) < len(destinations) and first_of(headers, "group", "offset", "x-stream-offset"):
        raise ClientError(ONLY_FOR_STREAMS["offset"])
    if not all(Pattern(stream).is_literal for stream in streams):
        raise ClientError("a stream is subscribed to by its name, not by a wildcard")
    group = optional(headers, "group") or ""
    if len(group) > settings.max_name_length or not group.isprintable():
        raise ClientError(f"group must be printable, and at most {settings.max_name_length} characters")
    return group


def _entry_before(headers: Headers) -> str:
    """Returns where to begin in a stream: "next", "last", or the id or number after which to read.

    An offset names the first entry that is wanted, so the result lies just before it.
    """
    name = "offset" if optional(headers, "offset") else "x-stream-offset"
    text = (optional(headers, name) or "next").lower()
    if text in ("next", "last"):
        return text
    if match := _ENTRY_ID.fullmatch("0" if text == "first" else text):
        if text.startswith("offset=") and not match[2] and 0 < int(match[1]) < _LEAST_ENTRY_TIME:
            return match[1]
        time, sequence = int(match[1]), int(match[2] or 0)
    elif text.startswith("timestamp="):  # This is RabbitMQ's form, which counts seconds.
        time, sequence = 1000 * (number({name: text.removeprefix("timestamp=")}, name) or 0), 0
    else:
        try:
            time, sequence = moment(headers, name) or 0, 0
        except ClientError:
            raise ClientError(
                f"{name} must be first, last, next, an entry id or an ISO time, not {quoted(text)}"
            ) from None
    if sequence:
        return f"{time}-{sequence - 1}"
    return f"{time - 1}-{2**64 - 1}" if time else "0-0"


def _destination_options(destination: str) -> Headers:
    """Returns the headers that a destination's options stand for: `?consumer.x=y` means `activemq.x:y`."""
    pairs = parse_qsl(destination.strip().partition("?")[2])
    return {name.replace("consumer.", "activemq.", 1): value for name, value in pairs if "consumer." in name}


def _ack_mode(headers: Headers) -> AckMode:
    text = optional(headers, "ack") or AckMode.AUTO
    try:
        return AckMode(text.lower())
    except ValueError:
        raise ClientError(f"ack must be auto, client or client-individual, not {quoted(text)}") from None


def _prefetch(headers: Headers, default: int) -> int:
    if (size := number(headers, "activemq.prefetchSize")) is not None:
        return min(size or 1, MOST_PREFETCH)  # 0 asks ActiveMQ for polling, which STOMP cannot do.
    if (count := number(headers, "prefetch-count")) is not None:
        return min(count or MOST_PREFETCH, MOST_PREFETCH)  # 0 asks RabbitMQ for no limit.
    return default


def _prefetch_size(headers: Headers) -> int | None:
    """Reads Artemis's `consumer-window-size` as bytes, or returns None if it sets no limit.

    To Artemis, 0 is one message at a time, and -1 is no limit.
    """
    size = number(headers, "consumer-window-size", least=-1)
    return None if size is None or size < 0 else max(1, size)


def _consumer_priority(headers: Headers) -> int:
    name = "activemq.priority" if "activemq.priority" in headers else "x-priority"
    return min(number(headers, name, least=-(2**31)) or 0, 2**31)
