"""Tells the hosts that only this machine can reach."""

import ipaddress


def is_loopback(host: str | None) -> bool:
    """No name is looked up, since the answer could change before the connection is made."""
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return (host or "").lower().removesuffix(".") == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified
