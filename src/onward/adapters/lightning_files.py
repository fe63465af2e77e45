"""Keeps a Lightning script's own logs and checkpoints as they would be with no restart.

Left alone, each attempt would log into a new `version_N` folder, and a checkpoint that is written
again by a redone step would get `-v1` added to its name.
"""

import csv
import itertools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onward.adapters.patches import Patches
from onward.tensors.distributed.group import Group

_VERSIONED = ("CSVLogger", "TensorBoardLogger")
_TABLE, _TABLE_SET_ASIDE = "metrics.csv", ".metrics.csv.before-restart"


class OwnFiles:
    """Knows which of the script's files belong to the steps that the run has kept."""

    def __init__(self, trainer: Any, patches: Patches, group: Group) -> None:
        self._trainer, self._patches, self._group = trainer, patches, group
        self._loggers = [each for each in trainer.loggers if _kind(each)]
        self._checkpoints: set[str] | None = None  # that were there before, or have been saved
        self._rows = [0] * len(self._loggers)  # that each has been given

    def go_on(self, saved: dict[str, Any] | None) -> None:
        """Point the loggers at the folders that they had, before anything asks them for one."""
        if saved:
            self._checkpoints = set(saved["checkpoints"])
            for saver, folder in zip(self._savers(), saved["folders"], strict=False):
                saver.dirpath = folder
            for callback in self._trainer.callbacks:
                if hasattr(callback, "already_saved"):  # LightningCLI's, which will not overwrite
                    callback.already_saved = True
        for number, logger in enumerate(self._loggers):
            if saved and number < len(saved["versions"]):
                logger._version, logger._experiment = saved["versions"][number], None
                self._rows[number] = saved["rows"][number]
                if _kind(logger) == "CSVLogger" and self._group.is_rank_zero:
                    _keep_rows(logger, self._rows[number])
            self._patches.before(logger, "log_metrics", lambda n=number: self._count_row(n))  # type: ignore[misc]

    def _savers(self) -> list[Any]:
        return [each for each in self._trainer.callbacks if hasattr(each, "file_exists")]

    def kept_checkpoints(self) -> list[str]:
        """List the best and the last ones of each checkpoint callback."""
        paths = []
        for saver in self._savers():
            paths += [saver.best_model_path, saver.last_model_path]
            if saver.save_top_k > 0:  # Otherwise these are all that it has ever saved.
                paths += saver.best_k_models
        return paths

    def _count_row(self, number: int) -> None:
        self._rows[number] += 1

    def watch(self) -> None:
        """Have the checkpoint callbacks overlook the files that lost steps have left."""
        savers = self._savers()
        if self._checkpoints is None:
            folders = [Path(each.dirpath) for each in savers if each.dirpath]
            found = {str(path) for folder in folders for path in folder.rglob("*")}
            self._checkpoints = self._group.exchange(found, "the start of a fit")[0]
        self._patches.around(self._trainer, "save_checkpoint", self._save)
        for saver in savers:
            self._patches.around(saver, "file_exists", self._exists)

    def _save(self, method: Callable[..., Any], filepath: Any, *rest: Any, **named: Any) -> None:
        assert self._checkpoints is not None
        method(filepath, *rest, **named)
        self._checkpoints.add(str(filepath))

    def _exists(self, method: Callable[..., Any], filepath: Any, trainer: Any) -> bool:
        is_local = "://" not in str(filepath)
        is_lost = is_local and str(filepath) not in (self._checkpoints or ())
        return bool(method(filepath, trainer)) and not is_lost

    def state_dict(self) -> dict[str, Any]:
        return {
            "checkpoints": sorted(self._checkpoints or ()),
            "folders": [saver.dirpath for saver in self._savers()],
            "versions": [logger.version for logger in self._loggers],
            "rows": list(self._rows),
        }


def _kind(logger: object) -> str | None:
    return next((k.__name__ for k in type(logger).__mro__ if k.__name__ in _VERSIONED), None)


def _keep_rows(logger: Any, count: int) -> None:
    """Cut the table back to its first rows. A new writer would delete all of it."""
    table, aside = Path(logger.log_dir, _TABLE), Path(logger.log_dir, _TABLE_SET_ASIDE)
    if table.exists() and not aside.exists():
        os.replace(table, aside)
    if aside.exists():
        with aside.open(newline="") as file, warnings.catch_warnings(action="ignore"):
            rows = itertools.islice(csv.DictReader(file), count)
            logger.experiment.metrics = [{k: v for k, v in row.items() if v} for row in rows]
        logger.experiment.save()
        aside.unlink()
