"""The header that a name in a selector stands for."""

from collections.abc import Callable, Mapping

from broker.delivery.selector.values import to_boolean

Headers = Mapping[str, str]

# The STOMP header, and the value it has when absent.
_JMS_NAMES = {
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


def header_for(name: str) -> str:
    return "persistent" if name == "JMSDeliveryMode" else _JMS_NAMES.get(name, (name,))[0]


def header_reader(name: str) -> Callable[[Headers], str | None]:
    if name == "JMSDeliveryMode":
        return _delivery_mode
    header, default = _JMS_NAMES.get(name, (name, None))
    return lambda headers: headers.get(header, default)


def _delivery_mode(headers: Headers) -> str:
    return "PERSISTENT" if to_boolean(headers.get("persistent")) else "NON_PERSISTENT"
