"""`onward.start`: joins the supervisor, or stands in for one, and seeds everything."""

import atexit
import multiprocessing
import os
import sys
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

import torch

from onward.adapters.tensorflow.detect import check_for_tensorflow, with_framework
from onward.config.layers import load_saved
from onward.config.settings import TENSORFLOW, Settings, tidy
from onward.config.tree import Config
from onward.debug.probes import attach_probe
from onward.errors import UsageError
from onward.loop.attempt import Attempt
from onward.protocol.messages import Join, RankInfo, ResumePoint, StartRequest
from onward.protocol.status import WorkerStatus
from onward.protocol.store_api import NonZeroRankStore, Store, StoreClient
from onward.runs.launch import Launch
from onward.runs.paths import RunPaths
from onward.runs.record import read_record
from onward.tensors.devices import choose_device, make_deterministic
from onward.tensors.distributed.group import DistributedGroup, Group, choose_backend
from onward.tensors.memory import apply_cap
from onward.worker import fork
from onward.worker.connection import SupervisorConnection, link
from onward.worker.engine import Engine
from onward.worker.run import Run
from onward.worker.standalone import (
    Standalone,
    explain_errors,
    this_launch,
    torchrun_rank_info,
    warn_of_launch_settings,
)

# Tells spawned loader workers, which run the script's top level again, about the run.
_FOLDER_VARIABLE = "ONWARD_RUN_DIR"


class _Process:
    """A process has one run at a time, as it has one set of signal handlers."""

    run: Run | None = None
    alone: Standalone | None = None
    keywords: dict[str, Any] | None = None


def start(**settings: Any) -> Run:
    """Begin or continue a run. The keywords are the options of `onward run`, which beat them.

    Call it early: under the supervisor, each restart goes on from this call.
    """
    if (
        getattr(multiprocessing.current_process(), "_inheriting", False)
        and _FOLDER_VARIABLE in os.environ
    ):
        return _onlooker()
    supervisor = link()
    if not supervisor and _Process.keywords is None:
        explain_errors(lambda: _Process.alone)
        _Process.keywords = {}
    keywords = tidy(settings)
    if supervisor and _Process.run:
        if keywords and keywords != _Process.keywords:
            raise UsageError(
                "onward.start was called again with other settings, but `onward run` supervises "
                "one run. Give the settings to the first call, or as options."
            )
        return _Process.run
    _Process.run = _join(supervisor, keywords) if supervisor else _stand_alone(keywords)
    _Process.keywords = keywords
    os.environ[_FOLDER_VARIABLE] = str(_Process.run.dir)
    return _Process.run


def current_run() -> Run | None:
    return _Process.run


def flush_current_run() -> None:
    """Let this process's run finish writing, so that what it has saved can be loaded."""
    if _Process.run and not multiprocessing.parent_process():
        _Process.run._engine.flush()


def _join(supervisor: SupervisorConnection, keywords: dict[str, Any]) -> Run:
    cold = fork.obstacle() if supervisor.booted else "the script is run by another command"
    run_info = supervisor.ask(StartRequest(keywords, torch.get_num_threads(), cold))
    settings = with_framework(run_info.settings)
    supervisor.handle_stop_signals()
    if cold:
        supervisor.move_to(Connection(recv_handle(supervisor.connection)))
    else:
        supervisor.move_to(fork.fork_attempts(supervisor.connection, settings.framework))
    plan = supervisor.ask(Join(os.getpid()))
    if not cold:
        os.setpgid(0, 0)  # So that this attempt and its loader workers can be ended together.
    if not supervisor.booted:
        sys.excepthook = lambda kind, error, trace: supervisor.crash(error)
        atexit.register(supervisor.finish_at_exit)
    store: Store = StoreClient(supervisor.connection)
    if plan.rank_info.rank:
        store = NonZeroRankStore(store.log_event)
    device, group = _set_up(settings, plan.rank_info, supervised=True)
    attempt = Attempt(run_info.dir, settings, device, store, supervisor.status, plan, True, group)
    supervisor.engine = _engine(attempt, run_info.threads)
    config = run_info.config if supervisor.config is None else supervisor.config
    return _run(supervisor.engine, config)


def end_current_run() -> None:
    """With no supervisor: make the last save and free the folder, as the script's end does."""
    if alone := _Process.alone:
        _Process.alone = _Process.run = None
        alone.close()


def _stand_alone(keywords: dict[str, Any]) -> Run:
    end_current_run()
    launch, rank_info = this_launch(), torchrun_rank_info()
    settings = with_framework(Settings.of(launch.given(keywords)))
    device, group = _set_up(settings, rank_info, supervised=False)
    warn_of_launch_settings(settings, rank_info)
    alone = _Process.alone = Standalone(launch, keywords, group)
    run_info, plan = alone.run_info, replace(alone.plan, rank_info=rank_info)
    settings = replace(run_info.settings, framework=settings.framework)
    attempt = Attempt(run_info.dir, settings, device, alone.store, alone.status, plan, False, group)
    try:
        engine = _engine(attempt, run_info.threads)
    except BaseException:
        end_current_run()
        raise
    alone.attend(engine)
    return _run(engine, run_info.config)


def _set_up(
    settings: Settings, rank_info: RankInfo, supervised: bool
) -> tuple[torch.device, Group]:
    if settings.framework == TENSORFLOW:
        check_for_tensorflow(settings, rank_info.size)
        from onward.adapters.tensorflow import backend as tensorflow

        tensorflow.choose_device(settings)
        return torch.device("cpu"), Group()
    if settings.deterministic:
        make_deterministic()
    device = choose_device(settings.device, rank_info.local_rank, rank_info.size)
    if rank_info.size == 1 and settings.strategy != "fsdp":
        return device, Group()
    backend = choose_backend(settings.backend, device)
    return device, DistributedGroup(
        rank_info.rank, rank_info.size, rank_info.address, backend, supervised
    )


def _engine(attempt: Attempt, threads: int) -> Engine:
    torch.set_num_threads(threads)
    cap, parts = attempt.settings.memory_cap, {}
    if attempt.settings.framework == TENSORFLOW:
        from onward.adapters.tensorflow import backend as tensorflow

        tensorflow.set_threads(threads)
        parts["tensorflow"] = tensorflow.GlobalGenerators(attempt.seeds("tensorflow"))
        cap = cap if tensorflow.device() == tensorflow.CPU else None  # A GPU has its own by now.
    if cap:
        apply_cap(cap, attempt.device)
    attempt.generators.seed(attempt.seeds("start"))
    engine = Engine(attempt)
    engine.state.parts |= parts
    attach_probe(engine)
    return engine


def _run(engine: Engine, config: Config) -> Run:
    if engine.attempt.settings.framework != TENSORFLOW:
        return Run(engine, config)
    from onward.adapters.tensorflow.run import TensorFlowRun

    return TensorFlowRun(engine, config)


def _onlooker() -> Run:
    """For a spawned loader worker: a run that the script's top level can be built on, no more."""
    paths = RunPaths(Path(os.environ[_FOLDER_VARIABLE]))
    record = read_record(paths.record)
    launch = Launch(record.command, None, load_saved(paths.config).tree)
    framework = Settings.of(launch.given(record.keywords)).framework
    settings = with_framework(
        Settings(seed=record.fixed["seed"], framework=framework, device="cpu")
    )
    device, _ = _set_up(settings, RankInfo(), supervised=False)
    store = NonZeroRankStore(lambda event, facts: None)
    attempt = Attempt(
        paths.root, settings, device, store, WorkerStatus(), ResumePoint(None), False, Group()
    )
    attempt.generators.seed(attempt.seeds("start"))
    return _run(Engine(attempt), launch.config)
