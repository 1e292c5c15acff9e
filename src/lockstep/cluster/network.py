"""Addresses and interfaces of this host. This module does not import torch."""

import fcntl
import ipaddress
import socket
import struct
import sys
from collections.abc import Sequence

_SIOCGIFADDR = 0x8915
Route = tuple[str, str]
"""This host's address on the way to the leader, and the leader's address as this host sees it."""


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback


def route_to(host: str) -> Route:
    """Ask the kernel how it would reach a host. Nothing is sent."""
    addresses = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = min(addresses, key=lambda address: address[0])  # IPv4, if it has both
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return probe.getsockname()[0], str(target[0])


def gloo_interface(route: Route, routes: Sequence[Route]) -> str | None:
    """Return the interface that gloo must be told to use, or None where its default is right.

    Gloo listens on the address of the host's name. Debian maps that name to 127.0.1.1, which no other host can reach.
    `route` is this rank's, and `routes` are those of all ranks.
    """
    leader_addresses = [leader for source, leader in routes if not is_loopback(source)]
    if not leader_addresses:
        return "lo" if sys.platform == "linux" else "lo0"
    if not _name_is_loopback():
        return None
    source, _ = route
    # On the leader's host the route may be over loopback. The other hosts know the address that reaches it.
    return _interface_with(leader_addresses[0] if is_loopback(source) else source)


def listen(port: int, *, local: bool) -> socket.socket:
    """Return a listening socket, on loopback alone for a job on one host. Port 0 takes a free one."""
    if local:
        return socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)
    has_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    return socket.create_server(("", port), family=family, dualstack_ipv6=has_ipv6, backlog=socket.SOMAXCONN)


def is_this_host(host: str) -> bool:
    """Return whether a name or address is this host's."""
    source, target = route_to(host)
    return source == target or is_loopback(target)


def answers(host: str, port: int) -> bool:
    """Return whether something accepts a connection there."""
    try:
        socket.create_connection((host, port), timeout=2).close()
    except OSError:
        return False
    return True


def refuses(host: str, port: int) -> bool:
    """Return whether it is certain that nothing listens there. A slow or lost answer is not."""
    try:
        socket.create_connection((host, port), timeout=2).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _name_is_loopback() -> bool:
    try:
        return is_loopback(socket.gethostbyname(socket.gethostname()))
    except OSError:
        return True  # gloo falls back to loopback for a name that does not resolve


def _interface_with(address: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            try:
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
            except OSError:
                continue
            if socket.inet_ntoa(reply[20:24]) == address:
                return name
    return None
