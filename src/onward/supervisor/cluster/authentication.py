"""Lets two machines prove to each other that they know the launch's secret, and sign what follows.

Machine 0 makes the secret and keeps it in the run folder, in a file that only its owner can read.
The secret itself never crosses the network:

    machine n -> HELLO, and a nonce
    machine 0 -> a nonce, a hash of the secret, and the run folder's path
    machine n -> an HMAC of both nonces
    machine 0 -> another HMAC of both

From then on each message has its length in front and an HMAC behind, which covers the nonces, its
direction and its number. So none can be forged or replayed; they are not encrypted. The standard
library's `multiprocessing.connection` signs no message, and `ssl` cannot make a certificate.
"""

import contextlib
import hmac
import itertools
import os
import socket
import stat
import struct
import tempfile
import time
from pathlib import Path

from onward.errors import OnwardError, UsageError
from onward.runs.paths import RunPaths

HELLO = b"onward/2"
SIZE = 32  # bytes of the secret, of a nonce and of an HMAC
CHALLENGE = struct.Struct(f"!{SIZE}s{SIZE}sH")  # nonce, hash, and the length of the path
LENGTH = struct.Struct("!I")
STORAGE_PATIENCE = 5.0  # seconds for shared storage to show what machine 0 has written
_STORAGE_PAUSE = 0.2
_LONGEST_MESSAGE = 1 << 28


class SecretUnreadable(UsageError):
    """This machine cannot read the secret, so it cannot even tell machine 0 of its trouble."""


def derive(secret: bytes, purpose: str, nonces: bytes = b"") -> bytes:
    """Return a value for one purpose, which takes the secret to compute and does not reveal it."""
    return hmac.digest(secret, f"{purpose}:".encode() + nonces, "sha256")


def write_secret(root: Path, secret: bytes) -> bool:
    """Put the secret into a run folder. Return whether the storage keeps it from other users."""
    path = RunPaths(root).secret
    try:
        path.unlink(missing_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(secret)
        return not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    except OSError as error:
        raise OnwardError(
            f"Cannot write {path}: {error.strerror}. The other machines need it to join."
        ) from None


def not_shared(root: Path, machine: int, holds_a_run: bool) -> str:
    """Say that a machine has something else at the path of machine 0's run folder."""
    found = "is another folder" if holds_a_run else "holds no run"
    return (
        f"{root} is machine 0's run folder, but {found} on machine {machine}. Put the "
        "run, with --dir or --root, on storage that all machines share under the same path."
    )


class Credentials:
    """Holds a machine's copy of the secret, and reads it anew when machine 0 has another."""

    def __init__(self, machine: int, secret: bytes = b"") -> None:
        self._machine, self.secret = machine, secret

    def find(self, root: Path, hashed: bytes) -> bytes:
        """Return the secret with this hash, from memory or from the folder that machine 0 names."""
        deadline = time.monotonic() + STORAGE_PATIENCE
        while not (self.secret and hmac.compare_digest(derive(self.secret, "hash"), hashed)):
            if time.monotonic() > deadline:
                raise SecretUnreadable(self._trouble(root))
            self.secret = _read_secret(root)
            if derive(self.secret, "hash") != hashed or not self.secret:
                time.sleep(_STORAGE_PAUSE)
        return self.secret

    def _trouble(self, root: Path) -> str:
        paths = RunPaths(root)
        if self.secret or not os.path.lexists(paths.secret):
            return not_shared(root, self._machine, os.path.exists(paths.record))
        return (
            f"Machine {self._machine} cannot use {paths.secret}: it has to be a file of this "
            "user's that nobody else may read. Run all machines as the same user."
        )


def _read_secret(root: Path) -> bytes:
    """Read a folder's secret, or return nothing.

    Whoever has named the folder is not yet known to be machine 0, so a file that another user
    could have written or read does not count.
    """
    with contextlib.suppress(OSError, ValueError):
        for folder in (root.parent, root):  # This makes NFS forget that a name did not exist.
            with contextlib.suppress(PermissionError):
                os.listdir(folder)
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(RunPaths(root).secret, flags), "rb") as file:
            if _is_private(os.fstat(file.fileno()), root):
                return file.read(SIZE)
    return b""


def _is_private(found: os.stat_result, folder: Path) -> bool:
    """Tell whether a file has the owner and mode of a private file of this user's."""
    if (found.st_uid, found.st_mode) == (os.geteuid(), stat.S_IFREG | 0o600):
        return True
    with tempfile.TemporaryFile(dir=folder) as file:  # Some mounts map users, or have fixed modes.
        own = os.fstat(file.fileno())
    return (found.st_uid, found.st_mode) == (own.st_uid, own.st_mode)


class Signer:
    """Signs or checks the messages that go one way over one connection, in their order."""

    def __init__(self, key: bytes) -> None:
        self._key, self._numbers = key, itertools.count()

    def _signature(self, message: bytes) -> bytes:
        return hmac.digest(self._key, next(self._numbers).to_bytes(8) + message, "sha256")

    def sign(self, message: bytes) -> bytes:
        """Return the bytes to send."""
        return LENGTH.pack(len(message)) + message + self._signature(message)

    @staticmethod
    def size_after(header: bytes) -> int:
        """Return how many bytes follow a message's first `LENGTH.size`."""
        length: int = LENGTH.unpack(header)[0]
        if length > _LONGEST_MESSAGE:
            raise ConnectionError("The message is too long.")
        return length + SIZE

    def check(self, signed: bytes) -> bytes:
        """Return the message in those bytes, or raise if it is not the other side's next."""
        message = signed[:-SIZE]
        check_proof(signed[-SIZE:], self._signature(message))
        return message


def check_proof(given: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(given, expected):
        raise ConnectionError("The other side has not proved the secret.")


class Channel:
    """A machine's end of a connection to machine 0's port. Any failure is an `OSError`."""

    def __init__(self, connection: socket.socket, credentials: Credentials) -> None:
        """Make the handshake."""
        self._connection = connection
        nonces = os.urandom(SIZE)
        connection.sendall(HELLO + nonces)
        nonce, hashed, length = CHALLENGE.unpack(self._read(CHALLENGE.size))
        secret = credentials.find(Path(os.fsdecode(self._read(length))), hashed)
        nonces += nonce
        connection.sendall(derive(secret, "machine", nonces))
        check_proof(self._read(SIZE), derive(secret, "gate", nonces))
        self._requests = Signer(derive(secret, "requests", nonces))
        self._replies = Signer(derive(secret, "replies", nonces))

    def ask(self, request: bytes) -> bytes:
        """Send a request, and return the reply."""
        self._connection.sendall(self._requests.sign(request))
        return self._replies.check(self._read(Signer.size_after(self._read(LENGTH.size))))

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (part := self._connection.recv(min(size - len(data), 1 << 20))):
                raise ConnectionError("Machine 0 has closed the connection.")
            data += part
        return bytes(data)
