"""How many ranks run on this machine, on which GPUs, and where they find the others."""

import os
import socket
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from onward.config.settings import AUTO, Settings
from onward.config.units import counted
from onward.errors import UsageError
from onward.protocol.messages import RankInfo
from onward.supervisor.cluster.messages import Card
from onward.supervisor.network import LOOPBACK, interface_towards

DEFAULT_PORT = 29400  # for several machines; torchrun has the same


@dataclass(frozen=True)
class RankLayout:
    """Who takes part in one attempt."""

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

    @property
    def ranks(self) -> tuple[int, ...]:
        return self.first_rank, self.local_size, self.size, self.machine, self.machines

    def rank_info(self, local_rank: int) -> RankInfo:
        return RankInfo(
            self.first_rank + local_rank, self.size, local_rank, self.machines, self.address
        )

    def environment(self, local_rank: int) -> dict[str, str]:
        """What torchrun would set."""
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


def roster_of(members: Sequence[Card], machine: int, host: str, port: int) -> RankLayout:
    """For one of several machines. Ranks follow their numbers, so rank 0 is on machine 0."""
    numbers = [card.machine for card in members]
    if twice := [number for number in numbers if numbers.count(number) > 1]:
        raise UsageError(
            f"Two machines have --node-rank {twice[0]}. Give each a number of its own."
        )
    place = numbers.index(machine)
    # Machine 0 may know itself only by a loopback address, so it goes by what another has dialled.
    address = members[place or -1].address
    return RankLayout(
        members[place].processes,
        sum(card.processes for card in members),
        sum(card.processes for card in members[:place]),
        place,
        len(members),
        host,
        port,
        has_store=True,
        address=f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}",
        interface=interface_towards(address),
    )


def meeting_place(settings: Settings) -> tuple[str, int] | None:
    """The host and the port of machine 0, or None for a run on one machine."""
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
