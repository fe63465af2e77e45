"""Whether a run is TensorFlow's, and whether it can be. This imports neither library."""

import importlib.util
import sys
from collections.abc import Collection, Iterator
from types import ModuleType

from onward.config.settings import TENSORFLOW, TORCH, Settings
from onward.errors import UsageError
from onward.introspect.frames import is_own_file, own_frames

_NO_EFFECT = {
    "lanes": "To accumulate gradients, give the Keras optimizer gradient_accumulation_steps.",
    "precision": "Call keras.mixed_precision.set_global_policy before building the model.",
    "strategy": "The model stays whole, on one device.",
}


def check_for_tensorflow(settings: Settings, processes: int = 1) -> None:
    """Raise if TensorFlow is missing, or if a setting cannot hold for it."""
    if not importlib.util.find_spec("tensorflow"):
        raise UsageError("TensorFlow is not installed. Run: pip install 'onward[tf]'")
    asked = settings.nproc if isinstance(settings.nproc, int) else 1
    if (count := max(processes, asked, len(settings.gpus), settings.nodes[1])) > 1:
        raise UsageError(
            f"A TensorFlow run is one process on one GPU or on the CPU, but {count} were asked "
            "for. Leave out --nproc, --gpus and --nodes, and choose a GPU with --device cuda:N."
        )
    if settings.device.partition(":")[0] not in ("auto", "cpu", "cuda"):
        raise UsageError(
            f"--device is {settings.device}, but a TensorFlow run takes cpu, cuda or cuda:N."
        )
    for name, advice in _NO_EFFECT.items():
        if (value := getattr(settings, name)) != getattr(Settings, name):
            raise UsageError(
                f"--{name} is {value}, which is for torch only. Begin a run without it. {advice}"
            )


def script_uses_tensorflow() -> bool:
    """Tell from the script's own imports. Libraries such as TensorBoard import it if they can."""
    return "tensorflow" in sys.modules and judge(set(_own_imports())) == TENSORFLOW


def judge(imports: Collection[str]) -> str:
    """Name the framework. With both it is torch, as the other may only be reading the data."""
    # Torch's data sets and samplers serve a TensorFlow run too.
    names = [name for name in imports if not name.startswith("torch.utils.data")]
    packages = {name.partition(".")[0] for name in names}
    return TENSORFLOW if packages & {"tensorflow", "keras"} and "torch" not in packages else TORCH


def _own_imports() -> Iterator[str]:
    """Yield the modules that the user's code has imported, or taken a class or function from."""
    spaces = [space for frame in own_frames() for space in (frame.f_globals, frame.f_locals)]
    for name, module in list(sys.modules.items()):
        space = vars(module) if type(module) is ModuleType else {}
        if name == "__main__" or is_own_file(space.get("__file__") or "<"):
            spaces.append(space)
    for value in [value for space in spaces for value in space.values()]:
        # By type alone: asking a lazy object for an attribute may import or compute anything.
        if issubclass(type(value), ModuleType):
            yield str(vars(value).get("__name__"))
        elif issubclass(type(value), type | type(judge)):
            yield str(value.__module__)
