"""Begins a run from another's state at some step, for `onward fork`.

The fork's folder gets the parent's checkpoint, curves and decisions, and the history of its config
as `changed` events. From then on it is a run like any other, and needs its parent no more. If the
checkpoint lies before the step, `runs/stages.py` has the steps up to there made as they were.
"""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onward.config.layers import dump, load_files, load_saved, resolve
from onward.config.merging import SETTINGS_SECTION
from onward.config.overrides import parse_override
from onward.config.settings import Settings, flag, tidy
from onward.config.tree import Tree, changes, dotted, leaves
from onward.errors import OnwardError, UsageError
from onward.format import PARENT, Best, Event, Fixed, JobKind, RunState
from onward.jobs.kinds import job_for
from onward.jobs.launches import resumed_launch
from onward.protocol.target import calls_fit, calls_start, split_target
from onward.runs import durable, recovery
from onward.runs.journal import DECISIONS, Journal, read_journal
from onward.runs.launch import Launch
from onward.runs.lines import Entry, row_at
from onward.runs.lock import RunLock
from onward.runs.paths import BEST, INCOMING, RunPaths, step_of
from onward.runs.provenance import changed_since, script_texts
from onward.runs.record import Command, Parent, Record, read_record
from onward.runs.remote import Extent, discard, is_url, local_copy
from onward.runs.secrets import References, with_secrets
from onward.runs.series import losses_in
from onward.runs.stages import changes_in, config_at, is_staged
from onward.runs.status import read_status
from onward.runs.sweep import read_membership
from onward.store.checkpoints import Checkpoints, Damaged, Manifest, read_manifest
from onward.store.copying import copy_curves, copy_state, redirect_paths

# These name the parent itself.
_NOT_INHERITED = ("name", "mirror")
# Seconds within which a live run has rewritten its record, and the pause between two looks.
_RECORD_LAG, _POLL = 4.0, 0.1
_MOST_NAMED = 5
# What may be a script's way to the config, under any name for its run, and what surely is.
_MAY_READ_CONFIG = re.compile(rb"\.config\b|\bTrainer\b")
_READS_CONFIG = re.compile(rb"run\.config\b")


def check_forkable(run: RunPaths, record: Record, name: str, verb: str) -> None:
    """Refuse a run whose script cannot be launched for it alone, or has no steps to go on from."""
    # Such a program could not be stopped after a step, and would overwrite its own results.
    if not record.fixed or record.command.kind in (JobKind.SPLITS, JobKind.CYCLE):
        raise UsageError(
            f"{name} has no steps of Onward's loop to {verb}. That takes one script which calls "
            "onward.start, or leaves its loop to Transformers, Lightning or Keras. "
            "`onward logs` shows what this run has printed."
        )
    if (found := read_membership(run.root)) and (found.trial or found.number):
        raise several_runs(name, verb)


def several_runs(name: str, verb: str) -> UsageError:
    return UsageError(
        f"{name} is one of several runs that its script makes, and the script cannot be "
        f"launched for that one alone. Run it by itself with the same values, and {verb} that."
    )


def decisions_in(events: Sequence[Entry]) -> list[Entry]:
    """Return the decisions that have shaped the run's steps."""
    decisions: list[Entry] = []
    dropped_from = None
    for entry in events:
        # A failed run drops its decisions for the next launch. Until then they are still in force.
        if entry["event"] == Event.LAUNCH and dropped_from is not None:
            decisions = [decision for decision in decisions if decision["step"] < dropped_from]
            dropped_from = None
        elif not isinstance(entry.get("step"), int):
            continue
        elif entry["event"] == Event.DECISIONS_DROPPED:
            dropped_from = entry["step"]
        elif entry["event"] in DECISIONS:
            decisions.append(entry)
    return decisions


def write_fork(
    copy: RunPaths, like: Record, parent: Parent, start: Manifest | None, events: Sequence[Entry]
) -> None:
    """Make copied state a run of its own, by a journal of these events and a record."""
    journal = Journal(copy.journal)
    for entry in events:
        journal.write(**entry)
    journal.sync()
    record = Record(
        like.command,
        round(time.time(), 3),
        keywords=like.keywords,
        fixed=like.fixed,
        state=RunState.STOPPED,
        best=_best_in(copy, like),
        parent=parent,
    )
    if start:
        record = replace(record, step=start.step, epoch=start.epoch, saved_step=start.step)
    durable.replace_file(copy.record, record.render())


def first_events(events: Sequence[Entry], parent: Parent, losses: Entry) -> list[Entry]:
    """Return how a fork's journal begins: with its starting weights, if any, and its parent."""
    weights = [entry for entry in events if entry["event"] == Event.WEIGHTS]
    return [*weights[-1:], {"event": Event.FORKED, **PARENT.dump(parent), "losses": losses}]


def _best_in(copy: RunPaths, like: Record) -> dict[str, Any] | None:
    with contextlib.suppress(Damaged):
        if like.best:
            saved, metric = read_manifest(copy.checkpoints / BEST), like.best[Best.METRIC]
            return like.best | {Best.VALUE: saved.metrics.get(metric), Best.STEP: saved.step}
    return None


def fork_launch(
    run: RunPaths,
    name: str,
    step: int | None,
    files: Sequence[Path],
    overrides: Sequence[str],
    flags: Mapping[str, Any],
) -> Launch:
    """Check all that can be known beforehand, and return the launch of a fork. It makes no folder.

    `name` is the parent's path, or its URL if `run` is a download. Like `resumed_launch`, this
    enters the folder that the parent was launched from, unless this machine lacks it.
    """
    record = read_record(run.record)
    check_forkable(run, record, name, "fork")
    if (found := read_membership(run.root)) and found.others:
        raise several_runs(name, "fork")
    _check_step(run, name, step)
    files = [file.expanduser().absolute() for file in files]
    launch = resumed_launch(run, files, overrides, _project_for(record.command, name))
    saved = run.config_copy if recovery.config_as_written(run) else run.config
    before = load_saved(saved, script=launch.script).tree
    named = {dotted(parse_override(text).names) for text in overrides}
    named |= {dotted(path) for path, _ in leaves(load_files(files).tree)}
    named |= {f"{SETTINGS_SECTION}.{key}" for key in tidy(flags)}
    tree = _without(launch.tree, [k for k in _NOT_INHERITED if not _is_named(_key(k), named)])
    launch = replace(launch, tree=tree).with_flags(flags)
    if "root" not in launch.given({}):
        launch = launch.with_flags({"root": record.keywords.get("root")})
    _check_settings(run, record, name, launch, replace(launch, tree=before).given(record.keywords))
    fork = Fork(run, record, name, step, launch, before, named)
    if (url := Settings.of(launch.given({})).mirror) and (mirrored := _outline_of(url)):
        fork.check_holds_fork(RunPaths(mirrored), url)
    return replace(launch, origin=fork.fill)


def _project_for(command: Command, name: str) -> str:
    """Return the folder that the parent was launched from, or else this one if it can stand in."""
    if os.path.isdir(command.cwd):
        return command.cwd
    try:
        job_for(command).script_of(replace(with_secrets(command), cwd=os.getcwd()))
    except UsageError as error:
        raise UsageError(
            f"{name} was launched from {command.cwd}, which is not there. "
            f"Fork it from the folder that has taken that one's place. Here: {error}"
        ) from None
    return os.getcwd()


def _outline_of(url: str) -> Path | None:
    with contextlib.suppress(OnwardError):  # It is empty, or the launch will say what is wrong.
        return local_copy(url, Extent.OUTLINE)
    return None


def _key(setting: str) -> str:
    return f"{SETTINGS_SECTION}.{setting}"


def _is_named(key: str, named: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{name}.") for name in named)


def _without(tree: Tree, settings: Collection[str]) -> Tree:
    section = tree.get(SETTINGS_SECTION)
    if not isinstance(section, Mapping):
        return tree
    return tree | {SETTINGS_SECTION: {k: v for k, v in section.items() if k not in settings}}


def _check_step(run: RunPaths, name: str, step: int | None) -> None:
    """Refuse a step that the run has not come to. A live run's record may be seconds behind."""
    saved = [step_of(path.name) or 0 for path in Checkpoints(run.checkpoints).by_step()]
    if step is None and not saved:
        raise _nothing_saved(name)
    deadline = time.monotonic() + _RECORD_LAG
    while (step or 0) > (reached := max([(status := read_status(run.root)).record.step, *saved])):
        if status.state != RunState.RUNNING or is_url(name) or time.monotonic() > deadline:
            if row_at(run.metrics, (step or 0) - 1):
                return
            raise UsageError(
                f"--step is {step}, but {name} has come only to step {reached}; "
                f"expected a step from 0 to {reached}."
            )
        time.sleep(_POLL)


def _nothing_saved(name: str) -> UsageError:
    return UsageError(
        f"{name} has no sound checkpoint to fork from. "
        "Give --step, and the steps up to there are made again from the beginning."
    )


def _check_settings(
    run: RunPaths, record: Record, name: str, launch: Launch, parents: Mapping[str, Any]
) -> None:
    given = launch.given(record.keywords)
    asked, before = Settings.of(given), Settings.of(parents)
    kept = {"seed": record.fixed[Fixed.SEED], "lanes": record.fixed[Fixed.LANES]}
    for setting, value in (kept | {"weights": before.weights}).items():
        if setting in given and getattr(asked, setting) != value:
            raise UsageError(
                f"{flag(setting)} is {given[setting]}, but {name} was begun with "
                f"{'none' if value is None else value}, and a fork keeps its parent's {setting}. "
                "Leave the setting out, or begin a new run with --weights."
            )
    if asked.mirror and asked.mirror in (before.mirror, name.rstrip("/")):
        raise UsageError(
            f"The mirror {asked.mirror} holds the parent, and a URL is for one run. "
            "Give the fork its own with --mirror, or --mirror off."
        )
    place = Path(asked.dir).expanduser() if asked.dir else launch.numbered_runs({})
    if place.resolve().is_relative_to(run.root.resolve()):
        raise UsageError(f"A fork cannot lie in its parent, {name}. Choose another --dir.")


@dataclass(frozen=True)
class Fork:
    """Holds what a fork is to be made of, until the supervisor has a folder for it."""

    run: RunPaths  # the parent's
    record: Record
    name: str
    step: int | None  # None for that of the newest sound checkpoint
    launch: Launch
    before: Tree  # the config that the parent has last run with
    named: Collection[str]  # the dotted keys and sections that the user has set

    def fill(self, root: Path, say: Callable[[str], None]) -> None:
        """Make a folder the fork, whole or not at all. One that is the fork already is left so."""
        copy, draft = RunPaths(root), RunPaths(root / INCOMING)
        try:
            if copy.record.exists():
                self.check_holds_fork(copy, str(root))
                return
            if any(not name.startswith(".") for name in os.listdir(root)):
                raise UsageError(f"{root} is not empty. Choose a new or empty folder for --dir.")
            lock = RunLock(copy)
            try:
                shutil.rmtree(draft.root, ignore_errors=True)  # A kill has left it.
                lines = self._write(draft, root)
                for path in sorted(draft.root.iterdir(), key=lambda path: path == draft.record):
                    durable.rename(path, root / path.name)
            finally:
                shutil.rmtree(draft.root, ignore_errors=True)
                lock.release()
                if not copy.record.exists():
                    _remove_if_empty(copy)
        except OSError as error:
            raise OnwardError(
                f"Cannot copy {error.filename or self.name} for the fork in {root}: "
                f"{error.strerror or error}. Mend that, or choose another --dir."
            ) from None
        finally:
            discard(self.run.root)
        for line in lines:
            say(line)

    def check_holds_fork(self, copy: RunPaths, name: str) -> None:
        """Refuse a folder or a mirror whose run is not this fork, from an earlier launch."""
        parent = read_record(copy.record).parent
        is_child = parent and parent.created == self.record.created
        if not (parent and is_child and self.step in (None, parent.step)):
            at = "" if self.step is None else f" at step {self.step}"
            raise UsageError(
                f"{name} holds a run that is no fork of {self.name}{at}. "
                f"Choose another {'--mirror' if is_url(name) else '--dir'}."
            )

    def _write(self, draft: RunPaths, root: Path) -> list[str]:
        """Write the fork's files, and return what the user should know of it."""
        run, start = self.run, copy_state(self.run, draft, self.step)
        if not start and self.step is None:
            raise _nothing_saved(self.name)
        saved = start.step if start else 0
        step = saved if self.step is None else self.step
        redirect_paths(draft, run.root, root)
        if start:
            copy_curves(run, draft, saved)
        # Read only now, so that it is not behind the checkpoint.
        events = list(read_journal(run.journal))
        references = self.launch.export_secrets()
        tree = references.in_config(self.launch.saved_tree)
        for path in (draft.config_copy, draft.config):
            durable.replace_file(path, dump(tree).encode())
        earlier, own, later = self._history(events, references, tree, step)
        then, now = self.record.command.cwd, self.launch.command.cwd
        edited = changed_since(run, self.record.launches, moved=(then, now))
        # What was skipped or split further on has its cause in the parent's course.
        follows = not (own or edited or self._overrules(events, later, step))
        follows &= self.record.state != RunState.FAILED
        decisions = [each for each in decisions_in(events) if each["step"] < step or follows]
        parent = Parent(self.name, self.record.created, step)
        first = first_events(events, parent, losses_in(row_at(run.metrics, step - 1)))
        like = replace(self.record, command=references.in_command(self.launch.command))
        write_fork(draft, like, parent, start, [*first, *decisions, *earlier, *own, *later])
        return [
            *self._describe_start(start, step, edited),
            *([] if now == then else [f"the script runs in {now}, as {then} is not there"]),
            *(f"from step {c['step']}: {c['key']}: {c['old']} -> {c['new']}" for c in own),
            *(f"from step {c['step']}, as in the parent: {c['key']}: {c['new']}" for c in later),
            *self._describe_files(draft, start, step),
            *self._describe_unread([c["key"] for c in own if not c["key"].startswith(_key(""))]),
        ]

    def _history(
        self, events: Sequence[Entry], references: References, tree: Tree, step: int
    ) -> tuple[list[Entry], list[Entry], list[Entry]]:
        """Return the config's changes: the parent's up to the step, the fork's, the parent's after.

        A key that the user has set stays so, whatever the parent did with it later.
        """
        before = references.in_config(self.before)
        history = config_at(before, events, 0)[1]
        named = {*self.named, *(key for key, _, _ in changes(before, tree))}
        earlier = [change for change in history if change["step"] <= step]
        later = [c for c in history if c["step"] > step and not _is_named(c["key"], named)]
        old, new = config_at(before, history, step)[0], config_at(tree, later, step)[0]
        own = [
            {"event": Event.CHANGED, "step": step, "key": key, "old": repr(was), "new": repr(now)}
            for key, was, now in changes(old, new)
            if is_staged(key)
        ]
        resolve(old)  # It may need a variable that the new one does not.
        return earlier, changes_in(own), later

    def _overrules(self, events: Sequence[Entry], later: Sequence[Entry], step: int) -> bool:
        """Tell whether the fork leaves out a change that the parent made after the step."""
        return len(config_at(self.before, events, step)[1]) > len(later)

    def _describe_start(self, start: Manifest | None, step: int, edited: str | None) -> list[str]:
        line = f"forking {self.name} at step {step}"
        if step == (start.step if start else 0):
            return [line]
        source = f"the checkpoint of step {start.step}" if start else "the beginning"
        lines = [f"{line}, after a replay from {source} under the parent's config"]
        if edited:
            lines.append(
                f"{edited} has changed since the parent's last launch, and the replay has that "
                "change. For one that holds only from the fork on, fork at a checkpoint's step."
            )
        return lines

    def _describe_files(self, draft: RunPaths, start: Manifest | None, step: int) -> list[str]:
        lines, script = [], self.launch.script
        best = self.record.best
        if best and best.get(Best.STEP, 0) > step > 0 and start:
            lines.append(
                f"the parent's best checkpoint is of step {best[Best.STEP]}, so the fork has none "
                f"until it beats the best {best[Best.METRIC]} up to step {step}"
            )
        since = start.time if start else self.record.created
        newer = [path.name for path in self.run.own_entries() if _modified(path) > since]
        if newer and step < read_status(self.run.root).record.step:
            more = f" and {len(newer) - _MOST_NAMED} more" if newer[_MOST_NAMED:] else ""
            lines.append(
                "the script's own files are copied as they are now, and these may hold later "
                f"steps: {', '.join(newer[:_MOST_NAMED])}{more}"
            )
        if script and calls_fit(script) and not calls_start(script):
            lines.append("what the script saves under a fixed path replaces the parent's files")
        return lines

    def _describe_unread(self, keys: Sequence[str]) -> list[str]:
        """Name the changed keys that, by its text, do not reach the script."""
        script, command = self.launch.script, self.launch.command
        if not (keys and script):
            return []
        if calls_fit(script) and not calls_start(script):
            return [
                f"{script.name} does not call onward.start, so it never sees "
                f"{', '.join(keys)}. Change the value in the script."
            ]
        if command.kind != JobKind.SCRIPT or split_target(command.words[0])[1]:
            return []  # A function or a pipeline is handed the config.
        text = b"\n".join(script_texts(script, Path(command.cwd)))
        if _MAY_READ_CONFIG.search(text):
            # That may be a model's. Hydra's keys are unlikely to be read from both configs.
            found = None if _READS_CONFIG.search(text) else read_membership(self.run.root)
            keys = [key for key in keys if found and key in found.parameters]
        if not keys:
            return []
        return [
            f"{script.name} does not seem to read run.config, so it never sees {', '.join(keys)}: "
            "--set changes neither its flags nor Hydra's config. "
            f"Have it read run.config.get({keys[0]!r}, ...), and fork again."
        ]


def _modified(path: Path) -> float:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return 0.0


def _remove_if_empty(copy: RunPaths) -> None:
    with contextlib.suppress(OSError):
        for path in (copy.lock, copy.holder):
            path.unlink(missing_ok=True)
        copy.root.rmdir()
