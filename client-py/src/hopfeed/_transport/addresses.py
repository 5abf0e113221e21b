"""The URIs that a user gives, and the addresses that they stand for."""

import ipaddress
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from .._base.errors import ArgumentError

_DEFAULT_PORT = 8815
_IS_TLS = {"grpc": False, "grpc+tcp": False, "grpc+tls": True}


@dataclass(frozen=True)
class Location:
    host: str
    port: int
    is_tls: bool

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def uri(self) -> str:
        return f"{'grpc+tls' if self.is_tls else 'grpc'}://{self.authority}"

    @property
    def is_name(self) -> bool:
        try:
            ipaddress.ip_address(self.host)
        except ValueError:
            return True
        return False

    def addresses(self) -> list["Location"]:
        """Sorted, so that all ranks agree on the first. Raises `OSError` for an unknown name."""
        if not self.is_name:
            return [self]
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        hosts = sorted({str(each[-1][0]) for each in found}, key=lambda host: (":" in host, host))
        return [Location(host, self.port, self.is_tls) for host in hosts]


def _location(uri: str) -> Location:
    try:
        parts = urlsplit(uri if "://" in uri else f"grpc://{uri}")
        is_bare = parts.path in ("", "/") and not parts.fragment
        if parts.scheme in _IS_TLS and parts.hostname and is_bare and parts.port != 0:
            host = parts.hostname.encode("idna").decode()
            return Location(host, parts.port or _DEFAULT_PORT, _IS_TLS[parts.scheme])
    except ValueError:
        pass
    raise ArgumentError(
        f"{uri!r} is not of the form grpc://HOST:PORT or grpc+tls://HOST:PORT; for a store's "
        "folder, use hopfeed.serve"
    )


def parse_uris(given: str | Sequence[str]) -> list[Location]:
    text = ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    # Not quoted, since it may hold a password.
    if "@" in text or "?" in text:
        raise ArgumentError("a URI holds only a host and a port; pass a secret as token")
    locations = list(dict.fromkeys(_location(uri.strip()) for uri in text.split(",")))
    if len({each.is_tls for each in locations}) > 1:
        raise ArgumentError("some of the URIs have TLS and some do not; make all grpc+tls://")
    return locations
