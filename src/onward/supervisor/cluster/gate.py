"""Listens on machine 0's port, and lets through only the run's own machines and their workers."""

import asyncio
import contextlib
import os
import resource
import socket
import threading
import time
from asyncio import StreamReader, StreamWriter
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import replace
from pathlib import Path

from onward.supervisor.cluster.authentication import (
    CHALLENGE,
    HELLO,
    LENGTH,
    SIZE,
    Signer,
    check_proof,
    derive,
    write_secret,
)
from onward.supervisor.cluster.encoding import decode, encode
from onward.supervisor.cluster.messages import ReadRequest
from onward.supervisor.cluster.rendezvous import Participant, Rendezvous
from onward.supervisor.ranks import LOOPBACK

_PATIENCE = 20.0  # seconds for a connection to show whose it is
_MOST_UNKNOWN = 512  # connections that have not shown it yet
_WANTED_DESCRIPTORS = 1 << 14  # Each rank of each machine takes two.
_REFUSAL = b"onward: this port is for the machines of one run\n"


class _Machine:
    """An authenticated connection, and the questions that wait to be put to it."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.questions: dict[int, asyncio.Future[bool]] = {}  # by port: is that a worker's?

    def ask(self, port: int) -> asyncio.Future[bool]:
        return self.questions.setdefault(port, asyncio.get_running_loop().create_future())


class Gate:
    """Serves the port on a thread of its own. Two kinds of connection come to it.

    A supervisor begins with `HELLO`, proves the secret, and then has its requests answered by the
    round's `Rendezvous`, or reads the files in `offered`.

    A worker comes for PyTorch's `TCPStore`, whose client knows of no secret. So the gate asks the
    machines at that address, over their signed connections, whether one of their own processes has
    made this connection. Only then does it pass bytes between it and the store on loopback.

    All others are closed. They cannot use up the process's descriptors or keep a machine out: each
    has a deadline, and when there are too many the oldest goes.
    """

    def __init__(
        self, listener: socket.socket, store_port: int, say: Callable[[str], None]
    ) -> None:
        self.secret = os.urandom(SIZE)
        self.offered: Mapping[str, Path] = {}  # of the snapshot that this round goes on from
        self._store_port, self._say = store_port, say
        self._turned_away: str | None = None  # the address of the first that was
        self._has_told = False  # of that
        self._root: Path | None = None
        self._rendezvous: Rendezvous | None = None
        self._machines: set[_Machine] = set()
        self._connections: set[asyncio.Task[None]] = set()
        self._unknown: dict[asyncio.Task[None], None] = {}  # oldest first
        self._most_unknown = min(_allow_descriptors() // 8, _MOST_UNKNOWN)
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._accept, sock=listener, backlog=self._most_unknown)
        )
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="onward-gate", daemon=True
        )
        self._thread.start()

    def attend(self, root: Path) -> None:
        """Keep the secret in the run folder, and tell of the first stranger. Call this often."""
        if root != self._root and not write_secret(root, self.secret):
            self._say(
                f"the storage of {root} has no private files, so whoever can read that folder "
                "can join this run"
            )
        self._root = root
        if self._turned_away and not self._has_told:
            self._has_told = True
            self._say(
                f"turned away a connection from {self._turned_away}, which has not proved the "
                "secret in the run folder. If it is one of the run's machines, see its output."
            )

    def begin_round(self, rendezvous: Rendezvous) -> None:
        """Close all connections, by which the machines know that the last round is over."""
        self._run(self._change_to(rendezvous))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._server.close)
        self._run(self._change_to(None))
        self._run(self._loop.shutdown_default_executor())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, work: Coroutine[None, None, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    # On the gate's thread

    async def _change_to(self, rendezvous: Rendezvous | None) -> None:
        self._rendezvous, self.offered = rendezvous, {}
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader: StreamReader, writer: StreamWriter) -> None:
        peer = writer.get_extra_info("peername")
        if not (self._rendezvous and peer):
            writer.close()
            return
        if len(self._unknown) >= self._most_unknown:
            oldest = next(iter(self._unknown))
            del self._unknown[oldest]
            oldest.cancel()
        task = self._loop.create_task(self._serve(reader, writer, peer[:2], self._rendezvous))
        self._connections.add(task)
        self._unknown[task] = None

        def forget(task: asyncio.Task[None]) -> None:
            self._connections.discard(task)
            self._unknown.pop(task, None)
            writer.transport.abort()

        task.add_done_callback(forget)

    async def _serve(
        self,
        reader: StreamReader,
        writer: StreamWriter,
        peer: tuple[str, int],
        rendezvous: Rendezvous,
    ) -> None:
        with contextlib.suppress(OSError, EOFError):
            async with asyncio.timeout(_PATIENCE):
                opening = await reader.readexactly(len(HELLO))
                nonces = await self._authenticate(reader, writer) if opening == HELLO else None
                if not nonces and (opening == HELLO or not await self._is_a_workers(*peer)):
                    self._turned_away = self._turned_away or peer[0]
                    writer.write(_REFUSAL)
                    return
            if task := asyncio.current_task():
                self._unknown.pop(task, None)
            if nonces:
                await self._answer(reader, writer, _Machine(peer[0]), nonces, rendezvous)
            else:
                await self._pass_to_store(reader, writer, opening)

    async def _authenticate(self, reader: StreamReader, writer: StreamWriter) -> bytes | None:
        """Make the handshake. Return both nonces, or None if the secret is not proved."""
        nonce, root = os.urandom(SIZE), os.fsencode(self._root or "")
        try:
            nonces = await reader.readexactly(SIZE) + nonce
            writer.write(CHALLENGE.pack(nonce, derive(self.secret, "hash"), len(root)) + root)
            check_proof(await reader.readexactly(SIZE), derive(self.secret, "machine", nonces))
        except (OSError, EOFError):
            return None
        writer.write(derive(self.secret, "gate", nonces))
        return nonces

    async def _answer(
        self,
        reader: StreamReader,
        writer: StreamWriter,
        machine: _Machine,
        nonces: bytes,
        rendezvous: Rendezvous,
    ) -> None:
        """Answer a supervisor's requests, for as long as they come."""
        requests = Signer(derive(self.secret, "requests", nonces))
        replies = Signer(derive(self.secret, "replies", nonces))
        participant = Participant()
        try:
            while True:
                size = Signer.size_after(await reader.readexactly(LENGTH.size))
                request = decode(requests.check(await reader.readexactly(size)))
                if isinstance(request, ReadRequest):  # on a thread, so that heartbeats go on
                    writer.write(await asyncio.to_thread(self._read, request, replies))
                    await writer.drain()
                    continue
                self._machines.add(machine)
                for port, is_own in request.own_ports.items():
                    machine.questions.pop(port).set_result(is_own)
                reply = rendezvous.answer(participant, request, time.monotonic())
                reply = replace(reply, unknown_ports=list(machine.questions))
                writer.write(replies.sign(encode(reply).encode()))
                await writer.drain()
        finally:
            self._machines.discard(machine)
            rendezvous.leave(participant)

    def _read(self, request: ReadRequest, replies: Signer) -> bytes:
        """Return a signed part of an offered file. It is empty for any other name."""
        if not (path := self.offered.get(request.name)):
            return replies.sign(b"")
        with path.open("rb") as file:
            return replies.sign(os.pread(file.fileno(), request.size, request.start))

    async def _is_a_workers(self, address: str, port: int) -> bool:
        """Find out whether a connection from there was made by a process of one of the machines."""
        answers = {machine.ask(port) for machine in self._machines if machine.address == address}
        while answers:
            given, answers = await asyncio.wait(answers, return_when=asyncio.FIRST_COMPLETED)
            if any(answer.result() for answer in given):
                return True
        return False

    async def _pass_to_store(
        self, reader: StreamReader, writer: StreamWriter, opening: bytes
    ) -> None:
        from_store, to_store = await asyncio.open_connection(LOOPBACK, self._store_port)
        with contextlib.closing(to_store):
            to_store.write(opening)
            await asyncio.gather(_copy(reader, to_store), _copy(from_store, writer))


async def _copy(reader: StreamReader, writer: StreamWriter) -> None:
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


def _allow_descriptors() -> int:
    """Raise the limit on open files from the usual 1,024 if that is allowed, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= _WANTED_DESCRIPTORS:
        return _WANTED_DESCRIPTORS
    wanted = _WANTED_DESCRIPTORS
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    except (OSError, ValueError):
        return soft
    return wanted
