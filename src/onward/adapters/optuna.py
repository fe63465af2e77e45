"""Makes each trial of Optuna's a run, and takes a restarted script through the same trials.

A restart or a resume runs the study from its beginning. `trials.jsonl`, in the first run's folder,
has what each trial was given and has reported, by the order in which the script asked for them. So
the trial that is asked for in that place gets the same again, whatever the sampler would suggest.
If the study's storage has outlived the process, it is the stored trial itself: one that was running
goes on, and one that is over runs through the script without writing to the storage.
"""

import base64
import contextlib
import functools
import json
import os
import sys
import threading
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import numpy
import optuna
from optuna.distributions import BaseDistribution, distribution_to_json, json_to_distribution
from optuna.study import _optimize
from optuna.trial import FrozenTrial, TrialState

from onward.errors import UsageError
from onward.format import TrialKey
from onward.introspect.frames import is_function, read_locals
from onward.protocol.messages import FIRST_RUN_VARIABLE
from onward.runs import durable
from onward.runs.lines import Entry, read_entries
from onward.runs.paths import RunPaths
from onward.runs.sweep import Place
from onward.worker.trials import Outcome, SweepFolder, Trial

_OUTCOMES = {
    TrialState.COMPLETE: Outcome.COMPLETE,
    TrialState.PRUNED: Outcome.PRUNED,
    TrialState.FAIL: Outcome.FAILED,
}
_MARK = "_onward_trial"  # on each of Optuna's trials that is followed
_SAMPLER_DEPTH = 4  # how far into a sampler its generators are looked for


class _Log:
    """Reads and appends to `trials.jsonl`. Entries wait in memory until a run has started."""

    def __init__(self) -> None:
        self._earlier: dict[int, list[Entry]] = {}
        self._source: tuple[int, Path] | None = None  # the process that has read it, and where
        self._waiting: list[Entry] = []

    def earlier(self) -> dict[int, list[Entry]]:
        """Return what earlier attempts have written, by trial. Each fork reads it anew."""
        folder = SweepFolder.path or os.environ.get(FIRST_RUN_VARIABLE)
        if folder and self._source != (source := (os.getpid(), Path(folder))):
            self._source = source
            found: dict[int, list[Entry]] = defaultdict(list)
            for entry in read_entries(RunPaths(Path(folder)).trials):
                found[entry.get(TrialKey.TRIAL, -1)].append(entry)
            self._earlier = dict(found)
            self._waiting = [e for e in self._waiting if e[TrialKey.TRIAL] not in found]
        return self._earlier

    def add(self, entry: Entry, wait: bool) -> None:
        self._waiting.append(entry)
        self.write(wait)

    def write(self, wait: bool) -> None:
        """Write what is waiting. What the disk refuses goes out with the next."""
        if SweepFolder.path and SweepFolder.is_ours and self._waiting:
            # The first newline ends a line that a power cut has torn.
            text = "\n" + "\n".join(json.dumps(entry) for entry in self._waiting) + "\n"
            with contextlib.suppress(OSError):
                durable.append(RunPaths(SweepFolder.path).trials, text.encode(), wait=wait)
                self._waiting.clear()


class _Process:
    log = _Log()
    asked = 0  # trials so far
    latest: "Followed | None" = None  # the one that the script has last dealt with
    is_patched = False


class Followed(Trial):
    """One of Optuna's trials, with its place among those that the script has asked for."""

    is_stored = True

    def __init__(self, trial: optuna.Trial) -> None:
        self.trial, self.order = trial, _Process.asked
        self.given = dict(trial.params)  # the values that the script has been told so far
        self.repeated: set[int] = set()  # steps that an earlier attempt has reported
        self.recorded: dict[str, Entry] = {}  # by parameter, of an earlier attempt
        self.ended: Outcome | None = None
        self._was_pruned = False
        self._replayed_in: int | None = None  # a process id
        _Process.asked += 1
        _Process.latest = vars(trial)[_MARK] = self

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # A trial may be copied or pickled, and its copy is not followed.

    @property
    def is_over(self) -> bool:
        """Whether the storage has this trial as finished, and so takes nothing more for it."""
        return self.trial._cached_frozen_trial.state.is_finished()

    def describe(self) -> Place:
        values = ", ".join(f"{name}={value!r}" for name, value in self.given.items())
        return Place(f"trial {self.order} with {values}" if values else f"trial {self.order}")

    def outcome(self) -> Outcome | None:
        return self.ended

    def begin_run(self) -> None:
        self.replay()
        _Process.log.write(wait=True)
        if self._was_pruned:
            self._add_remaining_parameters()
            raise optuna.TrialPruned("It was pruned in an earlier attempt.")

    def _add_remaining_parameters(self) -> None:
        """Give the study the parameters that the script will not get to ask for."""
        for name, entry in self.recorded.items():
            if name not in self.trial.params and entry[TrialKey.DISTRIBUTION]:
                self.trial._suggest(name, json_to_distribution(entry[TrialKey.DISTRIBUTION]))

    def note(self, facts: Entry, wait: bool = True) -> None:
        _Process.log.add({TrialKey.TRIAL: self.order, **facts}, wait)

    def note_identity(self) -> None:
        facts = {TrialKey.STUDY: self.trial.study.study_name, TrialKey.NUMBER: self.trial.number}
        for frame in _frames():
            if frame.f_code is _optimize._optimize_sequential.__code__:
                facts[TrialKey.ASKED_FOR] = read_locals(frame, ["n_trials"]).get("n_trials")
                break
        self.note(facts)

    def note_parameter(self, name: str) -> None:
        distribution, sampler = self.trial.distributions[name], self.trial.study.sampler
        facts = {
            TrialKey.PARAMETER: name,
            TrialKey.DISTRIBUTION: _dump_distribution(distribution),
            TrialKey.VALUE: distribution.to_internal_repr(self.trial.params[name]),
            TrialKey.GENERATORS: [_dump_generator(each) for each in _generators(sampler)],
        }
        self.note(facts)

    def replay(self) -> None:
        """Give the trial what an earlier attempt has recorded for it, if anything."""
        entries = _Process.log.earlier().get(self.order)
        if not entries or self._replayed_in == os.getpid():
            return
        self._replayed_in = os.getpid()
        trial, study = self.trial, self.trial.study
        _drop_inherited_connections(study)
        stored = _stored(study, self.order)
        if not stored:
            stored = study._storage.get_trial(trial._trial_id)
            if stored.state.is_finished():  # The template's own trial has failed since.
                stored = study._storage.get_trial(study._storage.create_new_trial(study._study_id))
        if stored.state == TrialState.RUNNING:
            _fill(study, stored, entries)
        optuna.Trial.__init__(trial, study, stored._trial_id)
        self.note_identity()
        self.repeated = set(trial._cached_frozen_trial.intermediate_values)
        self._was_pruned = any(TrialKey.PRUNED in entry for entry in entries)
        self.recorded = {e[TrialKey.PARAMETER]: e for e in entries if TrialKey.PARAMETER in e}
        for entry in self.recorded.values():
            states = entry[TrialKey.GENERATORS]
            for generator, state in zip(_generators(study.sampler), states, strict=False):
                _load_generator(generator, state)


def _stored(study: optuna.Study, order: int) -> FrozenTrial | None:
    """Find a recorded trial in the study. One whose failure has ended the script is tried anew."""
    earlier = _Process.log.earlier()
    entries = earlier.get(order, [])
    known = [entry for entry in entries if TrialKey.NUMBER in entry]
    if not known or known[-1][TrialKey.STUDY] != study.study_name:
        return None
    trials, number = (
        study._storage.get_all_trials(study._study_id, False),
        known[-1][TrialKey.NUMBER],
    )
    if number >= len(trials) or (found := trials[number]).state == TrialState.WAITING:
        return None
    values = {e[TrialKey.PARAMETER]: e[TrialKey.VALUE] for e in entries if TrialKey.PARAMETER in e}
    is_same = all(
        found.distributions[name].to_internal_repr(found.params[name]) == values[name]
        for name in values.keys() & found.params.keys()
    )
    is_to_retry = found.state == TrialState.FAIL and order + 1 not in earlier
    return found if is_same and not is_to_retry else None


def _fill(study: optuna.Study, stored: FrozenTrial, entries: list[Entry]) -> None:
    """Put into the storage the reports and attributes that it lacks of a running trial."""
    storage, trial_id = study._storage, stored._trial_id
    for entry in entries:
        if (step := entry.get(TrialKey.STEP)) is not None:
            if step not in stored.intermediate_values:
                storage.set_trial_intermediate_value(trial_id, step, entry[TrialKey.VALUE])
        elif TrialKey.ATTRIBUTE in entry:
            storage.set_trial_user_attr(trial_id, entry[TrialKey.ATTRIBUTE], entry[TrialKey.VALUE])


def _drop_inherited_connections(study: optuna.Study) -> None:
    """Leave the template's connections to a database alone: a killed fork may have spoilt them."""
    backend = getattr(study._storage, "_backend", study._storage)
    if (engine := getattr(backend, "engine", None)) and engine.url.database not in (
        None,
        ":memory:",
    ):
        engine.dispose(close=False)


def _dump_distribution(distribution: BaseDistribution) -> str | None:
    """Return its JSON, or None if it does not come back from that, as a choice of classes."""
    with contextlib.suppress(TypeError, ValueError), warnings.catch_warnings(action="ignore"):
        text = distribution_to_json(distribution)
        return text if json_to_distribution(text) == distribution else None
    return None


def _generators(holder: object, depth: int = _SAMPLER_DEPTH) -> Iterator[numpy.random.RandomState]:
    """Yield a sampler's random generators, and those of the samplers in it."""
    if isinstance(generator := getattr(holder, "rng", holder), numpy.random.RandomState):
        yield generator
    elif depth and not isinstance(holder, optuna.Study | type | ModuleType):
        for _, value in sorted(getattr(holder, "__dict__", {}).items()):
            yield from _generators(value, depth - 1)


def _dump_generator(generator: numpy.random.RandomState) -> list[Any]:
    name, key, *rest = generator.get_state()
    return [name, base64.b64encode(numpy.asarray(key, "<u4").tobytes()).decode(), *rest]


def _load_generator(generator: numpy.random.RandomState, state: list[Any]) -> None:
    name, key, position, has_gauss, gauss = state
    words = numpy.frombuffer(base64.b64decode(key), "<u4")
    generator.set_state((name, words, position, has_gauss, gauss))


def current() -> Followed | None:
    """Return the trial that this call lies in."""
    if not _Process.is_patched:
        patch()
        if trial := _trial_on_stack():
            followed = Followed(trial)
            followed.note_identity()
            for name in trial.params:
                followed.note_parameter(name)
    latest = _Process.latest
    if not latest or latest.ended:
        return None
    if threading.current_thread().name.startswith("ThreadPoolExecutor"):
        raise UsageError(
            "This study runs its trials in threads, but a process has one run at a time. "
            "Set n_jobs=1, and launch the script several times on one storage."
        )
    return latest


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _trial_on_stack() -> optuna.Trial | None:
    for frame in _frames():
        code = frame.f_code
        names = (*code.co_varnames, *code.co_cellvars)
        values = read_locals(frame, names) if is_function(frame) else frame.f_globals
        if trials := [value for value in values.values() if type(value) is optuna.Trial]:
            return trials[-1]
    return None


def _followed(trial: object) -> Followed | None:
    followed: Followed | None = getattr(trial, _MARK, None)
    return followed


# Each of these wraps the function of Optuna's that it gets as `original`.


def _create_study(
    original: Callable[..., optuna.Study], *values: Any, **options: Any
) -> optuna.Study:
    """Load a study that an earlier attempt has made, where Optuna would refuse its name."""
    names = {e.get(TrialKey.STUDY) for entries in _Process.log.earlier().values() for e in entries}
    if options.get("study_name") in names - {None}:
        options["load_if_exists"] = True
    return original(*values, **options)


def _optimize_study(
    original: Callable[..., None],
    study: optuna.Study,
    func: Callable[..., Any],
    n_trials: int | None = None,
    *values: Any,
    **options: Any,
) -> None:
    """Ask for as many trials as at first, if the script has subtracted the stored ones."""
    if n_trials is not None and _stored(study, _Process.asked):
        entries = _Process.log.earlier()[_Process.asked]
        n_trials = max(n_trials, *(entry.get(TrialKey.ASKED_FOR) or 0 for entry in entries))
    original(study, func, n_trials, *values, **options)


def _ask(
    original: Callable[..., optuna.Trial],
    study: optuna.Study,
    fixed_distributions: dict[str, BaseDistribution] | None = None,
) -> optuna.Trial:
    stored = _stored(study, _Process.asked)
    study._thread_local.cached_all_trials = None
    trial = optuna.Trial(study, stored._trial_id) if stored else original(study)
    followed = Followed(trial)
    followed.given = {}
    if followed.order in _Process.log.earlier():
        followed.replay()
    else:
        followed.note_identity()
    for name, distribution in (fixed_distributions or {}).items():
        trial._suggest(name, distribution)
    return trial


def _suggest(
    original: Callable[..., Any], trial: optuna.Trial, name: str, distribution: BaseDistribution
) -> Any:
    if not (followed := _followed(trial)):
        return original(trial, name, distribution)
    recorded = followed.recorded.get(name)
    if recorded:  # As for a trial that was enqueued.
        value = distribution.to_external_repr(recorded[TrialKey.VALUE])
        trial._fixed_params = {**trial._fixed_params, name: value}
    value = original(trial, name, distribution)
    if not recorded and name not in followed.given:
        followed.note_parameter(name)
    followed.given[name], _Process.latest = value, followed
    return value


def _report(original: Callable[..., None], trial: optuna.Trial, value: float, step: int) -> None:
    followed = _followed(trial)
    if followed and (followed.is_over or step in followed.repeated):
        return
    is_new = step not in trial._cached_frozen_trial.intermediate_values
    original(trial, value, step)
    if followed and is_new:
        followed.note({TrialKey.STEP: int(step), TrialKey.VALUE: float(value)}, wait=False)


def _should_prune(original: Callable[..., bool], trial: optuna.Trial) -> bool:
    followed = _followed(trial)
    return not (followed and followed.is_over) and original(trial)


def _set_user_attr(
    original: Callable[..., None], trial: optuna.Trial, key: str, value: Any
) -> None:
    followed = _followed(trial)
    if followed and followed.is_over:
        return
    original(trial, key, value)
    with contextlib.suppress(TypeError, ValueError):  # Storage in memory takes any object.
        if followed:
            facts = {TrialKey.ATTRIBUTE: key, TrialKey.VALUE: json.loads(json.dumps(value))}
            followed.note(facts, wait=False)


def _tell(
    original: Callable[..., Any], study: optuna.Study, trial: Any, *values: Any, **options: Any
) -> Any:
    """Hear of a trial's end, from the script or from `optimize`."""
    latest = _Process.latest
    is_latest = latest and isinstance(trial, int) and trial == latest.trial.number
    if not (followed := latest if is_latest else _followed(trial)):
        return original(study, trial, *values, **options)
    if followed.is_over:
        options["skip_if_finished"] = True
    result = original(study, trial, *values, **options)
    followed.ended = _OUTCOMES.get(study._storage.get_trial(followed.trial._trial_id).state)
    return result


def _tell_in_optimize(
    original: Callable[..., Any], study: optuna.Study, trial: optuna.Trial, **options: Any
) -> Any:
    """Record a pruning before the storage has it: the script cannot come to it a second time."""
    if options.get("state") == TrialState.PRUNED and (followed := _followed(trial)):
        followed.note({TrialKey.PRUNED: True})
    return _tell(original, study, trial, **options)


def patch() -> None:
    """Follow every trial from now on."""
    if _Process.is_patched:
        return
    _Process.is_patched = True
    _wrap(optuna, "create_study", _create_study)
    _wrap(optuna.study, "create_study", _create_study)
    _wrap(optuna.Study, "optimize", _optimize_study)
    _wrap(optuna.Study, "ask", _ask)
    _wrap(optuna.Study, "tell", _tell)
    _wrap(_optimize, "_tell_with_warning", _tell_in_optimize)
    _wrap(optuna.Trial, "_suggest", _suggest)
    _wrap(optuna.Trial, "report", _report)
    _wrap(optuna.Trial, "should_prune", _should_prune)
    _wrap(optuna.Trial, "set_user_attr", _set_user_attr)


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, wrapped)
