"""Access to loader hosts: ZeroMQ CURVE keys, and the authenticator that checks them."""

import hmac
import ipaddress
import os
from dataclasses import dataclass, field
from pathlib import Path

import zmq
from zmq.utils import z85

from loader_workers.errors import StokerError

_SIDES = ("trainer", "loader")


def make_keys(folder: Path) -> bool:
    """Write a key pair for each side. Returns False, and changes nothing, if the folder has keys."""
    if any((folder / f"{side}.{kind}").exists() for side in _SIDES for kind in ("key", "key_secret")):
        return False
    folder.mkdir(parents=True, exist_ok=True)
    for side in _SIDES:
        public, secret = zmq.curve_keypair()
        with open(os.open(folder / f"{side}.key_secret", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(secret + b"\n")
        (folder / f"{side}.key").write_bytes(public + b"\n")
    return True


@dataclass(frozen=True)
class Keys:
    """One side's secret key, and the other side's public key."""

    secret: bytes = field(repr=False)
    peer: bytes = field(repr=False)

    @classmethod
    def read(cls, folder: Path, side: str) -> "Keys":
        other = _SIDES[1 - _SIDES.index(side)]
        return cls(_read(folder / f"{side}.key_secret"), _read(folder / f"{other}.key"))

    def secure_client(self, socket: zmq.Socket) -> None:
        socket.curve_secretkey = self.secret
        socket.curve_publickey = zmq.curve_public(self.secret)
        socket.curve_serverkey = self.peer

    def secure_server(self, socket: zmq.Socket) -> None:
        socket.zap_domain = b"stoker"
        socket.curve_secretkey = self.secret
        socket.curve_server = True

    def authenticator(self, context: zmq.Context) -> zmq.Socket:
        """Call `authenticate` whenever it is readable. CURVE alone would encrypt, but admit any client."""
        authenticator = context.socket(zmq.REP)
        authenticator.bind("inproc://zeromq.zap.01")
        return authenticator

    def authenticate(self, authenticator: zmq.Socket) -> bool:
        version, request, _, _, _, mechanism, *credentials = authenticator.recv_multipart()
        admitted = mechanism == b"CURVE" and hmac.compare_digest(credentials[0], z85.decode(self.peer))
        authenticator.send_multipart([version, request, b"200" if admitted else b"400", b"", b"", b""])
        return admitted


def require_keys(ip: str, address: str) -> None:
    """Refuse an address beyond loopback. For a side that has neither `--keys` nor `--insecure`."""
    if not ipaddress.ip_address(ip).is_loopback:
        raise StokerError(
            f"{address} is beyond loopback, so it needs keys: run `stoker keygen DIR` and give both sides "
            "--keys DIR; or, on a network that you trust, --insecure"
        )


def _read(path: Path) -> bytes:
    try:
        key = path.read_bytes().strip()
    except OSError as error:
        raise StokerError(f"{path}: {error.strerror}; `stoker keygen {path.parent}` makes the keys") from None
    if len(key) != 40 or not set(key) <= set(z85.Z85CHARS):
        raise StokerError(f"{path} is not a key; `stoker keygen DIR` makes them")
    return key
