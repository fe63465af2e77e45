"""Opens and locks a run folder for one launch, and keeps its `run.json` up to date."""

import contextlib
import errno
import itertools
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from onward.config.layers import dump, load_saved
from onward.config.settings import Settings, flag
from onward.config.tree import changes
from onward.config.units import counted
from onward.errors import UsageError
from onward.format import FORMAT, Event, Fixed, RunState
from onward.runs import durable, recovery
from onward.runs.handle import FolderHandle
from onward.runs.journal import Journal
from onward.runs.launch import Launch
from onward.runs.lock import RunLock
from onward.runs.metrics import MetricsFile
from onward.runs.paths import RECOVERED, RunPaths
from onward.runs.places import unwritable
from onward.runs.provenance import LaunchPaths, record_edits, record_launch, recorded_sources
from onward.runs.record import Record, read_record
from onward.runs.secrets import References, variable_for_notify
from onward.runs.source_watch import SourceWatch, named_files
from onward.runs.stages import Stage, stage_at

_MOST_NAMED = 5
_LONGEST_STEM = 60  # characters, of up to four bytes each

# The settings that a run keeps for life, with their keys under `fixed`.
_FIXED_SETTINGS = {"seed": Fixed.SEED, "lanes": Fixed.LANES}


class RunFolder:
    """Holds a run folder for one launch: its lock, record, settings, journal and metrics.

    A launch goes through these calls in order:

    1. The constructor takes the lock, reads or creates `run.json`, and journals the launch.
    2. `adopt` adds the keywords that the script gave to `start`, which completes `settings`.
    3. `accept` stores this launch's command and config, once the saved state has loaded under them.
    4. `close` records how the launch ended, and frees the lock.

    Steps 2 and 3 repeat with each attempt. Any thread may call `update` and `follow`. `say` prints
    a message for the user.

    The folder may be moved or deleted meanwhile, and another may take its name. So whoever writes
    there uses the `pinned` paths, which lead to no other folder. `paths` has the present names.
    """

    record: Record

    def __init__(self, root: Path, launch: Launch, say: Callable[[str], None]) -> None:
        self.launch = launch
        self.stage: Stage | None = None  # that a fork is in; see `enter_stage`
        self.moves = 0  # how often `follow` has found the folder under another name
        self._known_as = root
        self.references = launch.export_secrets()
        self._arguments = self.references.in_words(sys.argv)
        self._tree = self.references.in_config(launch.saved_tree)
        self._stored_before: set[str] = set()  # secrets that an earlier release has stored
        self._following = threading.Lock()
        self.is_closed = False
        self._has_written_config = False
        self.say = say
        self._updating = threading.Lock()
        self._changes: list[tuple[str, Any, Any]] = []
        with contextlib.ExitStack() as undo:
            try:
                self.handle = FolderHandle(root)
                self.pinned = self.handle.pinned
                self._refuse_other_folders()
                self._lock = RunLock(self.pinned)
                undo.callback(self._lock.release)
                self._open()
            except OSError as error:
                raise unwritable(Path(error.filename or root).resolve(), error) from None
            undo.pop_all()
        if not self._lock.is_enforced:
            say(f"{root} has no file locks, so a second launch is kept out by a marker file alone")
        self.sources = SourceWatch()
        self.sources.add(named_files(launch.command.words, launch.command.cwd))
        self._provenance = threading.Thread(target=self._record_provenance, daemon=True)
        self._provenance.start()

    @property
    def paths(self) -> RunPaths:
        return RunPaths(self.handle.path)

    def _refuse_other_folders(self) -> None:
        """Refuse a folder that is no run's, but holds a file that a run would overwrite."""
        if not self.paths.record.exists() and not self.paths.journal.exists():
            for path in (self.paths.config, self.paths.metrics):
                if path.exists():
                    raise UsageError(
                        f"{self.paths.root} is no run folder, and a run would overwrite its "
                        f"{path.name}. Choose a new or empty folder for --dir."
                    )

    def _open(self) -> None:
        record = read_record(self.paths.record) if self.pinned.record.exists() else None
        self.journal = Journal(self.pinned.journal)
        self._complete_record(record)
        self._check_journal()
        self._config = recovery.config_as_written(self.pinned)
        self.metrics = MetricsFile(self.pinned)
        self.pinned.logs.mkdir(exist_ok=True)
        self.take_stop_request()  # One that is there already was meant for an earlier launch.
        self._check_replay()
        if self.record.saved_step is None and not self.record.parent:
            # With nothing saved the run starts from its beginning, and is bound by nothing.
            self.record = replace(self.record, fixed={})
            self.journal.drop_decisions(0)
        self._keywords = self.record.keywords
        self._resolve_settings({})
        if self.record.launches or (self.record.parent and self._config):
            self._compare_config()
        self._name_new_variables()
        self.journal.write(Event.LAUNCH, format=FORMAT, command=self._arguments, pid=os.getpid())
        launches = self.record.launches + 1
        self.update(
            state=RunState.RUNNING, launches=launches, host=socket.gethostname(), pid=os.getpid()
        )
        if self.record.saved_step is None or self.is_replaying:
            self.accept()

    @property
    def _first_own_step(self) -> int:
        return self.record.parent.step if self.record.parent else 0

    @property
    def is_replaying(self) -> bool:
        """Whether this is a fork that has yet to come to its step."""
        return (self.record.saved_step or 0) < self._first_own_step

    def _check_replay(self) -> None:
        """Refuse to make a parent's steps otherwise than the parent did."""
        if not self.is_replaying:
            return
        fork = f"{self.paths.root} is a fork that has yet to replay up to step"
        if not recovery.forking(self.pinned):
            raise UsageError(
                f"{fork} {self._first_own_step}, and has lost the journal that says how. "
                "Fork its parent again."
            )
        words = self.references.in_command(self.launch.command).words
        if words[1:] != self.references.in_words(self.record.command.words)[1:]:
            raise UsageError(
                f"{fork} {self._first_own_step}, under its parent's command. "
                "Go on with `onward resume`."
            )

    def enter_stage(self, step: int) -> None:
        """Put the config and the settings in force that a fork has from this step on."""
        self.stage = stage_at(self.pinned, self.record, self.launch.tree, step)
        self._resolve_settings(self._keywords_given)

    @property
    def stage_end(self) -> int | None:
        return self.stage.end if self.stage else None

    @property
    def launch_in_force(self) -> Launch:
        """The launch, with the config of the present stage."""
        return replace(self.launch, tree=self.stage.tree) if self.stage else self.launch

    def _complete_record(self, record: Record | None) -> None:
        """Create `run.json` if there is none, and take from the checkpoints what it lacks."""
        is_there = record is not None
        if record is None:
            launches = max(self.journal.launches, recovery.launches_recorded(self.pinned))
            command = self.references.in_command(self.launch.command)
            parent = recovery.journalled_parent(self.pinned)
            record = Record(command, round(time.time(), 3), launches, parent=parent)
        is_complete = record.saved_step is not None and record.fixed
        if saved := None if is_complete else recovery.newest_saved(self.pinned):
            record = replace(record, saved_step=saved.step, fixed=record.fixed or saved.fixed)
        self.record = record
        if is_there:
            return
        durable.replace_file(self.pinned.record, record.render())
        if saved and saved.fixed:
            seed = saved.fixed[Fixed.SEED]
            outcome = f"the seed ({seed}), lanes and threads are those in the checkpoint"
            self._report_loss(self.paths.record, "missing", outcome)
        elif saved or record.launches:
            self._report_loss(self.paths.record, "missing", "a new one is written")

    def _check_journal(self) -> None:
        if self.journal.launches < self.record.launches:
            damage = "incomplete" if self.journal.launches else "missing or empty"
        elif self.journal.damaged_lines:
            damage = f"damaged in {counted(self.journal.damaged_lines, 'line')}"
        else:
            return
        step = self.record.saved_step or 0
        outcome = f"any split or skip from step {step} on that it has lost is decided anew"
        self._report_loss(self.paths.journal, damage, outcome)

    def _compare_config(self) -> None:
        """Report how this launch's config differs from the one that the last launch ran with."""
        paths, damage, before = self.paths, recovery.config_damage(self.pinned), None
        if self._config:
            with contextlib.suppress(UsageError):
                before = load_saved(paths.config_copy).tree
        if damage:
            known = f"the last launch's config is known from {paths.config_copy.name}"
            unknown = "what has changed since the last launch is not known"
            self._report_loss(paths.config, damage, unknown if before is None else known)
        elif before is None:
            before, self._config = load_saved(paths.config).tree, paths.config.read_bytes()
        if before is not None:
            self._compare_with(before)

    def _report_loss(self, file: Path, damage: str, outcome: str) -> None:
        self.say(f"{file} is {damage}; {outcome}")
        facts: dict[str, object] = {"file": file.name, "cause": damage}
        if file == self.paths.journal:  # So that the next launch does not report it again.
            facts["launches"] = self.record.launches
        self.journal.write(Event.RECOVERED, **facts)

    def _compare_with(self, stored: Mapping[Any, Any]) -> None:
        """Report how the config differs from the stored one. A new secret is no change.

        A secret that an earlier release has stored, and that no variable holds, stays where it is,
        or the next resume would have to ask for it.
        """
        before = References({n: v for n, v in os.environ.items() if n not in self.references.made})
        before.learn(self.record.command, stored)
        self._stored_before = set(before.made.values())
        self.report_changes(changes(before.in_config(stored), self._tree))

    def _name_new_variables(self) -> None:
        made = dict(self.references.made)
        made.pop(variable_for_notify(self._tree) or "", None)  # A resume can do without.
        if names := [name for name, value in made.items() if value not in self._stored_before]:
            self.say(f"secrets are not stored; `onward resume` will need {', '.join(names)}")

    def adopt(
        self, keywords: Mapping[str, Any], ranks: int, threads: int, hash_seed: str | None = None
    ) -> None:
        """Take in what the script gave to `start`, and fix what is not fixed yet.

        `ranks` is the number of processes, and `threads` what torch would use in one alone.
        """
        given = self.launch.given(keywords)
        self._resolve_settings(keywords)
        is_unknown = self.record.saved_step is not None and not self.record.fixed
        if is_unknown and not given.keys() >= _FIXED_SETTINGS.keys():
            raise UsageError(
                f"{self.paths.root} has lost its run.json, and its checkpoints do not hold the "
                "seed and lanes. Put back a copy, or give both --seed and --lanes as they were: "
                "by default 0, and the number of processes."
            )
        if is_unknown:
            self.say("the run's thread count is not known, so the last bits may differ")
        lanes = self.settings.lanes if "lanes" in given else ranks
        if "OMP_NUM_THREADS" not in os.environ:
            # By lanes and not by processes: the result depends on it, and must not on their number.
            threads = max(1, threads // math.ceil(lanes / self.settings.nodes[1]))
        fixed: dict[str, Any] = {
            Fixed.SEED: self.settings.seed,
            Fixed.LANES: lanes,
            Fixed.THREADS: threads,
            Fixed.FORMAT: 1 if is_unknown else self.record.first_format,
        }
        if hash_seed is not None:
            fixed[Fixed.HASH_SEED] = hash_seed
        kept = {k: v for k, v in keywords.items() if k not in ("dir", "notify")}
        stored = self.references.in_config(kept)
        if self.record.fixed:
            self.report_changes(changes({"start": self._keywords}, {"start": stored}))
        self._keywords = stored
        self.update(fixed=fixed | self.record.fixed)
        self._resolve_settings(keywords)
        if self.record.saved_step is None:
            self.accept()

    def _resolve_settings(self, keywords: Mapping[str, Any]) -> None:
        """Compute `settings`, and refuse a seed or a number of lanes other than the run's own."""
        self._keywords_given = keywords
        given = self.launch_in_force.given(keywords)
        asked = Settings.of(given)
        stored = self.record.fixed
        fixed = {name: stored[key] for name, key in _FIXED_SETTINGS.items()} if stored else {}
        for name, value in fixed.items():
            if name in given and getattr(asked, name) != value:
                raise UsageError(
                    f"{flag(name)} is {given[name]}, but {self.paths.root} was begun with {value}, "
                    f"and a run keeps its {name}. Leave the setting out, or begin a new run."
                )
        self.settings = replace(asked, **fixed)
        self.metrics.feeds_tensorboard = self.settings.tensorboard

    def report_changes(self, found: list[tuple[str, Any, Any]]) -> None:
        """Print what differs from the launch before, and keep it for `accept` to journal."""
        for key, old, new in found:
            self.say(f"changed since the last launch: {key}: {old!r} -> {new!r}")
        self._changes += found

    def accept(self, step: int = 0) -> None:
        """Make this launch's command and config the run's own.

        This waits until the saved state has loaded, so that an override that does not fit the
        checkpoint leaves no trace. A fork's changes hold no earlier than from its own step.
        """
        step = max(step, self._first_own_step)
        for key, old, new in self._changes:
            self.journal.write(Event.CHANGED, step=step, key=key, old=repr(old), new=repr(new))
        self._changes.clear()
        if not self._has_written_config:
            tree = self.references.in_config(self.launch.saved_tree, but=self._stored_before)
            self._config = dump(tree).encode()
            with contextlib.suppress(OSError):
                self._write_config()
                self._has_written_config = True
        self.metrics.describe(step, self._arguments, self._tree)
        command = self.references.in_command(self.launch.command, but=self._stored_before)
        self.update(command=command, keywords=self._keywords)

    def _write_config(self) -> None:
        for path in (self.pinned.config_copy, self.pinned.config):
            durable.replace_file(path, self._config)

    def update(self, **fields: Any) -> None:
        """Change fields of the record, and rewrite `run.json` if any of them differs."""
        with self._updating:
            old, self.record = self.record, replace(self.record, **fields)
            if self.record != old:
                self.record = replace(self.record, updated=round(time.time(), 3))
                with contextlib.suppress(OSError):  # The next update writes all of it again.
                    durable.replace_file(self.pinned.record, self.record.render())

    def follow(self) -> None:
        """Notice what has become of the folder, and see to it that the run has one of its own.

        A move is only reported. If the folder is deleted, or another launch has taken it, the run
        goes on in a new one beside it. Raises an `OSError` if that cannot be made.
        """
        with self._following:
            if self.is_closed:
                return
            found = self.handle.find()
            if not found or not self._lock.is_held:
                self._switch_to_new_folder()
                self._note_move(
                    "was deleted or taken over, with its checkpoints; the run goes on in"
                )
                self._write_again()
            elif found != self._known_as:
                self._note_move("has been moved; the run follows it to")
            elif not self.pinned.journal.exists():
                self.say(f"{found} has been emptied; the run writes its files again")
                self._write_again()

    def _switch_to_new_folder(self) -> None:
        if not self.handle.can_switch:
            raise FileNotFoundError(errno.ENOENT, "the run folder has been moved or deleted")
        # Not under the old name: that may be meant for another run.
        stem = self._known_as.name.partition(RECOVERED)[0][:_LONGEST_STEM] + RECOVERED
        self._known_as.parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            new = self._known_as.with_name(f"{stem}-{number}" if number > 1 else stem)
            with contextlib.suppress(FileExistsError):
                new.mkdir()
                break
        self._lock.release()
        self.handle.switch_to(new)
        self._lock = RunLock(self.pinned)

    def _note_move(self, what: str) -> None:
        old, self._known_as = self._known_as, self.handle.name
        self.say(f"{old} {what} {self._known_as}")
        self.journal.write(
            Event.MOVED, step=self.record.step, old=str(old), new=str(self._known_as)
        )
        self.moves += 1

    def _write_again(self) -> None:
        """Put the run's own files into a folder that lacks them. The store adds a checkpoint."""
        self.pinned.logs.mkdir(exist_ok=True)
        self._write_config()
        self.update(best=None, updated=time.time())
        self.metrics.sync()
        self.journal.sync()

    def take_stop_request(self) -> bool:
        """Remove the file that `onward stop` leaves, and tell whether it was there."""
        try:
            self.pinned.stop_request.unlink()
        except OSError:
            return False
        return True

    def _record_provenance(self) -> None:
        """Record the launch's source, and then each edit of it until `close`."""
        config = dump(self._tree)
        number = self.record.launches
        if files := record_launch(self.pinned, number, self.launch.script, self._arguments, config):
            self.say(f"changed since the last launch: {', '.join(files)}")
            self.journal.write(Event.SOURCE_CHANGED, files=files)
        self._report_edits()

    def _report_edits(self) -> None:
        project, checksums = recorded_sources(self.pinned, self.record.launches)
        launch = LaunchPaths.of(self.pinned, self.record.launches)
        for number, (files, packages) in enumerate(self.sources.edits(checksums), 1):
            names = [str(f.relative_to(project) if f in checksums else f) for f in files]
            names += [f"the version of {package}" for package in packages]
            more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
            self.say(
                f"changed during this launch: {', '.join(names[:_MOST_NAMED])}{more}; "
                "whatever is imported or read since has the change"
            )
            step, attempt = self.record.step, self.journal.attempts
            self.journal.write(Event.SOURCE_CHANGED, files=names, step=step, attempt=attempt)
            record_edits(launch.edits(number), project, [f for f in files if f in checksums])

    def close(self, state: str, **facts: object) -> None:
        """Record how the launch ended, as a `RunState`, and free the lock.

        A failure drops the decisions since the last checkpoint: the user will mend their cause.
        """
        self.sources.close()
        self._provenance.join()
        with contextlib.suppress(OSError):
            self.follow()
        if state == RunState.FAILED:
            self.journal.drop_decisions(max(self.record.saved_step or 0, self._first_own_step))
        self.metrics.close()
        self.journal.write(state, step=self.record.step, **facts)
        self.update(state=state)
        with self._following:
            self.is_closed = True
            self._lock.release()
