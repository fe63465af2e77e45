"""Copies a snapshot's files from machine 0's memory into another machine's, through the gate."""

import contextlib
import queue
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from onward.store.slots import Slot
from onward.supervisor.cluster.authentication import Channel, Credentials
from onward.supervisor.cluster.encoding import encode
from onward.supervisor.cluster.messages import ReadRequest

_PART = 4 << 20  # bytes
_CONNECTIONS = 4  # Each waits while a part is signed and checked, so one would leave the link idle.
_PATIENCE = 60.0  # seconds for one part, while all machines fetch at once


class Transfer:
    """Fetches files on threads, from its creation until `is_done`. `close` frees their memory."""

    def __init__(
        self, address: tuple[str, int], credentials: Credentials, sizes: Mapping[str, int]
    ) -> None:
        self._address, self._credentials = address, credentials
        self._slot = Slot()
        self._slot.resize(sizes)
        self._closed = threading.Event()
        self._parts: queue.SimpleQueue[ReadRequest | None] = queue.SimpleQueue()
        for name, size in sizes.items():
            for start in range(0, size, _PART):
                self._parts.put(ReadRequest(name, start, min(_PART, size - start)))
        count = min(_CONNECTIONS, self._parts.qsize())
        for _ in range(count):
            self._parts.put(None)
        self._connections: list[socket.socket] = []
        self._threads = ThreadPoolExecutor(_CONNECTIONS, "onward-transfer")
        self._fetches = [self._threads.submit(self._fetch) for _ in range(count)]

    @property
    def is_done(self) -> bool:
        return all(fetch.done() for fetch in self._fetches)

    def files(self) -> dict[str, Path]:
        """Return the copies by name. Raises an `OSError` unless all of them are whole."""
        for fetch in self._fetches:
            fetch.result()
        return self._slot.files

    def _fetch(self) -> None:
        with socket.create_connection(self._address, _PATIENCE) as connection:
            self._connections.append(connection)
            channel, files = Channel(connection, self._credentials), self._slot.files
            while not self._closed.is_set() and (part := self._parts.get()):
                data = channel.ask(encode(part).encode())
                if len(data) != part.size:
                    raise ConnectionError(f"Machine 0 no longer has {part.name}.")
                with files[part.name].open("r+b") as file:
                    file.seek(part.start)
                    file.write(data)

    def close(self) -> None:
        self._closed.set()
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._threads.shutdown()
        self._slot.resize({})
