"""The header that a name in a selector stands for."""

from collections.abc import Callable, Mapping

from broker.delivery.selector.values import to_boolean

Headers = Mapping[str, str]

# The STOMP header, and the value it has when absent.
_JMS_NAMES = {
    "AMQExpiration": ("expires", None),
    "AMQGroupID": ("JMSXGroupID", None),
    "AMQPriority": ("priority", None),
    "AMQTimestamp": ("timestamp", None),
    "JMSCorrelationID": ("correlation-id", None),
    "JMSDestination": ("destination", None),
    "JMSExpiration": ("expires", None),
    "JMSMessageID": ("message-id", None),
    "JMSPriority": ("priority", None),
    "JMSRedelivered": ("redelivered", "false"),
    "JMSReplyTo": ("reply-to", None),
    "JMSTimestamp": ("timestamp", None),
    "JMSType": ("type", None),
    "JMSXDeliveryCount": ("delivery-count", "1"),
}
_MODES = {"JMSDeliveryMode": "PERSISTENT", "AMQDurable": "DURABLE"}  # what each calls a persistent message


def header_for(name: str) -> str:
    return "persistent" if name in _MODES else _JMS_NAMES.get(name, (name,))[0]


def header_reader(name: str) -> Callable[[Headers], str | None]:
    if mode := _MODES.get(name):
        return lambda headers: mode if to_boolean(headers.get("persistent")) else f"NON_{mode}"
    header, default = _JMS_NAMES.get(name, (name, None))
    return lambda headers: headers.get(header, default)
