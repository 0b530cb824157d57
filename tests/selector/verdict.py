"""All three truth values of a selector, seen through an interface that shows only two."""

from broker.delivery.selector import parse_selector


def verdict(selector, headers):
    """True, False, or None for UNKNOWN."""
    holds, fails = parse_selector(selector)(headers), parse_selector(f"NOT ({selector})")(headers)
    return {(True, False): True, (False, True): False, (False, False): None}[holds, fails]
