"""Parsing and resolving `tcp://HOST:PORT` addresses."""

import socket
from contextlib import suppress
from urllib.parse import urlsplit

from loader_workers.errors import StokerError


def split_address(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(address)
        if parts.scheme == "tcp" and parts.hostname and parts.port is not None and not parts.path:
            return parts.hostname, parts.port
    raise StokerError(f"{address!r} is not an address of the form tcp://HOST:PORT")


def resolve(host: str, port: int) -> list[str]:
    """Every endpoint behind a name; empty if the name does not resolve at the moment."""
    try:
        ips = dict.fromkeys(
            str(info[4][0]) for info in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        )
    except (socket.gaierror, UnicodeError):
        return []
    return [f"tcp://[{ip}]:{port}" if ":" in ip else f"tcp://{ip}:{port}" for ip in ips]
