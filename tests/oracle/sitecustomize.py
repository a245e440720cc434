"""Keeps stock Salt off the network in tests: its core grains resolve the host's name."""

import ipaddress
import socket

_getaddrinfo = socket.getaddrinfo


def _numeric_only(host, *args, **kwargs):
    try:
        ipaddress.ip_address(host)
    except ValueError:
        raise socket.gaierror(socket.EAI_NONAME, "tests resolve no names") from None
    return _getaddrinfo(host, *args, **kwargs)


def _no_reverse_lookup(_address):
    raise socket.herror(1, "tests resolve no names")


socket.getaddrinfo = _numeric_only
socket.gethostbyaddr = _no_reverse_lookup
