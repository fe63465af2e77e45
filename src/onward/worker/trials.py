"""Finds the job or trial that a sweeping library is running, to tell a script's runs apart."""

import contextlib
import enum
import importlib
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onward.introspect.frames import is_function, own_frames, read_locals
from onward.runs.sweep import Place

# By the library's module. Each adapter has `patch()`, and `current()` for its running `Trial`.
ADAPTERS = {"hydra.core.utils": "onward.adapters.hydra", "optuna": "onward.adapters.optuna"}


class Outcome(enum.Enum):
    """How a trial has ended."""

    COMPLETE = enum.auto()
    PRUNED = enum.auto()
    FAILED = enum.auto()


class Trial:
    """One call of the script's function by Hydra or Optuna. Adapters override this."""

    is_stored = False  # whether its library keeps a record of it, which a fork would find moved on

    def describe(self) -> Place:
        """Return what makes this trial itself, whichever launch runs it."""
        return Place()

    def outcome(self) -> Outcome | None:
        """Return how the trial has ended, or None while it runs."""
        return None

    def launch_folder(self) -> Path | None:
        """Return the folder that the script was launched in, if the library may have left it."""
        return None

    def begin_run(self) -> None:
        """Hear that a run is about to be handed to the script. This may raise to end the trial."""


class SweepFolder:
    """Where the adapters keep what a later launch needs. It is unknown until a run has started."""

    path: Path | None = None
    is_ours = False  # whether this process writes there, as rank 0 does


def current_trials() -> list[Trial]:
    """Return the trials that this call lies in: none, one, or one of each library."""
    adapters = [
        importlib.import_module(name) for key, name in ADAPTERS.items() if key in sys.modules
    ]
    return [trial for adapter in adapters if (trial := adapter.current())]


def outcome_of(trials: Sequence[Trial]) -> Outcome | None:
    """Return the worst outcome of those that have ended."""
    outcomes = [outcome for trial in trials if (outcome := trial.outcome())]
    return max(outcomes, key=lambda outcome: outcome.value, default=None)


def in_launch_folder(trials: Sequence[Trial]) -> contextlib.AbstractContextManager[None]:
    """Go back to the folder of the launch for the length of a block, if Hydra has left it."""
    folder = next(filter(None, (trial.launch_folder() for trial in trials)), None)
    return contextlib.chdir(folder) if folder else contextlib.nullcontext()


def next_place(trials: Sequence[Trial], started: Counter[str]) -> Place:
    """Return the place of the run that starts now, and count it in `started`."""
    places = [trial.describe() for trial in trials] or [Place(parameters=_arguments())]
    name = " in ".join(place.trial for place in reversed(places) if place.trial)
    started[name] += 1
    return replace(places[0], trial=name, number=started[name] - 1)


def _arguments() -> dict[str, str]:
    """Return the numbers that the script's functions were called with, as in `train(lr=0.1)`."""
    found = {}
    for frame in filter(is_function, own_frames()):
        code = frame.f_code
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for name, value in read_locals(frame, names).items():
            if isinstance(value, int | float):
                found[f"{code.co_name}.{name}"] = str(value)
    return found
