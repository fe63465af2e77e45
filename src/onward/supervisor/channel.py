"""The supervisor's end of a connection to a worker's process."""

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

_PATIENCE = 30  # seconds, for a process to take a message


class Channel:
    """A connection with a thread that reads it. `on_end` is called once nothing more can come."""

    def __init__(
        self,
        connection: Connection,
        handle: Callable[[Any], None],
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        self.connection = connection
        with socket.socket(fileno=os.dup(connection.fileno())) as end:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _PATIENCE, 0))
        self._reader = threading.Thread(target=self._read, args=(handle, on_end), daemon=True)
        self._reader.start()

    def _read(self, handle: Callable[[Any], None], on_end: Callable[[], None]) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                handle(self.connection.recv())
        on_end()

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # If the worker has died, its exit is on the way.
            self.connection.send(message)

    def hand_over(self, other: Connection) -> None:
        """Pass on one end of another connection, and close it here."""
        with other, contextlib.suppress(OSError):
            send_handle(self.connection, other.fileno(), 0)

    def hang_up(self) -> None:
        """End the connection, even if a stray process holds the other end."""
        end = socket.socket(fileno=os.dup(self.connection.fileno()))
        with end, contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Close after reading what has arrived."""
        self.hang_up()
        self._reader.join()
        self.connection.close()
