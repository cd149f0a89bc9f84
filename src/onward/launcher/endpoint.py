"""The address of a job's rendezvous."""

import ipaddress
import os
import sys
from dataclasses import dataclass

from onward.errors import InputError

_DEFAULT_PORT = 29400  # torchrun's


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Endpoint":
        host, port = text, str(_DEFAULT_PORT)
        if ":" in text.rpartition("]")[2]:  # the colons of an IPv6 address stand within brackets
            host, _, port = text.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 2**16:
            raise InputError(f"rdzv_endpoint: {text} is not a host and port.", "Write it like node01:29400.")
        return cls(host.strip("[]"), int(port))

    @property
    def is_loopback(self) -> bool:
        """By its spelling: many machines resolve their own public name to a loopback address."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def loopback_variables(endpoint: Endpoint) -> dict[str, str]:
    """Ranks with a rendezvous on loopback have no need to listen on the network."""
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if endpoint.is_loopback else ()
    return {name: os.environ.get(name, "lo0" if sys.platform == "darwin" else "lo") for name in names}
