"""JMS message selectors: conditions on a message's headers, in a subset of SQL-92."""

from broker.delivery.selector.parser import Selector, parse_selector

__all__ = ["Selector", "parse_selector"]
