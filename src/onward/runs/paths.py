"""Names every file and folder inside a run folder."""

import re
from dataclasses import dataclass
from pathlib import Path

MANIFEST = "manifest.json"
STATE_FILE = "state.safetensors"
BEST = "best"
STARTING_WEIGHTS = "starting-weights"
# Ends the name of the folder that a live run goes on in, if its own is deleted.
RECOVERED = "-recovered"
# Names a temporary folder of the supervisor's. Each loader worker has its own in it, by its id.
SCRATCH_VARIABLE = "ONWARD_SCRATCH"

# A checkpoint folder carries one of these prefixes while it is not to be read.
INCOMING = ".incoming-"
REPLACED = ".replaced-"
PRUNED = ".pruned-"
DAMAGED = "damaged-"
# Begins the name of a folder with what a run had here, while it went on from its mirror elsewhere.
SUPERSEDED = "superseded-"
# Begins the name of a file that marks a folder as half moved, where folders cannot be renamed.
MOVING = ".moving-"

_STEP = re.compile(r"step-([0-9]+)")


def rank_file(rank: int) -> str:
    """Return the name of a rank's state file in a checkpoint."""
    return f"rank-{rank:04d}.safetensors" if rank else STATE_FILE


def step_name(step: int) -> str:
    return f"step-{step:09d}"


def step_of(name: str) -> int | None:
    """Return the step in a checkpoint folder's name, or None for any other name."""
    match = _STEP.fullmatch(name)
    return int(match[1]) if match else None


@dataclass(frozen=True)
class RunPaths:
    root: Path

    @property
    def record(self) -> Path:
        return self.root / "run.json"

    @property
    def config(self) -> Path:
        return self.root / "config.yml"

    @property
    def config_copy(self) -> Path:
        """Holds `config.yml` as the last launch wrote it, to tell an edit and to undo a loss."""
        return self.root / ".config.yml"

    @property
    def journal(self) -> Path:
        return self.root / "journal.jsonl"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.jsonl"

    @property
    def sweep(self) -> Path:
        """Holds the run's place among those of its command, if that makes several."""
        return self.root / "sweep.json"

    @property
    def trials(self) -> Path:
        """Holds what Optuna has given each trial. Only the first run of a sweep has it."""
        return self.root / "trials.jsonl"

    @property
    def loops(self) -> Path:
        return self.root / "loops"

    @property
    def lock(self) -> Path:
        return self.root / ".lock"

    @property
    def holder(self) -> Path:
        """Says who holds the lock."""
        return self.root / ".holder"

    @property
    def secret(self) -> Path:
        """Holds what the machines of a launch prove to each other. Only its owner may read it."""
        return self.root / ".secret"

    @property
    def stop_request(self) -> Path:
        """Asks the live launch to save and stop, by being there."""
        return self.root / ".stop"

    @property
    def fingerprints(self) -> Path:
        """Holds what the latest steps computed, for a launch that redoes them after a kill."""
        return self.root / ".fingerprints"

    @property
    def in_flight(self) -> Path:
        """Names the piece being computed, where a kill for memory would end the whole launch."""
        return self.root / ".in-flight"

    @property
    def mirror_scratch(self) -> Path:
        """Holds files on their way from or to the mirror."""
        return self.root / ".mirror"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def source(self) -> Path:
        return self.root / "source"

    @property
    def tensorboard(self) -> Path:
        return self.root / "tensorboard"

    @property
    def vis(self) -> Path:
        return self.root / "vis"

    @property
    def shard(self) -> Path:
        """Holds links to the data of the present run, for `onward splits`."""
        return self.root / "shard"

    def own_entries(self) -> list[Path]:
        """List the files and folders at the top of the folder that are the script's."""
        names = (name for name, each in vars(RunPaths).items() if isinstance(each, property))
        ours = {getattr(self, name).name for name in names}
        ours |= {f".{name}.draft" for name in ours}
        entries = (path for path in self.root.iterdir() if path.name not in ours)
        return sorted(path for path in entries if not path.name.startswith((SUPERSEDED, INCOMING)))

    def log(self, attempt: int, rank: int = 0) -> Path:
        suffix = f".rank-{rank}" if rank else ""
        return self.logs / f"attempt-{attempt:03d}{suffix}.log"
