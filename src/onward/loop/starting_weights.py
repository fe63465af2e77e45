"""`--weights`: a new run begins with weights from elsewhere.

A module takes them as soon as it is prepared, so that what the script derives from it, such as a
moving average, has them too. Every later attempt does the same from the run's own copy, and then
the saved state replaces whatever is tracked.
"""

import os
import shutil
import time
from pathlib import Path

from torch import nn

from onward.config.layers import load_saved, resolve
from onward.errors import CheckpointError, OnwardError, UsageError
from onward.format import Event
from onward.loop.attempt import Attempt
from onward.protocol.status import Phase
from onward.runs.find import LATEST, all_runs, runs_root
from onward.runs.paths import RunPaths
from onward.runs.record import read_record
from onward.runs.remote import is_url, read_once, with_urls
from onward.store import starting_copy
from onward.store.checkpoints import Checkpoints
from onward.store.select import Choice, holds_other_files, locate, split_source
from onward.tensors.modules import unwrap
from onward.weights.fit import Fit, Weights, compare, in_layout_of, misfit, put_weights
from onward.weights.pretrained import adapter_differences
from onward.weights.sources import only_modules, origin, read_source, weights_of, write_weights

# On each submodule that has taken weights. Unlike a table of ours, it survives `copy.deepcopy`.
_MARK = "_onward_weights"


class StartingWeights:
    """Puts the source's weights into the modules that the script offers, until its first loop."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._paths = attempt, attempt.folder.pinned
        self._token = time.time_ns()  # tells this run's marks from those of an earlier one
        self._path = ""  # of the source's checkpoint
        self._fields: dict[str, Weights] = {}
        self._is_copied = False
        self._names: dict[nn.Module, str | None] = {}  # every module offered, and its tracked name
        self._taken: dict[nn.Module, tuple[str, Fit]] = {}
        self._is_over = False
        asked = attempt.settings.weights
        self._beginning = starting_copy.read_beginning(self._paths, bool(asked))
        if not self._is_new:
            self._open_for_resume(asked)
        elif asked:
            self._open_for_start(asked)

    @property
    def _is_new(self) -> bool:
        return self._attempt.resume_point.saved is None

    def _open_for_start(self, asked: str) -> None:
        before = self._beginning if self._beginning and self._beginning.source == asked else None
        if before and before.is_this_launch:
            # A restart must not pick up what a source that is still training has saved since.
            self._read_copy()
            return
        try:
            self._read_source(asked)
        except OnwardError as error:
            if not before:
                raise type(error)(f"--weights {asked}: {error}") from None
            self._attempt.say(f"{error} Using this run's own copy of {before.path}.")
            self._read_copy()

    def _open_for_resume(self, asked: str | None) -> None:
        if not self._beginning and starting_copy.folder_of(self._paths).exists():
            # The journal has lost the event, but the copy is all that a resume needs.
            name = starting_copy.NAME
            self._beginning = starting_copy.Beginning(asked or name, name, True, False)
        began = self._beginning
        if asked and not (began and _is_same(asked, began)):
            raise UsageError(
                f"--weights is {asked}, but {self._attempt.folder.path} was begun with "
                f"{began.source if began else 'none'}, and goes on from its saved state. "
                "Leave the setting out, or begin a new run."
            )
        try:
            if began:
                self._read_copy()
        except OnwardError as error:
            if began and began.untracked:
                raise CheckpointError(
                    f"A module that is not tracked needs this run's starting weights. {error} "
                    "Put back a copy of them, or begin a new run."
                ) from None
            self._attempt.say(f"{error} Going on from the saved state alone.")

    def _read_source(self, asked: str) -> None:
        spec, choice = split_source(asked, Choice())
        place = locate(spec, choice=choice) if is_url(spec) else _locate(spec, self._attempt)
        with read_once(place):
            loaded = read_source(place, choice, only_modules)
        self._fields, self._path = weights_of(loaded), with_urls(loaded.path)

    def _read_copy(self) -> None:
        assert self._beginning
        loaded = read_source(self._attempt.folder.path, Choice(starting_copy.NAME), only_modules)
        self._fields = {field: loaded[field] for field in loaded}
        self._path, self._is_copied = self._beginning.path, True

    def offer(self, module: nn.Module, name: str | None) -> None:
        """Fill a module that the script has prepared (`name` is None) or tracked under a name."""
        module = unwrap(module)
        if not self._fields or not module.state_dict():
            return
        self._names[module] = name or self._names.get(module)
        held = self._held_by(module)
        if name and name in self._fields and name not in held:
            self._take(module, name, in_layout_of(module, self._fields[name]))
        elif not held:
            fields = {field: in_layout_of(module, item) for field, item in self._fields.items()}
            if (field := self._best_fit(module, fields)) is not None:
                self._take(module, field, fields[field])

    def _held_by(self, module: nn.Module) -> set[str]:
        """Return the fields that the module has, from a part, a parent or what it is a copy of."""
        marks = (vars(part).get(_MARK, (None, None)) for part in module.modules())
        return {field for token, field in marks if token == self._token}

    def _best_fit(self, module: nn.Module, fields: dict[str, Weights]) -> str | None:
        """Choose a field of the source. Among equal fits, the modules take them in turn."""
        fits = {field: compare(module, weights) for field, weights in fields.items()}
        ranks = {
            field: (bool(fit.extra), len(fit.missing), field in self._used())
            for field, fit in fits.items()
            if fit.usable
        }
        return min(ranks, key=lambda field: ranks[field], default=None)

    def _used(self) -> set[str]:
        return {field for field, _ in self._taken.values()}

    def _take(self, module: nn.Module, field: str, weights: Weights) -> None:
        if not self._is_new and not compare(module, weights).usable:
            return  # The model has been changed, which the saved state will be the one to say.
        where = origin(self._path, field)
        fit = put_weights(module, weights, where, allow_extra=True)
        self._taken[module] = field, fit
        for part in module.modules():
            vars(part)[_MARK] = self._token, field
        if self._is_new:
            self._attempt.say(f"{self._label(module)} begins with the weights of {where}: {fit}")
            for difference in adapter_differences(module, Path(self._path)):
                self._attempt.say(f"the adapter will not act as it was trained: {difference}")

    def _label(self, module: nn.Module) -> str:
        return self._names[module] or type(module).__name__

    def _passed_over(self) -> list[nn.Module]:
        return [module for module in self._names if not self._held_by(module)]

    def require(self) -> None:
        """Raise if weights were asked for that have gone nowhere, or only nearly fit a module."""
        if not self._fields or not self._is_new:
            return
        if not self._names:
            raise UsageError(
                "--weights was given, but the script has no module to take them. "
                "Pass the model to run.prepare or run.track before the loop."
            )
        unused = [field for field in self._fields if field not in self._used()]
        pairs = [(m, f, compare(m, self._fields[f])) for m in self._passed_over() for f in unused]
        if pairs:
            module, field, fit = max(pairs, key=lambda pair: _likeness(pair[2]))
            if not self._taken or fit.loaded or fit.misshapen:
                raise misfit(fit, origin(self._path, field), self._label(module))

    def loop_begins(self) -> None:
        """Check and journal what was taken, on entering the first loop."""
        if self._is_over:
            return
        self.require()
        is_to_record = self._is_new and self._attempt.group.is_rank_zero
        if is_to_record and self._fields:
            self._report()
            self._record()
        elif is_to_record and self._beginning:  # An earlier launch had weights, and saved nothing.
            self._attempt.store.log_event(Event.WEIGHTS, {"step": 0, "source": None})
            shutil.rmtree(starting_copy.folder_of(self._paths), ignore_errors=True)
        self._fields, self._names, self._taken, self._is_over = {}, {}, {}, True

    def _report(self) -> None:
        for module in self._passed_over():
            self._attempt.say(
                f"{self._label(module)} keeps its initial weights: the source has none for it"
            )
        for field in self._fields:
            if field not in self._used():
                self._attempt.say(f"no module takes the weights of {origin(self._path, field)}")

    def _record(self) -> None:
        if not self._is_copied:
            with self._attempt.status.during(Phase.SAVE):
                starting_copy.write_copy(self._paths, lambda p: write_weights(self._fields, p))
        tracked = {part for m, name in self._names.items() if name for part in m.modules()}
        modules = [
            {"module": self._label(module), "field": field, "missing": list(fit.missing)}
            for module, (field, fit) in self._taken.items()
        ]
        facts = {"step": 0, "source": self._attempt.settings.weights, "path": self._path}
        facts |= {"untracked": not tracked.issuperset(self._taken)}
        self._attempt.store.log_event(Event.WEIGHTS, {**facts, "modules": modules})


def _likeness(fit: Fit) -> tuple[int, int]:
    return len(fit.loaded), len(fit.misshapen)


def _is_same(asked: str, began: starting_copy.Beginning) -> bool:
    """Tell whether a source is the one that the run began with, perhaps spelt otherwise."""
    spellings = {os.path.abspath(os.path.expanduser(s)) for s in (began.source, began.path)}
    return os.path.abspath(os.path.expanduser(asked)) in spellings


def _locate(spec: str, attempt: Attempt) -> Path:
    """Find a source as the user meant it at the launch, before this run had a folder."""
    paths = RunPaths(attempt.folder.path)
    launched_in = Path(read_record(paths.record).command.cwd)
    if not os.path.exists(spec) and os.path.exists(launched_in / spec):
        spec = str(launched_in / spec)  # The script has changed its working folder.
    root = runs_root(resolve(load_saved(paths.config).tree), attempt.settings.root)
    if Path(spec).name != LATEST or os.path.exists(spec):
        place = locate(spec, root)
    elif spec == LATEST or (place := locate(spec, root)) == paths.root:
        place = _run_before(paths.root, root)
    if place == paths.root:
        raise UsageError("That is this run itself. Name another run, a checkpoint or a file.")
    return place


def _run_before(own: Path, root: Path) -> Path:
    """Find the latest other run that has saved something, of the same model if there is one."""
    saved = [
        run
        for run in all_runs(root)
        if run != own
        and (Checkpoints(RunPaths(run).checkpoints).by_step() or holds_other_files(run))
    ]
    if not saved:
        raise UsageError(f"No other run in {root} has a checkpoint. Give the source's path.")
    siblings = [run for run in saved if run.parent == own.parent]
    return (
        siblings[-1] if siblings else max(saved, key=lambda r: RunPaths(r).record.stat().st_mtime)
    )
