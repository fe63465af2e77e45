"""What differs between a torch run and another framework's. Adapters override it."""

import importlib
from collections.abc import Iterator

import torch

from onward.config.settings import AUTO, TORCH, Settings
from onward.config.tree import Config
from onward.loop.core import Core
from onward.protocol.messages import RankInfo
from onward.tensors import torch_private
from onward.tensors.devices import (
    find_device,
    make_current,
    make_deterministic,
    started_accelerator,
)
from onward.tensors.distributed.group import DistributedGroup, Group, choose_backend
from onward.tensors.memory import apply_cap
from onward.worker.run import Run

# Each has a `FRAMEWORK`, and does not import its library until that is set up.
_ADAPTERS = ("onward.adapters.tensorflow.framework",)


class Framework:
    """Sets a process up for a run with torch."""

    name = TORCH  # the value of `--framework`
    slow_import = torch_private.COMPILER_MODULE  # done once, before the attempts are forked
    seeds_script = True  # whether the global generators are seeded from the run's seed
    early = "before onward.start(); call that first"  # completes the reason for a cold restart

    def is_used_by_script(self) -> bool:
        """Tell whether `--framework auto` should choose this over torch."""
        return False

    def fork_obstacle(self) -> str | None:
        """Name what the script has used that would not work in a fork, if it has."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return "torch.distributed"  # A fork has none of the group's threads.
        return started_accelerator()

    def advice_for(self, error: BaseException) -> str | None:
        """Say what to do about an exception of this framework's own, if there is a known cure."""
        return None

    def set_up(
        self, settings: Settings, rank_info: RankInfo, supervised: bool
    ) -> tuple[torch.device, Group]:
        """Choose the device, and join the other ranks."""
        device = make_current(self.find_device(settings, rank_info))
        return device, self.join_ranks(settings, rank_info, device, supervised)

    def find_device(self, settings: Settings, rank_info: RankInfo) -> torch.device:
        """Do the part of `set_up` after which the process can still be forked."""
        if settings.deterministic:
            make_deterministic()
        return find_device(settings.device, rank_info.local_rank, rank_info.size)

    def join_ranks(
        self, settings: Settings, rank_info: RankInfo, device: torch.device, supervised: bool
    ) -> Group:
        if not needs_group(settings, rank_info):
            return Group()
        backend = choose_backend(settings.backend, device, settings.strategy == "fsdp")
        rank, size, address = rank_info.rank, rank_info.size, rank_info.address
        return DistributedGroup(rank, size, address, backend, supervised, rank_info.key)

    def prepare(self, core: Core, threads: int) -> None:
        """Apply the thread count and the memory cap, and add the framework's own state."""
        torch.set_num_threads(threads)
        if cap := core.attempt.settings.memory_cap:
            core.attempt.set_up.with_device(lambda: apply_cap(cap, core.attempt.device))

    def make_run(self, core: Core, config: Config) -> Run:
        return Run(core, config)


def needs_group(settings: Settings, rank_info: RankInfo) -> bool:
    return rank_info.size > 1 or settings.strategy == "fsdp"


def frameworks() -> Iterator[Framework]:
    """Yield torch's, and then each adapter's."""
    yield Framework()
    for module in _ADAPTERS:
        yield importlib.import_module(module).FRAMEWORK


def framework_for(settings: Settings) -> Framework:
    """Return the framework that the settings name, or that the script seems to use."""
    if settings.framework != AUTO:
        return next(each for each in frameworks() if each.name == settings.framework)
    return next((each for each in frameworks() if each.is_used_by_script()), Framework())
