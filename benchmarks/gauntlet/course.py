"""What the harness and the training scripts agree on. It does not import torch."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SAMPLES, BATCH_SIZE, EPOCHS, LOADER_WORKERS, WIDTH = 96, 8, 4, 2, 64
STEPS_PER_EPOCH = SAMPLES // BATCH_SIZE
SAVE_EVERY = 4  # steps
HANG_TIMEOUT = 15  # seconds

VARIABLE, SAVE_VARIABLE = "GAUNTLET_FAULT", "GAUNTLET_SAVE_EVERY"
# A script runs in a folder of its own, which holds these.
DISK = Path("disk")  # for checkpoints
TRAIL = Path("trail.jsonl")


@dataclass(frozen=True)
class Cue:
    """A moment at which a script waits, once, until the harness has struck."""

    updates: int  # how many are done
    in_forward: bool = True  # of the next step; else just after the update
    rank: int = 0

    @property
    def passed(self) -> Path:
        return Path(f"passed-{self.updates}-{self.in_forward}-{self.rank}")


MID_EPOCH = Cue(2 * STEPS_PER_EPOCH + STEPS_PER_EPOCH // 2)
MID_EPOCH_ON_RANK_1 = Cue(MID_EPOCH.updates, rank=1)
EPOCH_END = Cue(2 * STEPS_PER_EPOCH, in_forward=False)
AN_EPOCH_EARLIER = Cue(MID_EPOCH.updates - STEPS_PER_EPOCH)


def tell(kind: str, **facts: object) -> None:
    with TRAIL.open("a") as trail:
        trail.write(json.dumps({"kind": kind, "pid": os.getpid(), **facts}) + "\n")


def read_trail(folder: Path, kind: str) -> list[dict[str, Any]]:
    lines = (folder / TRAIL).read_text().splitlines(keepends=True)
    entries = (json.loads(line) for line in lines if line.endswith("\n"))
    return [entry for entry in entries if entry["kind"] == kind]
