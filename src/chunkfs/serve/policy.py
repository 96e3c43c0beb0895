"""Who may read the tree. Every user of the machine can reach a loopback port, and so can any page that they visit."""

import functools
import ipaddress
import os
import re
import secrets
import socket
import struct
import sys
from collections.abc import Iterable
from typing import Any

from chunkfs.core.errors import OptionError

NEUROGLANCER = "https://neuroglancer-demo.appspot.com"

Address = tuple[Any, ...]  # as a socket gives it: the host, the port, and more for IPv6

_HOST = r"(\[[0-9a-f:.]+\]|[a-z0-9_.-]+)(?::([0-9]{1,5}))?"
_ORIGIN = rf"([a-z][a-z0-9+.-]*)://{_HOST}"
_DEFAULT_PORTS = {"http": "80", "https": "443"}

# Linux's sock_diag(7): a netlink header with an inet_diag_req_v2, and the fields that we need of its answer.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_QUESTION = struct.Struct("=IHH8x BB2xi HH16s16s4xq")
_ANSWER = struct.Struct("=4xH10x 6xH56xII")


class Policy:
    """`origins` and `hosts` are admitted besides the defaults. `is_public` says that other machines can connect."""

    def __init__(self, origins: Iterable[str] = (), hosts: Iterable[str] = (), *, is_public: bool = False) -> None:
        self._origins = {NEUROGLANCER, *map(_parse_origin, origins)}
        self._hosts = set(map(_parse_host, hosts))
        self._is_public = is_public
        self._only_user: int | None = None
        self.root = "/"  # the path of the tree in an address

    def keep_others_out(self, listener: socket.socket) -> None:
        """Admit only our own user: by each connection's owner where the system tells it, or else by a secret."""
        if owner_of(listener.getsockname(), None) == os.geteuid():
            self._only_user = os.geteuid()
        else:
            self.root = f"/{secrets.token_hex(16)}/"

    def admits_connection(self, peer: Address, own: Address) -> bool:
        return self._only_user is None or owner_of(peer, own) == self._only_user

    def within_root(self, target: bytes) -> bytes | None:
        """A request's path from the root's final slash on. None if it lacks the secret."""
        if self.root == "/":
            return target
        length = len(self.root)
        return target[length - 1 :] if secrets.compare_digest(target[:length], self.root.encode()) else None

    def admits_host(self, header: str) -> bool:
        """A page can point its own name at this machine, and then needs no CORS. It cannot do so with an address."""
        name = _host_name(header)
        if name is None:
            return False
        return name in self._hosts or _is_loopback(name) or (self._is_public and _address(name) is not None)

    def admits_origin(self, header: str, host: str = "") -> bool:
        """Our own pages have the origin of the request's `host`, which `admits_host` judges."""
        if header in self._origins or "*" in self._origins or header in (f"http://{host}", f"https://{host}"):
            return True
        match = re.fullmatch(_ORIGIN, header)
        return match is not None and match[1] in _DEFAULT_PORTS and _is_loopback(match[2])


def owner_of(local: Address, remote: Address | None) -> int | None:
    """The user of this machine's TCP socket with these ends, or with no `remote` of the one that listens there.

    None if there is no such socket, or the system does not tell. /proc/net/tcp says the same, but only of all at once.
    """
    if sys.platform != "linux":
        return None
    family = socket.AF_INET6 if ":" in local[0] else socket.AF_INET
    ports = socket.htons(local[1]), socket.htons(remote[1] if remote else 0)
    hosts = socket.inet_pton(family, local[0]), socket.inet_pton(family, remote[0]) if remote else b""
    header, any_state, any_cookie = (_QUESTION.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST), -1, -1
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_QUESTION.pack(*header, family, socket.IPPROTO_TCP, any_state, *ports, *hosts, any_cookie))
            kind, remote_port, user, inode = _ANSWER.unpack_from(kernel.recv(4096, socket.MSG_DONTWAIT))
    except (OSError, struct.error):
        return None
    # For a connection that has ended, Linux gives a listener on the same port, or a remnant of root's with no inode.
    return user if kind == _SOCK_DIAG_BY_FAMILY and remote_port == ports[1] and inode else None


def _parse_origin(text: str) -> str:
    """An origin as a browser would send it. People paste a viewer's whole address, so a path is dropped."""
    if text == "*":
        return text
    match = re.fullmatch(rf"{_ORIGIN}(?:[/?#].*)?", text.lower())
    if match is None:
        raise OptionError(f"--allow-origin must be like https://viewer.example.org, or * for any page, not {text!r}")
    scheme, name, port = match.groups()
    return f"{scheme}://{name}" if port in (None, _DEFAULT_PORTS.get(scheme)) else f"{scheme}://{name}:{port}"


def _parse_host(text: str) -> str:
    name = _host_name(text)
    if name is None:
        raise OptionError(f"--allow-host must be a name such as data.example.org, not {text!r}")
    return name


@functools.lru_cache(8)  # every request has one
def _host_name(text: str) -> str | None:
    """The host without its port, which a tunnel may change."""
    match = re.fullmatch(_HOST, text.lower())
    return match[1].removesuffix(".") if match else None


def _is_loopback(name: str) -> bool:
    if name in ("127.0.0.1", "localhost") or name.endswith(".localhost"):
        return True
    address = _address(name)
    return address is not None and address.is_loopback


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return None
