"""A real S3 server on loopback: SeaweedFS, which `.ci/run` installs."""

import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

from tests.faults.harness import wait_for

_INSTALLED = Path(__file__).parents[2] / ".venv/seaweedfs/bin/weed"
WEED = shutil.which(_INSTALLED) or shutil.which("weed")
KEY, SECRET = "made-up-key-id", "made-up-secret-key"
_PORTS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]
_FIRST_WRITE = (
    "import uuid; from onward.mirror.connect import open_bucket; "
    "open_bucket('s3://runs/warm-up').swap(uuid.uuid4().hex, b'x', None)"
)
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_ports(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def client_environment(port):
    """All that a client needs, so that it looks for no cloud and no metadata service."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "NO_PROXY": "127.0.0.1",
    }


class S3Server:
    """Has the bucket `runs`. It keeps its ports and its data from `stop` to the next `start`."""

    def __init__(self, folder):
        self._folder, self._numbers = folder, itertools.count()
        self._ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
        self.environment = client_environment(self._ports["s3.port"])
        self.process = None
        user = {"name": "tests", "actions": ["Admin", "Read", "Write", "List"]}
        user["credentials"] = [{"accessKey": KEY, "secretKey": SECRET}]
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))

    def new_url(self):
        return f"s3://runs/test-{next(self._numbers)}"

    def start(self):
        options = {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "dir": ".",
            "s3.config": "users.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.socket",
            "filer.localSocket": "filer.socket",
            "master.telemetry": "false",
            "master.electionTimeout": "200ms",
            "master.heartbeatInterval": "50ms",
            "master.volumeSizeLimitMB": 4096,
            "volume.max": 64,
            **self._ports,
        }
        with (self._folder / "weed.log").open("ab") as log:
            self.process = subprocess.Popen(
                [WEED, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())],
                cwd=self._folder,
                env={"HOME": str(self._folder), "PATH": os.defpath},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        wait_for(self._is_ready, "the S3 server")

    def _is_ready(self):
        assert self.process.poll() is None, (self._folder / "weed.log").read_text()[-2000:]
        filer = f"http://127.0.0.1:{self._ports['filer.port']}"
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", self._ports["s3.port"])).close()
            # This makes the bucket, and a volume for it.
            ready = urllib.request.Request(f"{filer}/buckets/runs/ready", b"x" * 4096, method="PUT")
            _DIRECT.open(ready, timeout=30).close()
            # The first conditional write waits for the server's lock service.
            client = [sys.executable, "-c", _FIRST_WRITE]
            paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
            done = subprocess.run(client, env=self.environment | paths, capture_output=True)
            return done.returncode == 0
        return False

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
