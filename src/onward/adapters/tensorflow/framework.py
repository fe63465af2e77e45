"""Sets a process up for a TensorFlow run. Importing this does not import TensorFlow."""

import sys

import torch

from onward.adapters.tensorflow.detect import check_for_tensorflow, script_uses_tensorflow
from onward.config.settings import TENSORFLOW, Settings
from onward.config.tree import Config
from onward.format import Part, Seed
from onward.loop.core import Core
from onward.protocol.messages import RankInfo
from onward.tensors.distributed.group import Group
from onward.tensors.memory import TENSORFLOW_ERROR, apply_cap
from onward.worker.frameworks import Framework
from onward.worker.run import Run

_OUT_OF_MEMORY = """\
TensorFlow ran out of memory, and Onward cannot split a hand-written step. Lower batch_size, and
give the Keras optimizer gradient_accumulation_steps to keep the size of an update."""


class TensorFlow(Framework):
    """Behind the script, such a run is a torch run of one process on the CPU."""

    name = TENSORFLOW
    slow_import = "keras"

    def is_used_by_script(self) -> bool:
        return script_uses_tensorflow()

    def fork_obstacle(self) -> str | None:
        # Importing TensorFlow starts nothing. Its threads and drivers come with this context.
        context = getattr(sys.modules.get("tensorflow.python.eager.context"), "_context", None)
        return "TensorFlow" if context else None

    def advice_for(self, error: BaseException) -> str | None:
        return _OUT_OF_MEMORY if type(error).__name__ == TENSORFLOW_ERROR else None

    def set_up(
        self, settings: Settings, rank_info: RankInfo, supervised: bool
    ) -> tuple[torch.device, Group]:
        check_for_tensorflow(settings, rank_info.size)
        from onward.adapters.tensorflow import backend

        backend.choose_device(settings)
        return torch.device("cpu"), Group()

    def prepare(self, core: Core, threads: int) -> None:
        from onward.adapters.tensorflow import backend
        from onward.adapters.tensorflow.fingerprints import VariableSampler

        attempt = core.attempt
        core.weight_sampler = VariableSampler(attempt, core.tracked)
        torch.set_num_threads(threads)
        backend.set_threads(threads)
        generators = backend.GlobalGenerators(attempt.seeds(Seed.TENSORFLOW))
        core.state.add_part(Part.TENSORFLOW, generators)
        if attempt.settings.memory_cap and backend.device() == backend.CPU:  # A GPU has its cap.
            apply_cap(attempt.settings.memory_cap, attempt.device)

    def make_run(self, core: Core, config: Config) -> Run:
        from onward.adapters.tensorflow.run import TensorFlowRun

        return TensorFlowRun(core, config)


FRAMEWORK = TensorFlow()
