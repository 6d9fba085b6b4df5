"""What the HTTP clients share: which hosts are local, and the environment's network settings."""

import ipaddress
import os
import socket

from kvcache.errors import InvalidInputError

_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")


def is_loopback(host: str) -> bool:
    """Whether a connection to `host` stays on this machine, however the address is spelt."""
    if host.lower().removesuffix(".").rpartition(".")[2] == "localhost":
        return True
    try:
        found = socket.getaddrinfo(host.encode(), None, flags=socket.AI_NUMERICHOST)  # no lookup
    except OSError:
        return False
    address = ipaddress.ip_address(found[0][4][0])
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified  # servers print 0.0.0.0 as their URL


def proxy_variables() -> list[str]:
    """The names of those that are set."""
    return [
        name for name, value in os.environ.items() if value and name.upper() in _PROXY_VARIABLES
    ]


def proxy_note() -> str:
    """For the end of an error's message, since it may be the proxy that failed."""
    names = proxy_variables()
    return f" (with {' and '.join(names)} set)" if names else ""


def unusable_settings(error: Exception) -> InvalidInputError:
    """Name the variables because of which an HTTP client could not be made."""
    cause = str(error)
    if isinstance(error, OSError):
        files = "SSL_CERT_FILE", "SSLKEYLOGFILE"  # those that are opened at once
        names = [f"{name}={os.environ[name]}" for name in files if os.environ.get(name)]
    else:
        names = proxy_variables()
        if not isinstance(error, ImportError) and any("@" in os.environ[name] for name in names):
            cause = "it is not a URL of a known kind"  # the error may quote part of a password
    listed = " or ".join(names) or "the system's network settings"
    return InvalidInputError(f"{listed} cannot be used: {cause}")
