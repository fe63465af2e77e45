"""Ports, addresses and network interfaces."""

import errno
import ipaddress
import socket

import psutil

from onward.errors import UsageError

LOOPBACK = "127.0.0.1"


def listen(host: str, port: int | None) -> socket.socket:
    """On the port that was asked for, or with none on any free one."""
    family, address = resolve(host)
    if _is_alias_of_loopback(host, address):
        family, address = socket.AF_INET, ""
    try:
        return socket.create_server((address, port or 0), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        if error.errno == errno.EADDRNOTAVAIL:
            raise UsageError(
                f"--host is {host}, which is no address of this machine, although it has "
                "--node-rank 0. Give machine 0's own address, and that number to it alone."
            ) from None
        reason = "it is taken" if error.errno == errno.EADDRINUSE else error.strerror
        raise UsageError(
            f"Cannot listen on port {port} of {host}: {reason}. Choose another --port."
        ) from None


def resolve(host: str) -> tuple[socket.AddressFamily, str]:
    """IPv4, if the host has both."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UsageError(
            f"--host is {host!r}, which this machine cannot look up. Give the name or the "
            "address of machine 0, with no port."
        ) from None
    return min((family, str(address[0])) for family, _, _, _, address in found)


def _is_alias_of_loopback(host: str, address: str) -> bool:
    """Debian gives a machine's own name a loopback address, where the others would not find it."""
    is_meant = host == address or host.partition(".")[0].lower() in ("localhost", "ip6-localhost")
    return not is_meant and ipaddress.ip_address(address).is_loopback


def interface_towards(address: str) -> str | None:
    """The interface that the kernel would use to reach an address. Nothing is sent."""
    family, address = resolve(address)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 9))
        except OSError:
            return None
        own = probe.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            return name
    return None
