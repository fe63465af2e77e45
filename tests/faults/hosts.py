"""Machines for the tests: one supervisor each, on loopback or in network namespaces."""

import contextlib
import json
import os
import socket
import subprocess
import sys

from tests.faults.conftest import VICTIM
from tests.faults.harness import is_gone, wait_for


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Loopback:
    def __init__(self, lab):
        self.lab, self.host, self.port = lab, "127.0.0.1", free_port()

    def prefix(self, number):
        return []

    def onward(self, number, nodes, *words, command="run", **env):
        place = ["--nodes", nodes, "--node-rank", number, "--host", self.host, "--port", self.port]
        onward = [sys.executable, "-m", "onward", command]
        return self.lab.launch(*self.prefix(number), *onward, *place, *words, **env)

    def victim(self, number, nodes, *options, faults=None):
        """Only machine 0 is told the folder, which is that of the `victim` fixture."""
        folder = ["--dir", self.lab.folder / "run"] * (number == 0)
        # A test that makes a step wait for a machine to start must not meet the watchdog.
        words = [*folder, "--device", "cpu", "--hang-timeout", "off", *options, VICTIM]
        return self.onward(number, nodes, *words, FAULTS=json.dumps(faults or {}))


class Namespaces(Loopback):
    """Hosts on a bridge, which is in a namespace too, so that nothing else can reach them."""

    def __init__(self, lab, count):
        self.lab, self.host, self.port = lab, "10.0.0.1", 29400
        self._switch = f"onward-{os.getpid()}-switch"
        self._hosts = [f"onward-{os.getpid()}-{number}" for number in range(count)]

    def open(self):
        _ip("netns", "add", self._switch)
        _ip("-n", self._switch, "link", "add", "bridge0", "up", "type", "bridge")
        for number, host in enumerate(self._hosts):
            _ip("netns", "add", host)
            peer = ["peer", "name", "eth0", "netns", host]
            _ip("-n", self._switch, "link", "add", f"port{number}", "type", "veth", *peer)
            _ip("-n", host, "address", "add", f"10.0.0.{number + 1}/24", "dev", "eth0")
            _ip("-n", host, "link", "set", "eth0", "up")
            _ip("-n", host, "link", "set", "lo", "up")
            self.plug(number)

    def prefix(self, number):
        return ["ip", "netns", "exec", self._hosts[number]]

    def plug(self, number):
        _ip("-n", self._switch, "link", "set", f"port{number}", "master", "bridge0", "up")

    def unplug(self, number):
        """Its link stays up, and its packets vanish."""
        _ip("-n", self._switch, "link", "set", f"port{number}", "nomaster")

    def kill(self, number, launched):
        """As in a power cut: nobody hears its connections close."""
        self.unplug(number)
        processes = launched.descendants()
        launched.end()
        wait_for(lambda: all(map(is_gone, processes)))

    def close(self):
        for name in (*self._hosts, self._switch):
            with contextlib.suppress(subprocess.CalledProcessError):
                _ip("netns", "delete", name)


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)
