"""`onward.start`: joins the supervisor, or stands in for one, and seeds everything."""

import atexit
import importlib
import multiprocessing
import os
import signal
import sys
from collections import Counter
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

import torch

from onward.config.layers import load_saved
from onward.config.settings import TORCH, Settings, tidy
from onward.errors import UsageError, announce
from onward.format import Fixed, JobKind, Seed
from onward.introspect.cells import Cell, running_cell
from onward.introspect.variables import analyse_ahead
from onward.loop.attempt import Attempt
from onward.loop.core import Core
from onward.protocol.messages import (
    PROBE_VARIABLE,
    Forking,
    ForkOffer,
    Join,
    RankInfo,
    ResumePoint,
    RunInfo,
    StartRequest,
)
from onward.protocol.status import WorkerStatus
from onward.protocol.store_api import NonZeroRankStore, Store, StoreClient
from onward.runs.handle import FolderHandle
from onward.runs.launch import Launch
from onward.runs.places import working_folder
from onward.runs.record import read_record
from onward.runs.stages import stage_at
from onward.runs.sweep import Sweep
from onward.tensors.seed_watch import WATCH, Seeds
from onward.worker import fork
from onward.worker.connection import SupervisorConnection, supervisor_connection
from onward.worker.frameworks import Framework, framework_for
from onward.worker.late_templates import late_templates
from onward.worker.run import Run, core_of
from onward.worker.stage_end import StageEnd
from onward.worker.standalone import (
    Standalone,
    explain_errors,
    this_launch,
    torchrun_rank_info,
    warn_of_launch_settings,
)
from onward.worker.trials import (
    SweepFolder,
    Trial,
    current_trials,
    in_launch_folder,
    next_place,
    outcome_of,
)

# Tells spawned loader workers, which run the script's top level again, about the run.
_FOLDER_VARIABLE = "ONWARD_RUN_DIR"
_SEED_VARIABLE = "ONWARD_START_SEED"


class _Process:
    """A process has one run at a time, as it has one set of signal handlers."""

    run: Run | None = None
    standalone: Standalone | None = None
    keywords: dict[str, Any] | None = None
    seeds: Seeds | None = None  # what the script had seeded before it started that run
    trials: list[Trial] = []  # noqa: RUF012  # that the run lies in
    started: Counter[str] = Counter()  # noqa: RUF012  # runs so far, by trial
    sweep = Sweep(announce)  # with no supervisor
    cell: Cell | None = None  # of a notebook, which has started the run


def start(**settings: Any) -> Run:
    """Begin or continue a run. The keywords are the options of `onward run`, which beat them.

    Call it early: under the supervisor, no restart goes back beyond this call. While the run is
    unfinished, another call returns it. After that, each call starts a run of its own.
    """
    if (
        getattr(multiprocessing.current_process(), "_inheriting", False)
        and _FOLDER_VARIABLE in os.environ
    ):
        return _loader_worker_run()
    supervisor = supervisor_connection()
    if not supervisor and _Process.keywords is None:
        explain_errors(lambda: _Process.standalone)
        _Process.keywords = {}
    keywords = tidy(settings)
    run = _Process.run
    is_same_cell = _Process.cell is not None and _Process.cell == running_cell()
    if run and (core_of(run).attempt.host or is_same_cell) and not _has_left_run():
        if not keywords or keywords == _Process.keywords:
            return run
        if supervisor:
            raise UsageError(
                "onward.start was called again with other settings, but its run is not finished. "
                "Give the settings to the first call, or as options."
            )
    # A seed at the top of a script holds for all its runs.
    seeds = (_Process.seeds or {}) | WATCH.look()
    trials = current_trials()
    if supervisor:
        run = _join(supervisor, keywords, seeds, trials)
    else:
        run = _stand_alone(keywords, seeds, trials)
    _Process.seeds = seeds
    os.environ[_FOLDER_VARIABLE] = str(core_of(run).attempt.folder.link)
    os.environ[_SEED_VARIABLE] = str(core_of(run).attempt.seeds(Seed.START))
    return _hand_over(run, keywords, trials)


def is_in_new_trial() -> bool:
    """Tell whether a job of Hydra's or a trial of Optuna's has begun or ended since `start`."""
    if _Process.trials:
        return outcome_of(_Process.trials) is not None
    return _has_left_run() and bool(current_trials())


def _has_left_run() -> bool:
    """Tell whether the script is done with its run: the trial is over, or else its loops are."""
    if not _Process.run or outcome_of(_Process.trials):
        return True
    core = core_of(_Process.run)
    return core.loops_entered > 0 and not core.loop


def _hand_over(run: Run, keywords: dict[str, Any], trials: list[Trial]) -> Run:
    """Make a run the process's own, and tell the trials that it lies in."""
    _Process.run, _Process.keywords, _Process.trials = run, keywords, trials
    attempt = core_of(run).attempt
    if not SweepFolder.path:
        SweepFolder.path, SweepFolder.is_ours = attempt.folder.path, attempt.group.is_rank_zero
    for trial in trials:
        trial.begin_run()
    return run


def fork_early(supervisor: SupervisorConnection, framework: Framework) -> None:
    """Become the template now, if that is safe, in a script that may start a run much later."""
    if supervisor.status.forking == Forking.COLD or fork.prepare_early_template(framework):
        return
    analyse_ahead()
    handlers = supervisor.handle_stop_signals()
    supervisor.connection.send(ForkOffer(starts_late=True))
    fork.become_early_template(supervisor.connection)
    supervisor.note_fork()
    for number, handler in handlers.items():
        signal.signal(number, handler or signal.SIG_DFL)
    if late_templates(supervisor).is_wanted:
        late_templates(supervisor).watch_libraries()


def start_for(supervisor: SupervisorConnection, framework: Framework, **keywords: Any) -> Run:
    """Begin or continue the run of a script that does not call `start` itself."""
    late_templates(supervisor).at_loop()
    trials = current_trials()
    return _hand_over(_join(supervisor, keywords, {}, trials, framework), keywords, trials)


def current_run() -> Run | None:
    """Return the run that this process has started, if any."""
    return _Process.run


def flush_current_run() -> None:
    """Let this process's run finish writing, so that what it has saved can be loaded."""
    if _Process.run and not multiprocessing.parent_process():
        core = core_of(_Process.run)
        if not core.attempt.is_resuming:
            core.save_early_exit()
            core.attempt.store.flush()


def end_current_run() -> None:
    """Make the last save and free the folder, as the end of an unsupervised script does."""
    if standalone := _Process.standalone:
        _Process.standalone = _Process.run = _Process.seeds = None
        standalone.close()


def forget_current_run() -> None:
    """Let go of a supervised run that has ended, and so of all that it holds."""
    _Process.run = None


def _join(
    supervisor: SupervisorConnection,
    keywords: dict[str, Any],
    seeds: Seeds,
    trials: list[Trial],
    framework: Framework | None = None,
) -> Run:
    """Become the template, unless there is one already, and return in each attempt."""
    earlier, place = supervisor.core, next_place(trials, _Process.started)
    request = StartRequest(keywords, torch.get_num_threads(), seeds, place)
    templates = late_templates(supervisor)
    templates.close()
    if earlier:
        request = replace(request, previous=_leave(supervisor, earlier))
        run_info = supervisor.ask(request)
        point = supervisor.ask(Join(os.getpid()))
    else:
        run_info, point = _join_first(supervisor, request, framework)
    is_own_loop = not framework
    settings, framework = run_info.settings, framework or framework_for(run_info.settings)
    store: Store = StoreClient(supervisor.connection)
    if run_info.finished:
        point = replace(run_info.finished, rank_info=point.rank_info)
        store = NonZeroRankStore(lambda event, facts: None)
    elif point.rank_info.rank:
        store = NonZeroRankStore(store.log_event, store.shards)
    is_first_torch_run = is_own_loop and framework.name == TORCH and not earlier
    may_fork_later = is_first_torch_run and supervisor.is_fork and templates.is_wanted
    if may_fork_later:
        device, group = templates.put_off_set_up(framework, settings, point.rank_info)
    else:
        device, group = framework.set_up(settings, point.rank_info, supervised=True)
    if earlier and earlier.attempt.group.size > 1:
        group = earlier.attempt.group  # It is the one to end the process group.
    supervisor.trials = trials
    status, first_format = supervisor.status, run_info.first_format
    folder = FolderHandle(run_info.dir, run_info.link)
    attempt = Attempt(
        folder, settings, device, store, status, point, True, group, first_format, supervisor
    )
    if may_fork_later:
        attempt.set_up = templates
    with in_launch_folder(trials):  # `--weights` may be a relative path.
        supervisor.core = _make_core(attempt, framework, run_info.threads, seeds, run_info.seeds)
    config = run_info.config if supervisor.config is None else supervisor.config
    run = framework.make_run(supervisor.core, config)
    if may_fork_later:
        templates.begin(supervisor.core)
    return run


def _join_first(
    supervisor: SupervisorConnection, request: StartRequest, framework: Framework | None
) -> tuple[RunInfo, ResumePoint]:
    """Ask for the script's first run. Unless this is a fork already, attempts begin in here."""
    run_info = supervisor.ask(request)
    supervisor.handle_stop_signals()
    if not supervisor.is_fork:
        _fork_if_possible(supervisor, run_info.settings, framework)
    point = supervisor.ask(Join(os.getpid()))
    if supervisor.is_fork:
        os.setpgid(0, 0)  # So that this attempt and its loader workers can be ended together.
    if not supervisor.booted:
        sys.excepthook = lambda kind, error, trace: supervisor.crash(error)
        atexit.register(supervisor.finish_at_exit)
    if point.has_moved_on:
        run_info, point = supervisor.ask(request), supervisor.ask(Join(os.getpid()))
    return run_info, point


def _fork_if_possible(
    supervisor: SupervisorConnection, settings: Settings, framework: Framework | None
) -> None:
    """Get the socket of an attempt: in a fork that is made for it, or else in this process."""
    if supervisor.status.forking == Forking.COLD:
        cold: str | None = ""
    elif not supervisor.booted:
        cold = "the script is run by another command"
    else:
        cold = fork.prepare_early_template(framework or framework_for(settings))
    if cold is None and settings.variables == "auto":
        analyse_ahead()
    supervisor.connection.send(ForkOffer(cold))
    if cold is not None:
        supervisor.connection = Connection(recv_handle(supervisor.connection))
        return
    fork.become_early_template(supervisor.connection)
    supervisor.note_fork()


def _leave(supervisor: SupervisorConnection, core: Core) -> str:
    """End the supervised run before the next one starts, and return its `RunState`."""
    attempt = core.attempt
    if attempt.resume_point.rank_info.machines > 1:
        raise UsageError(
            "The script starts a second run, but several machines make one run together. "
            "Launch each run by a command of its own."
        )
    if core.probe:
        attempt.say("ending the script here, as only its first run is looked at")
        supervisor.finish(None)
        supervisor.end_now(SystemExit(0))
    supervisor.is_later_run = True
    return supervisor.leave_run()


def _stand_alone(keywords: dict[str, Any], seeds: Seeds, trials: list[Trial]) -> Run:
    """Open the run's folder in this process, from where the script was launched."""
    earlier = core_of(_Process.run) if _Process.run else None
    if earlier and earlier.attempt.host and isinstance(earlier.attempt.ended_by, SystemExit):
        earlier.attempt.refuse_if_over()
    was_cut_short = bool(earlier and earlier.interrupted)
    end_current_run()
    with in_launch_folder(trials):
        working_folder()
        launch = this_launch()
        if launch.command.kind == JobKind.INTERACTIVE or sys.flags.inspect:
            keywords = keywords | _follow_cell(was_cut_short, bool(trials))
        return _open_here(launch, keywords, seeds, trials)


def _follow_cell(was_cut_short: bool, is_in_trial: bool) -> dict[str, Any]:
    """Take each execution of a notebook's cell for a launch, and return keywords for its run.

    If the cell that was interrupted runs again, it resumes. Where there are no cells, each run
    stands for itself.
    """
    before, cell, first = _Process.cell, running_cell(), _Process.sweep.first
    if cell and cell == before:
        return {}
    _Process.cell, _Process.sweep, _Process.started = cell, Sweep(announce), Counter()
    SweepFolder.path = None
    is_again = cell and before and cell.source == before.source and not is_in_trial
    return {"dir": str(first)} if is_again and was_cut_short and first else {}


def _open_here(launch: Launch, keywords: dict[str, Any], seeds: Seeds, trials: list[Trial]) -> Run:
    rank_info, place = torchrun_rank_info(), next_place(trials, _Process.started)
    asked = Settings.of(launch.given(keywords))
    framework = framework_for(asked)
    device, group = framework.set_up(asked, rank_info, supervised=False)
    warn_of_launch_settings(asked, rank_info)
    standalone = _Process.standalone = Standalone(launch, keywords, group, _Process.sweep, place)
    standalone.trials = trials
    run_info, point = standalone.run_info, replace(standalone.resume_point, rank_info=rank_info)
    store, status = standalone.store, standalone.status
    attempt = Attempt(
        standalone.handle,
        run_info.settings,
        device,
        store,
        status,
        point,
        False,
        group,
        run_info.first_format,
        standalone if standalone.is_script else None,
    )
    try:
        agreed = group.exchange(seeds, "onward.start")[0]
        core = _make_core(attempt, framework, run_info.threads, seeds, agreed)
    except BaseException:
        end_current_run()
        raise
    standalone.attend(core)
    return framework.make_run(core, run_info.config)


def _make_core(
    attempt: Attempt, framework: Framework, threads: int, seeds: Seeds, agreed: Seeds
) -> Core:
    """Make the core. `seeds` are those that the script has set here, and `agreed` rank 0's."""
    core = Core(attempt)
    if framework.seeds_script:
        core.own_seed.begin_run(seeds, agreed)
    framework.prepare(core, threads)
    if framework.seeds_script:
        core.own_seed.seed_at_start(seeds)
    core.own_seed.watch()
    core.unseen_training.watch(outside_loops=True)
    # The variable is removed, since processes that the script starts are not to be probed.
    orders = os.environ.pop(PROBE_VARIABLE, None)
    if end := attempt.resume_point.stage_end:
        core.probe = StageEnd(core, end)
    elif orders:
        core.probe = importlib.import_module("onward.debug.probes").make_probe(core, orders)
    return core


def _loader_worker_run() -> Run:
    """Make a run for a spawned loader worker: enough to run the script's top level, no more."""
    link = Path(os.environ[_FOLDER_VARIABLE])
    folder = FolderHandle(link.resolve(), link)
    paths = folder.pinned
    record = read_record(paths.record)
    # The copy, as someone may have edited `config.yml` since the launch.
    config = paths.config_copy if paths.config_copy.exists() else paths.config
    tree = load_saved(config).tree
    stage = stage_at(paths, record, tree, record.saved_step or 0)
    launch = Launch(record.command, None, stage.tree if stage else tree)
    framework = framework_for(Settings.of(launch.given(record.keywords)))
    settings = Settings(seed=record.fixed[Fixed.SEED], device="cpu")
    device, group = framework.set_up(settings, RankInfo(), supervised=False)
    store, point = NonZeroRankStore(lambda event, facts: None), ResumePoint(None)
    attempt = Attempt(
        folder,
        settings,
        device,
        store,
        WorkerStatus(),
        point,
        False,
        group,
        record.first_format,
    )
    attempt.generators.seed(int(os.environ[_SEED_VARIABLE]))
    return framework.make_run(Core(attempt), launch.config)
