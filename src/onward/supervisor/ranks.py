"""Works out how many ranks run on this machine, on which GPUs, and where they meet the others."""

import errno
import functools
import ipaddress
import os
import re
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

import psutil

from onward.config.settings import AUTO, Settings
from onward.config.units import counted
from onward.errors import UsageError
from onward.protocol.messages import RankInfo

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29400  # for several machines; torchrun has the same
# ROCm obeys CUDA's variable too, unless its own is set. The last is that of Intel's GPUs.
_CUDA, _HIP, _ = _VISIBLE_DEVICES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)
_LONGEST_COUNT = 120  # seconds, to import torch from a slow disk


@dataclass(frozen=True)
class RankLayout:
    """Which ranks of an attempt run on this machine, and how they reach the rest."""

    local_size: int
    size: int
    first_rank: int = 0  # on this machine
    machine: int = 0  # among those that take part
    machines: int = 1
    host: str = LOOPBACK
    port: int = 0  # for programs that meet by `env://`
    has_store: bool = False  # whether an agent listens there; else rank 0 has to
    address: str = ""  # where Onward's own workers meet
    interface: str | None = None  # the one that reaches the other machines
    key: bytes = field(default=b"", repr=False)  # as in `RankInfo`

    @property
    def ranks(self) -> tuple[int, ...]:
        """The numbers that a script may have read from its environment before it forked."""
        return self.first_rank, self.local_size, self.size, self.machine, self.machines

    def rank_info(self, local_rank: int) -> RankInfo:
        return RankInfo(
            self.first_rank + local_rank,
            self.size,
            local_rank,
            self.machines,
            self.address,
            self.key,
        )

    def environment(self, local_rank: int) -> dict[str, str]:
        """Return the variables that torchrun would set."""
        if self.size == 1 and not self.has_store:
            return {}
        variables = {
            "RANK": self.first_rank + local_rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": self.local_size,
            "GROUP_RANK": self.machine,
            "MASTER_ADDR": self.host,
            "MASTER_PORT": self.port,
            "TORCHELASTIC_USE_AGENT_STORE": self.has_store,
        }
        if self.machines == 1:
            loopback = socket.if_indextoname(1)
            variables |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        elif self.interface:  # Gloo would go by the host name, which often stands for loopback.
            variables["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", self.interface)
        return {name: str(value) for name, value in variables.items()}


def coordinator_address(settings: Settings) -> tuple[str, int] | None:
    """Return the host and the port of machine 0, or None for a run on one machine."""
    number, most = settings.node_rank, settings.nodes[1]
    if number and number >= most:
        raise UsageError(
            f"--node-rank is {number}, but --nodes allows for {counted(most, 'machine')}, "
            "numbered from 0."
        )
    if most == 1:
        return None
    if number is None or settings.host is None:
        raise UsageError(
            f"A run on several machines needs {'--node-rank' if number is None else '--host'}. "
            f"Give each machine its own --node-rank, from 0 to {most - 1}, and all of them the "
            "address of machine 0 as --host."
        )
    return settings.host, settings.port or DEFAULT_PORT


def process_count(settings: Settings) -> int:
    """Return the number of ranks on this machine."""
    if isinstance(settings.nproc, int):
        return settings.nproc
    if settings.gpus:
        return len(settings.gpus)
    if settings.nproc == AUTO and settings.device != "cpu":
        return max(_nvidia_gpus(settings.device) or _torchs_devices(settings.device), 1)
    return 1


def gpu_environment(settings: Settings) -> dict[str, str]:
    """Return the variables that show only `--gpus`, counted within a scheduler's assignment."""
    names = [name for name in _VISIBLE_DEVICES if name in os.environ or name != _HIP]
    return {name: _choose(settings.gpus, name) for name in names} if settings.gpus else {}


def _choose(gpus: Sequence[int], variable: str) -> str:
    if (assigned := _assigned(variable)) is None:
        return ",".join(map(str, gpus))
    if assigned and max(gpus) >= len(assigned):
        raise UsageError(
            f"--gpus asks for GPU {max(gpus)}, but {variable} assigns only "
            f"{len(assigned)} ({','.join(assigned)}). Number them from 0 to {len(assigned) - 1}."
        )
    return ",".join(assigned[number] for number in gpus if assigned)


def _assigned(variable: str) -> list[str] | None:
    if variable not in os.environ:
        return None
    names = os.environ[variable].replace(" ", "").split(",")
    return [name for name in names if name not in ("", "-1")]


def _nvidia_gpus(device: str) -> int:
    """Count whole NVIDIA GPUs, which takes no import of torch. 0 if only torch can tell.

    Of a GPU's MIG instances, CUDA may show a process fewer than are listed.
    """
    if device.partition(":")[0] not in (AUTO, "cuda") or _HIP in os.environ:
        return 0
    if (names := _assigned(_CUDA)) is None:
        names = re.findall(r"UUID: ([\w-]+)", _output_of(["nvidia-smi", "-L"]))
    return 0 if any(name.startswith("MIG-") for name in names) else len(names)


@functools.cache
def _torchs_devices(device: str) -> int:
    """Ask torch, in a process of its own: the supervisor must not start a driver."""
    code = f"from onward.tensors.devices import count_devices; print(count_devices({device!r}))"
    last_word = _output_of([sys.executable, "-c", code]).split()[-1:]
    return int(last_word[0]) if last_word and last_word[0].isdigit() else 0


def _output_of(command: list[str]) -> str:
    try:
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )
        return process.communicate(timeout=_LONGEST_COUNT)[0]
    except OSError:
        return ""
    except subprocess.TimeoutExpired:
        process.kill()  # `subprocess.run` would now wait for it, though it is stuck in the driver.
        return ""


def listen(host: str, port: int | None) -> socket.socket:
    """Open a listening socket on the port that was asked for, or with None on any free one."""
    family, address = resolve(host)
    if _is_alias_of_loopback(host, address):
        family, address = socket.AF_INET, ""
    try:
        return socket.create_server((address, port or 0), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        if error.errno == errno.EADDRNOTAVAIL:
            raise UsageError(
                f"--host is {host}, which is no address of this machine, although it has "
                "--node-rank 0. Give machine 0's own address, and that number to it alone."
            ) from None
        reason = "it is taken" if error.errno == errno.EADDRINUSE else error.strerror
        raise UsageError(
            f"Cannot listen on port {port} of {host}: {reason}. Choose another --port."
        ) from None


def resolve(host: str) -> tuple[socket.AddressFamily, str]:
    """Look up a host's address, preferring IPv4."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UsageError(
            f"--host is {host!r}, which this machine cannot look up. Give the name or the "
            "address of machine 0, with no port."
        ) from None
    return min((family, str(address[0])) for family, _, _, _, address in found)


def _is_alias_of_loopback(host: str, address: str) -> bool:
    """Tell whether a machine's own name stands for loopback, as on Debian.

    The other machines would not find it there.
    """
    is_meant = host == address or host.partition(".")[0].lower() in ("localhost", "ip6-localhost")
    return not is_meant and ipaddress.ip_address(address).is_loopback


def interface_towards(address: str) -> str | None:
    """Return the interface that the kernel would use to reach an address. Nothing is sent."""
    family, address = resolve(address)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 9))
        except OSError:
            return None
        own = probe.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            return name
    return None
