"""What the tests' scripts share. It knows nothing of Onward, unless a test replaces its hooks."""

import hashlib
import json
import os
import signal
import sys
from pathlib import Path

OPTIONS = json.loads(Path("options.json").read_text())
RANK = os.environ.get("LOCAL_RANK", "0")  # Lightning's own launcher sets no RANK.
if "device" in OPTIONS:  # Accelerate and Transformers then take one that they do not know.
    os.environ["ACCELERATE_TORCH_DEVICE"] = OPTIONS["device"]


def attach(trainer):
    return trainer


def flush():
    """Let a run with no supervisor finish its writing."""


def note(file, text):
    with open(file, "a") as lines:
        print(text, file=lines)


def event(name):
    """Die at the first coming of an event, if the options say so, or else act as they say."""
    kills, action = OPTIONS["kills"], OPTIONS.get("actions", {}).get(name)
    seen = Path(f"seen-{name.replace(' ', '-')}")
    if OPTIONS.get("victim", "0") != RANK or seen.exists():
        return
    if action or kills == "all" or name in kills:
        seen.touch()
        flush()
        note("reads", "-")
        if action == "hang":
            os.read(os.pipe()[0], 1)
        elif action == "stop":
            os.kill(os.getpid(), signal.SIGTERM)
        elif action == "interrupt":
            raise KeyboardInterrupt
        else:
            os.killpg(0, signal.SIGKILL)


def digest(arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def report(model, **values):
    weights = digest(value.cpu().float().numpy() for value in model.state_dict().values())
    if "device" in OPTIONS:
        values["used the device"] = sys.modules["torch"].accelerator.max_memory_allocated() > 0
    if RANK == "0":
        Path("report.json").write_text(json.dumps({"weights": weights, **values}, default=float))
