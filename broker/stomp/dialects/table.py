"""Every destination form and header in the STOMP of ActiveMQ, RabbitMQ and Artemis, and Hoofbeat's own.

Each is honoured, or refused with what to use instead, or harmless to ignore. On a SEND, one that is ignored
is passed on to the consumer, as an application's own are. A test holds this against docs/headers.rst.
"""

from collections.abc import Mapping
from typing import NamedTuple

from broker.model.errors import ClientError


class Treatment(NamedTuple):
    """Says what the broker does with each header of one command, or with each form of destination."""

    honoured: str  # This and `ignored` are lists of names, with spaces between.
    ignored: str = ""
    refused: Mapping[str, str] = {}  # Each name has advice on what to use in its place.


_DECLARING = """
    x-max-length x-max-length-bytes x-overflow x-message-ttl x-expires x-max-priority x-dead-letter-exchange
    x-dead-letter-routing-key x-queue-type x-max-age auto-delete
"""
_OF_STORAGE = "x-stream-max-segment-size-bytes x-stream-filter-size-bytes"
_DURABLE = """
    activemq.subscriptionName activemq.subcriptionName durable-subscription-name durable-subscriber-name
    durable persistent x-queue-name
"""

TABLE = {
    "Destinations": Treatment(
        """
        /queue/ /topic/ /stream/ /temp-queue/ /temp-topic/ /remote-temp-queue/ /remote-temp-topic/ queue://
        topic:// temp-queue:// temp-topic:// /amq/queue/ /reply-queue/ /exchange/
        """
    ),
    "CONNECT": Treatment("accept-version host heart-beat login passcode client-id request-id"),
    "SEND": Treatment(
        f"""
        destination destination-type transaction content-length amq-msg-type persistent priority timestamp
        expires expiration reply-to user-id AMQ_SCHEDULED_DELAY AMQ_SCHEDULED_TIME AMQ_SCHEDULED_REPEAT
        AMQ_SCHEDULED_PERIOD AMQ_SCHEDULED_CRON x-delay _AMQ_SCHED_DELIVERY JMSXGroupID JMSXGroupSeq
        _AMQ_GROUP_ID _AMQ_GROUP_SEQUENCE JMSType JMSCorrelationID JMSReplyTo JMSPriority JMSExpiration
        JMSTimestamp JMSDeliveryMode ActiveMQ.Retain dedupe-id _AMQ_DUPL_ID replace-id _AMQ_LVQ_NAME
        replace-existing cancel-id receipt-message-id AMQ_SCHEDULER_ACTION ACTION_START_TIME ACTION_END_TIME
        broadcast {_DECLARING}
        """,
        f"""
        content-type content-encoding correlation-id type app-id amqp-message-id transformation durable
        exclusive x-queue-name x-stream-filter-value {_OF_STORAGE}
        """,
    ),
    "SUBSCRIBE": Treatment(
        f"""
        id destination subscription-type ack activemq.prefetchSize prefetch-count consumer-window-size
        selector activemq.selector activemq.redeliveryDelay activemq.maximumRedeliveries ack-timeout
        activemq.exclusive exclusive activemq.priority x-priority activemq.noLocal no-local
        activemq.retroactive browser activemq.browser since limit group offset x-stream-offset
        keep-backlog transformation {_DURABLE} {_DECLARING}
        """,
        f"""
        activemq.dispatchAsync activemq.maximumPendingMessageLimit activemq.optimizedAcknowledge
        activemq.noRangeAcks x-stream-filter x-stream-match-unfiltered {_OF_STORAGE}
        """,
        {"activemq.clientId": "give client-id on CONNECT"},
    ),
    "UNSUBSCRIBE": Treatment(f"id destination drain auto-delete {_DURABLE}"),
    "ACK": Treatment("id message-id subscription transaction", "content-length"),
    "NACK": Treatment(
        "id message-id subscription transaction requeue x-delay AMQ_SCHEDULED_DELAY", "content-length"
    ),
}


def check_supported(command: str, headers: Mapping[str, str]) -> None:
    """Raises ClientError if the frame has a header that is refused, unless its value is empty or false."""
    for name, advice in TABLE[command].refused.items():
        if headers.get(name, "").strip().lower() not in ("", "false"):
            raise ClientError(f"the header {name!r} is not supported; {advice}")
