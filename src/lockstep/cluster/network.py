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
    family, kind, _, _, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM), key=lambda found: found[0])
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return probe.getsockname()[0], str(target[0])


def gloo_interface(own: Route, routes: Sequence[Route]) -> str | None:
    """The interface that gloo must be told to use, or None where its own choice is right.

    Gloo listens on the address of the host's name. Debian maps that name to 127.0.1.1, which no other host can reach.
    """
    remote = [leader for source, leader in routes if not is_loopback(source)]
    if not remote:
        return "lo" if sys.platform == "linux" else "lo0"
    if not _name_is_loopback():
        return None
    return _interface_with(remote[0] if is_loopback(own[0]) else own[0])


def listen(port: int, *, local: bool) -> socket.socket:
    """A listening socket, on loopback alone for a job on one host. Port 0 takes a free one."""
    if local:
        return socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN)


def is_own(host: str) -> bool:
    """Whether a name or address is this host's."""
    source, target = route_to(host)
    return source == target or is_loopback(target)


def answers(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=2).close()
    except OSError:
        return False
    return True


def refuses(host: str, port: int) -> bool:
    """Whether it is certain that nothing listens there. A slow or lost answer is not."""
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
