"""Admits one launch at a time to a mirror, by conditional writes to one small object, the head.

The head names both the holder and the index. So the write that makes an upload count is the write
that proves the lease, and a launch that has lost the lease cannot make anything count.
"""

import contextlib
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from onward.errors import OnwardError, UsageError
from onward.format import FORMAT, MIRROR_HEAD, Header, MirrorKey
from onward.mirror.bucket import Bucket, Conflict, Unreachable, Version
from onward.mirror.index import Piece, turn_of

RENEW_EVERY = 5.0
LASTS = 40.0  # seconds after its last renewal
_POLL = 0.5


class LeaseLost(Exception):
    """Another launch has taken the mirror over. The message names it."""


@dataclass(frozen=True)
class Head:
    """Holds the content of the head. `format.MIRROR_HEAD` gives each key."""

    turn: int = 0  # how often the lease has been taken
    token: str = ""  # the holder's own; empty once it has let go
    host: str = ""
    pid: int = 0
    pid_space: str = ""  # within which `pid` names the holder
    writes: int = 0  # makes each version differ, as a store's tag may be a hash of the content
    indexes: list[Piece] = field(default_factory=list)  # the newest, and the one before

    @property
    def holder(self) -> str:
        return f"process {self.pid} on {self.host}"

    def render(self) -> bytes:
        return json.dumps({Header.FORMAT: FORMAT, **MIRROR_HEAD.dump(self)}).encode()


def parse_head(version: Version, url: str) -> Head:
    try:
        stored = dict(json.loads(version.content))
        if (found := stored.pop(Header.FORMAT)) > FORMAT:
            raise OnwardError(
                f"{url} has format {found}, and this Onward reads up to {FORMAT}. Upgrade Onward."
            )
        head = Head(**MIRROR_HEAD.load(stored))
        return replace(head, indexes=[Piece(*index) for index in head.indexes])
    except (ValueError, TypeError, KeyError):
        raise OnwardError(
            f"{url}/{MirrorKey.HEAD} is damaged, or is not Onward's. Give another URL."
        ) from None


def check_conditions(bucket: Bucket, url: str) -> float:
    """Make sure that the store takes writes and honours their conditions. Return its time."""
    key = f"{MirrorKey.TRIALS}/{secrets.token_hex(8)}"

    def is_taken(content: bytes, expected: str | None) -> bool:
        with contextlib.suppress(Conflict):
            bucket.swap(key, content, expected)
            return True
        return False

    bucket.sizes(MirrorKey.TRIALS)  # Some servers would make a misspelt bucket for a write.
    is_taken(b"first", None)
    if not (first := bucket.read(key)):
        raise Unreachable("what was written to it cannot be read back")
    is_sound = (
        not is_taken(b"created again", None)
        and is_taken(b"second", first.tag)
        and not is_taken(b"stale", first.tag)
    )
    bucket.delete([key])
    if not is_sound:
        raise UsageError(
            f"The server of {url} ignores the conditions of a write (If-Match, If-None-Match), so "
            "nothing would keep two machines from going on with one run. Use another server."
        )
    return first.modified


class Lease:
    """Holds the right to write to a mirror, from `take` until `release` or `LeaseLost`.

    The holder rewrites the head every few seconds. One that has not for `LASTS` seconds counts as
    dead, by the store's clock or by watching: the machines' clocks are never compared. Any thread
    may call `renew` and `commit`.
    """

    def __init__(self, bucket: Bucket, url: str) -> None:
        self._bucket, self._url = bucket, url
        self._writing = threading.Lock()
        self._tag: str | None = None
        self.head = Head()
        self.wipes = 0  # how often the head has been found deleted, perhaps with all the rest

    def take(self, say: Callable[[str], None], check: Callable[[], None]) -> None:
        """Take the lease, once it is free. `check` may raise to end the wait."""
        now = check_conditions(self._bucket, self._url)
        first = found = self._read()
        deadline = time.monotonic()
        if first and not _has_left(head := parse_head(first, self._url)):
            deadline += LASTS - max(now - first.modified, 0)
            if deadline > time.monotonic():
                say(f"{self._url} was held by {head.holder}; waiting to see whether that is alive")
        while found and not _has_left(head := parse_head(found, self._url)):
            if first and found.content != first.content:
                raise self._in_use(head)
            if time.monotonic() >= deadline:
                break
            check()
            time.sleep(_POLL)
            found = self._read()
        before = parse_head(found, self._url) if found else Head()
        self._tag = found.tag if found else None
        self.head = replace(
            before,
            turn=before.turn + 1,
            token=secrets.token_hex(8),
            host=socket.gethostname(),
            pid=os.getpid(),
            pid_space=_pid_space(),
        )
        try:
            self.renew()
        except LeaseLost as winner:
            raise self._in_use(winner) from None

    def _read(self) -> Version | None:
        """Read the head. A mirror that has lost only its head is not an empty one."""
        found = self._bucket.read(MirrorKey.HEAD)
        if not found and any(map(turn_of, self._bucket.sizes(MirrorKey.FILES))):
            found = self._bucket.read(MirrorKey.HEAD)  # Another launch may have just begun.
            if not found:
                raise OnwardError(
                    f"{self._url} holds the files of a run, but not its `{MirrorKey.HEAD}`. "
                    "Put that back, delete the rest, or give another URL."
                )
        return found

    def _in_use(self, holder: Head | LeaseLost) -> UsageError:
        name = holder.holder if isinstance(holder, Head) else holder
        return UsageError(
            f"The mirror {self._url} is in use by {name}. "
            "Wait for that launch, stop it, or give this run another --mirror."
        )

    def renew(self) -> None:
        with self._writing:
            if self.head.token:
                self._write(self.head)

    def commit(self, index: Piece) -> None:
        """Make an index, and with it all that it lists, the mirror's content."""
        with self._writing:
            self._write(replace(self.head, indexes=[index, *self.head.indexes[:1]]))

    def release(self) -> None:
        """Let the next launch begin without a wait."""
        with self._writing:
            self._write(replace(self.head, token=""))

    def _write(self, head: Head) -> None:
        if not self.head.token:
            raise LeaseLost("no launch")
        self.head = replace(self.head, writes=self.head.writes + 1)
        head = replace(head, writes=self.head.writes)
        try:
            self._tag = self._bucket.swap(MirrorKey.HEAD, head.render(), self._tag)
        except Conflict:
            self._tag = self._own_tag()
            try:
                self._tag = self._bucket.swap(MirrorKey.HEAD, head.render(), self._tag)
            except Conflict:
                raise Unreachable("its head keeps changing") from None
        self.head = head

    def _own_tag(self) -> str | None:
        """Find out why a write was refused: a write of our own may have lost its answer."""
        found = self._bucket.read(MirrorKey.HEAD)
        if not found:
            self.wipes += 1
            return None
        head = parse_head(found, self._url)
        if head.token != self.head.token:
            raise LeaseLost(head.holder)
        return found.tag


def _has_left(head: Head) -> bool:
    """Tell whether the holder has let go, or was a process of this machine that is gone."""
    if not head.token:
        return True
    if not head.pid_space or head.pid_space != _pid_space():
        return False
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(head.pid).status() == psutil.STATUS_ZOMBIE
    return True


def _pid_space() -> str:
    """Name this boot of this machine, and this container. Host names are not that distinct."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return ""
