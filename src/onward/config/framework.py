"""What a TensorFlow run needs of its settings and of the machine. This imports neither library."""

import importlib.util

from onward.config.settings import Settings
from onward.errors import UsageError

_NO_EFFECT = {
    "lanes": "To accumulate gradients, give the Keras optimizer gradient_accumulation_steps.",
    "precision": "Call keras.mixed_precision.set_global_policy before building the model.",
    "strategy": "The model stays whole, on one device.",
}


def check_for_tensorflow(settings: Settings, processes: int = 1) -> None:
    if not importlib.util.find_spec("tensorflow"):
        raise UsageError("TensorFlow is not installed. Run: pip install 'onward[tf]'")
    asked = settings.nproc if isinstance(settings.nproc, int) else 1
    if (count := max(processes, asked, len(settings.gpus), settings.nodes[1])) > 1:
        raise UsageError(
            f"A TensorFlow run is one process on one GPU or on the CPU, but {count} were asked "
            "for. Leave out --nproc, --gpus and --nodes, and choose a GPU with --device cuda:N."
        )
    if settings.device == "mps":
        raise UsageError("--device is mps, but a TensorFlow run takes cpu, cuda or cuda:N.")
    for name, advice in _NO_EFFECT.items():
        if (value := getattr(settings, name)) != getattr(Settings, name):
            raise UsageError(
                f"--{name} is {value}, which is for torch only. Begin a run without it. {advice}"
            )
