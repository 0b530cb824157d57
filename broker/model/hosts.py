"""What a host's name or address says of where it is."""

import ipaddress
from collections.abc import Sequence

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def is_loopback(host: str) -> bool:
    """`host` is in lower case, with no port or brackets."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def is_among(host: str, networks: Sequence[Network]) -> bool:
    address = _address(host) if networks else None
    return address is not None and any(address in each for each in networks)


def client_behind(peer: str, forwarded_for: str, proxies: Sequence[Network]) -> str:
    """Each proxy adds whom it heard to X-Forwarded-For, and what stands before a stranger may be made up."""
    for hop in reversed(forwarded_for.split(",")):
        if not (is_among(peer, proxies) and (address := _address(hop))):
            break
        peer = str(address)
    return peer


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """It may have a port."""
    host = text.strip()
    if host.startswith("["):
        host = host[1:].partition("]")[0]
    elif host.count(":") == 1:
        host = host.partition(":")[0]
    try:
        address = ipaddress.ip_address(host.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
