"""The cases that pass or fail. Each takes a `Rig`, and returns what it has seen, in words."""

import importlib.util
import json
import os
import re
from functools import partial

from tests.faults.harness import events
from tests.gpu.rig import ROOT, Skipped

KILLS = (4, 9)  # in the middle of the first epoch, and of the second


def train(rig, name, script, *flags, trial=(), **variables):
    """Run a script to its end, and return its report and its run's folder."""
    always = ["--deterministic", "--save-every", "2steps"]
    launched = rig.onward(name, script, *always, *flags, trial=trial, **variables)
    rig.finish(launched)
    return json.loads((launched.folder / "report.json").read_text()), launched.folder / "run"


def compare(calm, killed, folder, is_warm=True):
    """Check that the kills have struck, were resumed from a snapshot, and have left no trace."""
    causes = [failure["cause"] for failure in events(folder, "failure")]
    assert causes == ["killed by SIGKILL"] * len(KILLS), f"the failures were {causes}"
    steps = [restart["step"] for restart in events(folder, "restart")]
    assert steps[-1] > KILLS[0], f"the restarts went back to the steps {steps}"
    assert killed["weights"] == calm["weights"], "the killed run has ended with other weights"
    word = "warm" if is_warm else "cold"
    found = [attempt["warm"] for attempt in events(folder, "attempt")[1:]]
    assert found == [is_warm] * len(KILLS), f"not every restart was {word}"
    return f"the same weights after {len(KILLS)} kills, with {word} restarts"


def own_loop(rig, precision="fp32", script="train.py", **trial):
    flags = [script, "--device", rig.device, "--precision", precision]
    calm, _ = train(rig, "calm", *flags, trial=trial)
    killed, folder = train(rig, "killed", *flags, trial={**trial, "kills": KILLS})
    return compare(calm, killed, folder, rig.device == "cpu" or not trial.get("driver_first"))


def compiled(rig):
    if rig.device == "sim":
        raise Skipped("the compiler does not know the simulated device")
    return own_loop(rig, "bf16", model="transformer", fused=True, compile=True)


def near_the_cap(rig):
    if rig.device == "cpu":
        raise Skipped("the CPU has no memory of its own to measure")
    flags, trial = ["train.py", "--device", rig.device], {"model": "heavy", "fused": True}
    calm, _ = train(rig, "calm", *flags, trial=trial)
    cap = calm["peak"] + calm["weight_bytes"] // 4
    flags += ["--memory-cap", cap]
    killed, folder = train(rig, "killed", *flags, trial={**trial, "kills": KILLS})
    room = f"in {cap / calm['weight_bytes']:.2f} times the weights' memory"
    return f"{compare(calm, killed, folder)}, {room}"


def out_of_memory(rig):
    trial = {"model": "conv", "too_large": True, "kills": KILLS[:1]}
    found, folder = train(rig, "run", "train.py", "--device", rig.device, trial=trial)
    errors = events(folder, "out_of_memory")
    assert errors and events(folder, "split"), f"a batch of {found['batch']} has fitted"
    assert any(failure["kind"] == "killed" for failure in events(folder, "failure"))
    assert found["all_seen"], "a sample was lost, or trained on twice"
    return f"batches of {found['batch']:,} split, no sample lost; errors: {len(errors)}"


def adapter(rig, script, *libraries):
    _require(*libraries)
    if rig.device == "sim":
        raise Skipped("the library does not know the simulated device")
    first = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # A trainer would take them all.
    variables = {"CUDA_VISIBLE_DEVICES": first if rig.device == "cuda" else ""}
    calm, _ = train(rig, "calm", script, **variables)
    if rig.device == "cuda" and not calm.get("on_gpu", True):
        raise Skipped("this build of the library finds no GPU")
    return compare(calm, *train(rig, "killed", script, trial={"kills": KILLS}, **variables))


def marked_tests(rig):
    if rig.device != "cuda":
        raise Skipped("they need CUDA")
    # Only these files, as others import packages that a GPU's machine may lack.
    files = [
        path
        for path in sorted((ROOT / "tests").rglob("test_*.py"))
        if "pytest.mark.gpu" in path.read_text() and path.parent.name != "device"
    ]
    return _pytest(rig, "-m", "gpu", *files)


def private_names(rig):
    if rig.device == "sim":
        raise Skipped("they are for torch's own devices")
    return _pytest(rig, "-m", "not gpu", ROOT / "tests/tensors/test_torch_private.py")


def _pytest(rig, *words):
    _require("pytest", "hypothesis")
    quiet = ["-q", "--tb=short", "-p", "no:cacheprovider", "--basetemp", rig.folder / "tests"]
    output = rig.finish(rig.python("pytest", "-m", "pytest", *quiet, *words))
    return re.findall(r"\d+ passed(?:, \d+ skipped)?", output)[-1]


def _require(*libraries):
    for name in libraries:
        if not importlib.util.find_spec(name):
            raise Skipped(f"{name} is not installed")


# These share the device, and begin in this order: the longest first.
SHARING = {
    "The tests marked `gpu`": marked_tests,
    "Transformer: `compile`, bf16, fused AdamW": compiled,
    "Adapter: Transformers": lambda rig: adapter(
        rig, "with_transformers.py", "transformers", "accelerate"
    ),
    "Adapter: Lightning": lambda rig: adapter(rig, "with_lightning.py", "lightning"),
    "Adapter: Accelerate": lambda rig: adapter(rig, "with_accelerate.py", "accelerate"),
    "Adapter: Keras": lambda rig: adapter(rig, "with_keras.py", "tensorflow", "keras"),
    "A driver started before `start()`": partial(own_loop, model="transformer", driver_first=True),
    "A resume near the memory cap": near_the_cap,
    "A captured graph": partial(own_loop, script="graph.py"),
    "ResNet: fp32, loader workers": partial(own_loop, model="conv", workers=2),
    "ResNet: bf16, fused AdamW": partial(own_loop, precision="bf16", model="conv", fused=True),
    "Transformer: fp16": partial(own_loop, precision="fp16", model="transformer"),
    "Transformer: fp16, fused AdamW, loader workers": partial(
        own_loop, precision="fp16", model="transformer", fused=True, workers=2
    ),
    "Torch's private names": private_names,
}
ALONE = {"A batch too large for the device": out_of_memory}
