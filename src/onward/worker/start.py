"""`onward.start`: joins the supervisor, or stands in for one, and seeds everything."""

import atexit
import importlib
import multiprocessing
import os
import signal
import sys
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

import torch

from onward.config.layers import load_saved
from onward.config.settings import Settings, tidy
from onward.errors import UsageError
from onward.format import Fixed, Seed
from onward.introspect.variables import analyse_ahead
from onward.loop.attempt import Attempt
from onward.loop.core import Core
from onward.protocol.messages import (
    PROBE_VARIABLE,
    ForkOffer,
    Join,
    RankInfo,
    ResumePoint,
    StartRequest,
)
from onward.protocol.status import WorkerStatus
from onward.protocol.store_api import NonZeroRankStore, Store, StoreClient
from onward.runs.handle import FolderHandle
from onward.runs.launch import Launch
from onward.runs.places import working_folder
from onward.runs.record import read_record
from onward.tensors.seed_watch import WATCH, Seeds
from onward.worker import fork
from onward.worker.connection import SupervisorConnection, supervisor_connection
from onward.worker.frameworks import Framework, framework_for
from onward.worker.run import Run, core_of
from onward.worker.standalone import (
    Standalone,
    explain_errors,
    this_launch,
    torchrun_rank_info,
    warn_of_launch_settings,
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


def start(**settings: Any) -> Run:
    """Begin or continue a run. The keywords are the options of `onward run`, which beat them.

    Call it early: under the supervisor, each restart goes on from this call.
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
    if supervisor and _Process.run:
        if keywords and keywords != _Process.keywords:
            raise UsageError(
                "onward.start was called again with other settings, but `onward run` supervises "
                "one run. Give the settings to the first call, or as options."
            )
        return _Process.run
    # A seed at the top of a script holds for all its runs.
    seeds = (_Process.seeds or {}) | WATCH.look()
    run = _join(supervisor, keywords, seeds) if supervisor else _stand_alone(keywords, seeds)
    _Process.run, _Process.keywords, _Process.seeds = run, keywords, seeds
    os.environ[_FOLDER_VARIABLE] = str(core_of(run).attempt.folder.link)
    os.environ[_SEED_VARIABLE] = str(core_of(run).attempt.seeds(Seed.START))
    return run


def fork_early(supervisor: SupervisorConnection, framework: Framework) -> None:
    """Become the template now, if that is safe, in a script that may start a run much later."""
    if fork.obstacle(framework.early):
        return
    analyse_ahead()
    handlers = supervisor.handle_stop_signals()
    supervisor.connection.send(ForkOffer())
    supervisor.move_to(fork.fork_attempts(supervisor.connection, framework))
    supervisor.is_fork = True
    for number, handler in handlers.items():
        signal.signal(number, handler or signal.SIG_DFL)


def start_for(supervisor: SupervisorConnection, framework: Framework, **keywords: Any) -> Run:
    """Begin or continue the run of a script that does not call `start` itself."""
    _Process.run = _join(supervisor, keywords, {}, framework)
    _Process.keywords = keywords
    return _Process.run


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


def _join(
    supervisor: SupervisorConnection,
    keywords: dict[str, Any],
    seeds: Seeds,
    framework: Framework | None = None,
) -> Run:
    """Become the template, unless there is one already, and return in each attempt."""
    cold = None if supervisor.booted else "the script is run by another command"
    if supervisor.booted and not supervisor.is_fork:
        cold = fork.obstacle((framework or Framework).early)
    run_info = supervisor.ask(StartRequest(keywords, torch.get_num_threads(), cold))
    settings, framework = run_info.settings, framework or framework_for(run_info.settings)
    supervisor.handle_stop_signals()
    if cold:
        supervisor.move_to(Connection(recv_handle(supervisor.connection)))
    elif not supervisor.is_fork:
        if settings.variables == "auto":
            analyse_ahead()
        supervisor.move_to(fork.fork_attempts(supervisor.connection, framework))

    point = supervisor.ask(Join(os.getpid()))
    if not cold:
        os.setpgid(0, 0)  # So that this attempt and its loader workers can be ended together.
    if not supervisor.booted:
        sys.excepthook = lambda kind, error, trace: supervisor.crash(error)
        atexit.register(supervisor.finish_at_exit)
    store: Store = StoreClient(supervisor.connection)
    if point.rank_info.rank:
        store = NonZeroRankStore(store.log_event)
    device, group = framework.set_up(settings, point.rank_info, supervised=True)
    status, first_format = supervisor.status, run_info.first_format
    folder = FolderHandle(run_info.dir, run_info.link)
    attempt = Attempt(
        folder, settings, device, store, status, point, True, group, first_format, supervisor
    )
    supervisor.core = _make_core(attempt, framework, run_info.threads, seeds)
    config = run_info.config if supervisor.config is None else supervisor.config
    return framework.make_run(supervisor.core, config)


def _stand_alone(keywords: dict[str, Any], seeds: Seeds) -> Run:
    """Open the run's folder in this process."""
    end_current_run()
    working_folder()
    launch, rank_info = this_launch(), torchrun_rank_info()
    asked = Settings.of(launch.given(keywords))
    framework = framework_for(asked)
    device, group = framework.set_up(asked, rank_info, supervised=False)
    warn_of_launch_settings(asked, rank_info)
    standalone = _Process.standalone = Standalone(launch, keywords, group)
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
        core = _make_core(attempt, framework, run_info.threads, seeds)
    except BaseException:
        end_current_run()
        raise
    standalone.attend(core)
    return framework.make_run(core, run_info.config)


def _make_core(attempt: Attempt, framework: Framework, threads: int, seeds: Seeds) -> Core:
    core = Core(attempt)
    if framework.seeds_script:
        core.own_seed.begin_run(seeds)
    framework.prepare(core, threads)
    if framework.seeds_script:
        attempt.generators.seed(attempt.seeds(Seed.START))
    core.own_seed.watch()
    core.unseen_training.watch(outside_loops=True)
    # The variable is removed, since processes that the script starts are not to be probed.
    if orders := os.environ.pop(PROBE_VARIABLE, None):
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
    launch = Launch(record.command, None, load_saved(config).tree)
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
