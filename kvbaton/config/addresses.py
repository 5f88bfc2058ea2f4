"""Addresses of both families: how to write them, and how to listen on them."""

import errno
import ipaddress
import socket

from kvbaton.errors import StartupError

WILDCARDS = "0.0.0.0", "::"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def bind(host: str, port: int) -> socket.socket:
    """Bind without listening. That proves the port free, and keeps it for a server that reuses it.

    As in gRPC, `::` means every address of both families, or of IPv4 alone if the kernel has no IPv6.
    """
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        holder = socket.socket(family)
        try:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if family == socket.AF_INET6:
                holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            holder.bind(address)
        except OSError:
            holder.close()
            raise
    except OSError as error:
        if host == "::" and error.errno == errno.EAFNOSUPPORT:
            return bind("0.0.0.0", port)
        raise StartupError(f"cannot listen on {join_address(host, port)}: {error.strerror}") from None
    return holder
