"""What a host's name or address says of where it is."""

import ipaddress


def is_loopback(host: str) -> bool:
    """`host` is in lower case, with no port or brackets."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
