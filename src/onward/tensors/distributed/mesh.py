"""Unix sockets between every two ranks of one machine, for the short messages of each step.

Gloo passes a message through two more threads on each side, which takes ten times as long.
"""

import contextlib
import socket
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from torch.distributed import DistError

_RANK_SIZE = 4  # bytes


class Mesh:
    """One rank's connections to all the others."""

    def __init__(self, rank: int, peers: list[socket.socket]) -> None:
        self._rank, self._peers = rank, peers

    @classmethod
    def connect(
        cls, rank: int, exchange: Callable[[Any], list[Any]], timeout: float | None
    ) -> Self | None:
        """Connect all ranks, which call this together. None unless each can reach every other.

        Each listens in a folder that only its user can enter, and only until the others have come.
        """
        with contextlib.ExitStack() as listening, contextlib.ExitStack() as connections:
            path = None
            with contextlib.suppress(OSError):
                folder = listening.enter_context(tempfile.TemporaryDirectory(prefix="onward-"))
                listener = listening.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(str(Path(folder, "rank")))
                listener.listen()
                path = listener.getsockname()
            paths, earlier = exchange(path), []
            with contextlib.suppress(OSError):
                for theirs in paths[:rank] if all(paths) else ():
                    peer = connections.enter_context(socket.socket(socket.AF_UNIX))
                    peer.setblocking(False)  # Where too many are queueing, this raises.
                    peer.connect(theirs)
                    peer.sendall(rank.to_bytes(_RANK_SIZE))
                    earlier.append(peer)
            if not all(exchange(all(paths) and len(earlier) == rank)):
                return None
            later = [connections.enter_context(listener.accept()[0]) for _ in paths[rank + 1 :]]
            for peer in earlier + later:
                peer.settimeout(timeout)
            later.sort(key=lambda peer: bytes(_receive(peer, bytearray(_RANK_SIZE))))
            connections.pop_all()
        return cls(rank, earlier + later)

    def swap(self, data: bytes) -> list[memoryview]:
        """Send a few bytes to every rank, and return as many from each, in the ranks' order."""
        with _as_lost_rank():
            for peer in self._peers:
                peer.sendall(data)
            received = [_receive(peer, bytearray(len(data))) for peer in self._peers]
        received.insert(self._rank, memoryview(data))
        return received

    def broadcast(self, memory: memoryview, source: int) -> None:
        """Fill every rank's bytes with those of one."""
        with _as_lost_rank():
            if source != self._rank:
                _receive(self._peers[source - (source > self._rank)], memory)
                return
            for peer in self._peers:
                peer.sendall(memory)

    def close(self) -> None:
        for peer in self._peers:
            peer.close()


@contextlib.contextmanager
def _as_lost_rank() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DistError(f"Another rank does not answer: {error}") from None


def _receive(peer: socket.socket, room: bytearray | memoryview) -> memoryview:
    rest = whole = memoryview(room)
    while rest:
        if not (count := peer.recv_into(rest)):
            raise ConnectionResetError("it has closed its connection")
        rest = rest[count:]
    return whole
