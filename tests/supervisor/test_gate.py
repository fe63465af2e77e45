"""Machine 0's port, with real sockets on loopback and a server that stands for the store."""

import contextlib
import os
import pickle
import socket
import socketserver
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from onward.config.settings import Settings
from onward.config.tree import Config
from onward.protocol.messages import ResumePoint, RunInfo
from onward.protocol.status import Phase
from onward.runs.paths import RunPaths
from onward.supervisor.cluster import authentication, gate
from onward.supervisor.cluster.authentication import (
    CHALLENGE,
    HELLO,
    SIZE,
    Channel,
    Credentials,
    SecretUnreadable,
    Signer,
    derive,
    write_secret,
)
from onward.supervisor.cluster.encoding import decode, encode
from onward.supervisor.cluster.messages import MemberState, NodeInfo, Request
from onward.supervisor.cluster.rendezvous import Participant, Rendezvous
from onward.supervisor.cluster.round import Round
from onward.supervisor.cluster.transfer import Transfer
from onward.supervisor.failures import AttemptOutcome, Failure, FailureKind
from onward.supervisor.ranks import LOOPBACK, listen
from tests.faults.harness import wait_for


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(100):
            self.server.received.append(data)
            self.request.sendall(data)


class Site:
    def __init__(self, root, stack):
        self.root, self.said, self._stack = root, [], stack
        self.store = stack.enter_context(socketserver.ThreadingTCPServer((LOOPBACK, 0), Echo))
        self.store.received, self.store.daemon_threads = [], True
        threading.Thread(target=self.store.serve_forever, args=[0.01]).start()
        stack.callback(self.store.shutdown)
        listener = listen(LOOPBACK, None)
        self.port = listener.getsockname()[1]
        self.gate = gate.Gate(listener, self.store.server_address[1], self.said.append)
        stack.callback(self.gate.close)
        self.gate.attend(root)
        self.gate.begin_round(Rendezvous((2, 2), 0))

    def connect(self):
        return self._stack.enter_context(socket.create_connection((LOOPBACK, self.port), 60))

    def machine(self, number):
        round_ = Round(LOOPBACK, self.port, Credentials(number), MemberState(number))
        self._stack.callback(round_.close)
        round_.post_as(str(number))
        round_.subscribe([str(1 - number)])
        round_.join(NodeInfo(number, 1, LOOPBACK))
        return round_


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(gate, "_MOST_UNKNOWN", 16)
    with contextlib.ExitStack() as stack:
        yield Site(tmp_path, stack)


def test_a_machine_fetches_the_offered_files_and_no_others(site, tmp_path):
    contents = {"large": os.urandom((9 << 20) + 1), "small": b"state"}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    site.gate.offered = {name: tmp_path / name for name in contents}

    def fetch(sizes):
        with contextlib.closing(Transfer((LOOPBACK, site.port), Credentials(1), sizes)) as transfer:
            wait_for(lambda: transfer.is_done)
            return {name: path.read_bytes() for name, path in transfer.files().items()}

    assert fetch({name: len(content) for name, content in contents.items()}) == contents
    with pytest.raises(ConnectionError, match="no longer has"):
        fetch({"small": 6})
    site.gate.begin_round(Rendezvous((2, 2), 0))
    with pytest.raises(ConnectionError, match="no longer has small"):
        fetch({"small": 5})


def rest_of(connection):
    """All that comes until the other side closes."""
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while part := connection.recv(1000):
            data += part
    return data


def test_strangers_read_nothing_reach_no_store_and_hold_nobody_up(site):
    idle = [site.connect() for _ in range(40)]
    first, second = site.machine(0), site.machine(1)
    first.post(refusal="confidential")
    wait_for(lambda: second.members and second.received.get("0", second.own_state).refusal)
    assert rest_of(idle[0]) == b"", "the oldest has made room"

    request = encode(Request(follows=["0"])).encode()
    for sent in [
        b"GET / HTTP/1.1\r\n\r\n",
        pickle.dumps(Request(follows=["0"])),
        b"\xff" * 5000,
        HELLO + os.urandom(2 * SIZE) + Signer(b"guess").sign(request),
    ]:
        (stranger := site.connect()).sendall(sent)
        answer = rest_of(stranger)
        assert b"confidential" not in answer and site.gate.secret not in answer

    assert not site.store.received
    assert not first.is_lost and not second.is_lost
    for _ in range(2):
        site.gate.attend(site.root)
    assert [line.partition(",")[0] for line in site.said] == [
        "turned away a connection from 127.0.0.1"
    ]
    assert RunPaths(site.root).secret.stat().st_mode & 0o777 == 0o600

    site.gate.begin_round(Rendezvous((2, 2), 0))
    wait_for(lambda: first.is_lost and second.is_lost)


def test_a_process_of_a_machine_reaches_the_store(site):
    assert site.machine(0).flush(60)
    worker = f"""if True:
        import socket
        connection = socket.create_connection(("127.0.0.1", {site.port}))
        connection.sendall(b"from a worker")
        assert connection.makefile("rb").read(13) == b"from a worker"
    """
    subprocess.run([sys.executable, "-c", worker], check=True, timeout=60)


def test_a_recorded_handshake_or_message_is_of_no_use(site):
    class Recorder:
        def __init__(self):
            self.connection, self.sent = site.connect(), []
            self.recv = self.connection.recv

        def sendall(self, data):
            self.sent.append(data)
            self.connection.sendall(data)

    recorder = Recorder()
    assert decode(Channel(recorder, Credentials(1)).ask(encode(Request()).encode())).news == {}

    recorder.connection.sendall(recorder.sent[-1])
    assert rest_of(recorder.connection) == b""
    (stranger := site.connect()).sendall(b"".join(recorder.sent))
    assert b"Reply" not in rest_of(stranger)


def test_a_machine_believes_only_a_private_secret_and_a_gate_that_knows_it(tmp_path, monkeypatch):
    monkeypatch.setattr(authentication, "STORAGE_PATIENCE", 0.1)
    secret, path = os.urandom(SIZE), RunPaths(tmp_path).secret
    hashed, root = derive(secret, "hash"), os.fsencode(tmp_path)
    with pytest.raises(SecretUnreadable, match="holds no run on machine 1"):
        Credentials(1).find(tmp_path, derive(b"", "hash"))

    assert write_secret(tmp_path, secret)
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(ConnectionError, match="not proved"):
        theirs.sendall(CHALLENGE.pack(bytes(SIZE), hashed, len(root)) + root + bytes(SIZE))
        Channel(ours, Credentials(1))

    path.chmod(0o644)
    with pytest.raises(SecretUnreadable, match="nobody else may read"):
        Credentials(1).find(tmp_path, hashed)


def test_a_range_waits_for_the_last_call_and_a_latecomer_for_the_next_round():
    rendezvous, machines = Rendezvous((2, 4), last_call=4), [Participant() for _ in range(4)]

    def members_at(now, *numbers):
        requests = [(machines[n], Request(node=NodeInfo(n, 1, ""))) for n in numbers]
        reply = [rendezvous.answer(*request, now) for request in requests][-1]
        return reply.members and [node.machine for node in reply.members], reply.waiting

    assert members_at(0, 1, 2) == members_at(9, 1, 2) == (None, 0), "machine 0 is not there"
    assert members_at(10, 0, 1, 2) == members_at(12, 0, 1) == (None, 0)
    assert members_at(14, 1, 0) == ([0, 1], 0), "machine 2 has fallen silent"
    assert members_at(15, 3) == (None, 1)
    rendezvous.leave(machines[3])
    assert members_at(15, 0) == ([0, 1], 0)


def test_messages_keep_their_types_and_make_nothing_else():
    settings = Settings.of({"best": "loss:min", "hang_timeout": "off", "gpus": "0,1"})
    config = Config({1: [Path("a"), {"b": ("\udc80", None)}], "list": 0.5})
    failure = Failure("bug", 3, (3, (Phase.STEP, True)), FailureKind.HANG)
    message = (
        RunInfo(Path("run"), settings, config, 1, 2),
        ResumePoint(None),
        MemberState(1, outcome=AttemptOutcome(failure=failure)),
        frozenset({0}),
    )
    assert repr(decode(encode(message))) == repr(message)
    assert decode(encode(message))[0].config[1][1].b[1] is None
    for name in ("subprocess:Popen", "onward.runs.paths:Path", "onward.runs.journal:Journal"):
        with pytest.raises(ValueError, match="no part of a message"):
            decode(f'["{name}", {{}}]')
