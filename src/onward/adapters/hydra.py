"""Makes each job of Hydra's a run, and keeps its dated output folder from launch to launch."""

import datetime
import os
import sys
from pathlib import Path
from types import FrameType
from typing import Any

import hydra.core.utils as utils  # It is patched while its package is still being imported.
from hydra.types import RunMode
from omegaconf import OmegaConf

from onward.config.tree import dotted, leaves
from onward.introspect.frames import read_locals
from onward.protocol.messages import FIRST_RUN_VARIABLE
from onward.runs.secrets import References
from onward.runs.sweep import Place, read_membership
from onward.worker.trials import Outcome, Trial

_OUTCOMES = {utils.JobStatus.COMPLETED: Outcome.COMPLETE, utils.JobStatus.FAILED: Outcome.FAILED}


class Job(Trial):
    """One call of the function under `hydra.main`, as `run_job` has set it up."""

    def __init__(self, config: Any, result: utils.JobReturn) -> None:
        self._config, self._result = config, result

    def describe(self) -> Place:
        """Name a job of `--multirun` by its overrides. For a lone job they are mere changes."""
        references, given = References(os.environ), list(self._result.overrides or ())
        words = [  # A secret's reference may have another name in the next launch.
            word if word == stored else word.partition("=")[0]
            for word, stored in zip(given, references.in_words(given), strict=True)
        ]
        overrides = " ".join(words) or "no overrides"
        is_swept = self._config.hydra.mode == RunMode.MULTIRUN
        tree: Any = OmegaConf.to_container(self._config)
        del tree["hydra"]
        stored = dict(leaves(references.in_config(tree)))
        values = {dotted(at): str(v) for at, v in leaves(tree) if str(v) == str(stored.get(at))}
        times = OmegaConf.get_cache(self._config).get("now", {})
        clock = {arguments[0]: text for arguments, text in times.items()}
        return Place(f"the job with {overrides}" if is_swept else "", 0, values, clock)

    def outcome(self) -> Outcome | None:
        return _OUTCOMES.get(self._result.status)

    def launch_folder(self) -> Path:
        return Path(self._config.hydra.runtime.cwd)

    def begin_run(self) -> None:
        # Or Hydra would print an exception and call `sys.exit(1)`, which hides the cause.
        os.environ.setdefault("HYDRA_FULL_ERROR", "1")


def current() -> Job | None:
    """Return the job that this call lies in."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not utils.run_job.__code__:
        frame = frame.f_back
    found = read_locals(frame, ("config", "ret")) if frame else {}
    return Job(found["config"], found["ret"]) if len(found) == 2 else None


class _FirstLaunchTime(datetime.datetime):
    """A time that reads as the one at which Hydra first ran this sweep, once that is recorded."""

    def strftime(self, format: str) -> str:
        first = read_membership(Path(os.environ[FIRST_RUN_VARIABLE]))
        return (first and first.clock.get(format)) or super().strftime(format)


def patch() -> None:
    """Have `${now:...}` repeat itself, and with it the output folder."""
    if FIRST_RUN_VARIABLE in os.environ:
        vars(utils)["datetime"] = _FirstLaunchTime
