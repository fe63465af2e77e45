"""How many ranks run on this machine, on which GPUs, and where they find the others."""

import os
import socket
import subprocess
import sys
from dataclasses import dataclass

from onward.config.settings import AUTO, Settings
from onward.errors import UsageError
from onward.protocol.messages import Team

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Roster:
    """Who takes part in one attempt."""

    local_size: int
    size: int
    first_rank: int = 0  # on this machine
    machine: int = 0
    machines: int = 1
    host: str = LOOPBACK
    port: int = 0  # for programs that meet by `env://`
    address: str = ""  # where Onward's own workers meet

    def team(self, local_rank: int) -> Team:
        return Team(
            self.first_rank + local_rank, self.size, local_rank, self.machines, self.address
        )

    def environment(self, local_rank: int) -> dict[str, str]:
        """What torchrun would set."""
        if self.size == 1:
            return {}
        variables = {
            "RANK": self.first_rank + local_rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": self.local_size,
            "GROUP_RANK": self.machine,
            "MASTER_ADDR": self.host,
            "MASTER_PORT": self.port,
        }
        if self.machines == 1:
            loopback = socket.if_indextoname(1)
            variables |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        return {name: str(value) for name, value in variables.items()}


def local_roster(settings: Settings, meeting: int) -> Roster:
    """For one machine. `meeting` is an empty shared file: each attempt needs a fresh one."""
    size = process_count(settings)
    port = free_port(LOOPBACK, settings.port) if size > 1 else 0
    address = f"file:///proc/{os.getpid()}/fd/{meeting}"
    if sys.platform != "linux":
        address = f"tcp://{LOOPBACK}:{port}"
    return Roster(size, size, port=port, address=address)


def process_count(settings: Settings) -> int:
    """On this machine."""
    if isinstance(settings.nproc, int):
        return settings.nproc
    if settings.gpus:
        return len(settings.gpus)
    return (
        max(len(_visible_gpus()), 1) if settings.nproc == AUTO and settings.device != "cpu" else 1
    )


def gpu_environment(settings: Settings) -> dict[str, str]:
    """`--gpus` counts within what a scheduler has assigned, and never reaches beyond it."""
    if not settings.gpus:
        return {}
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, settings.gpus))}
    assigned = _visible_gpus()
    if assigned and max(settings.gpus) >= len(assigned):
        raise UsageError(
            f"--gpus asks for GPU {max(settings.gpus)}, but CUDA_VISIBLE_DEVICES assigns only "
            f"{len(assigned)} ({','.join(assigned)}). Number them from 0 to {len(assigned) - 1}."
        )
    return {"CUDA_VISIBLE_DEVICES": ",".join(assigned[n] for n in settings.gpus if assigned)}


def _visible_gpus() -> list[str]:
    if (assigned := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in assigned.replace(" ", "").split(",") if name not in ("", "-1")]
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return []
    count = sum(line.startswith("GPU ") for line in listing.stdout.splitlines())
    return [str(number) for number in range(count)]


def free_port(host: str, wanted: int | None) -> int:
    """The port that was asked for, if it is free; else, with none asked for, any free one."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, wanted or 0))
        except OSError as error:
            raise UsageError(
                f"Cannot listen on port {wanted} of {host}: {error.strerror}. "
                "Choose another --port, or leave it out."
            ) from None
        port: int = probe.getsockname()[1]
        return port
