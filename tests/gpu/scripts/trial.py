"""What a script is told by its case, and what it tells back. It knows nothing of Onward."""

import contextlib
import hashlib
import json
import os
import signal
from pathlib import Path

from tests.gpu.sizes import SIZES

OPTIONS = json.loads(os.environ["TRIAL"])
DEVICE, SIZE = OPTIONS["device"], SIZES[OPTIONS["size"]]
EPOCHS, STEPS = 2, 6  # in an epoch


def die_if_due(step):
    """Be killed at the first coming of this step, if the case has asked for that."""
    if step in OPTIONS.get("kills", ()):
        with contextlib.suppress(FileExistsError):
            Path(f"killed-{step}").touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)


def report(arrays, **facts):
    digest = hashlib.sha256()
    for array in arrays:
        assert abs(array).max() < float("inf"), "a weight is not finite"
        digest.update(array.tobytes())
    Path("report.json").write_text(json.dumps({"weights": digest.hexdigest(), **facts}))


def weights_of(model):
    return (value.detach().cpu().float().numpy() for value in model.state_dict().values())
