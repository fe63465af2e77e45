"""The agent: the process that hosts the `TCPStore` at which a supervisor's workers meet.

It imports torch once, and forks for each round. So each attempt has a fresh store, without which
its workers would find the addresses of an earlier one. The store listens on loopback alone, and
the agent reads nothing from it.

Over a round's connection, the supervisor sends `(host, port, listener)`, the last being the
descriptor of the listening socket. The agent answers once the store is there, and keeps it until
the connection closes.
"""

import contextlib
import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

import torch
from torch.distributed import TCPStore  # type: ignore[attr-defined]

_LIBUV_TAKES_A_SOCKET = torch.__version__ >= "2.8"


def main() -> None:
    """Begin a round for each socket that the supervisor sends, and end the one before."""
    supervisor, fork = Connection(int(sys.argv[1])), 0
    with contextlib.suppress(EOFError, OSError):
        while True:
            descriptor = recv_handle(supervisor)
            if fork:
                os.kill(fork, signal.SIGKILL)
                os.waitpid(fork, 0)
            if not (fork := os.fork()):
                _host_store(Connection(descriptor))
            os.close(descriptor)


def _host_store(supervisor: Connection) -> NoReturn:
    """Host one round's store, and then end this fork."""
    try:
        host, port, listener = supervisor.recv()
        store = TCPStore(
            host,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener,
            use_libuv=_LIBUV_TAKES_A_SOCKET,
        )
        supervisor.send(store.port)
        supervisor.poll(None)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)
