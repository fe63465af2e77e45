"""`onward.start`: joins the supervisor, or stands in for one, and seeds everything."""

import atexit
import multiprocessing
import os
import sys
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any, cast

import torch

from onward.config.framework import check_for_tensorflow
from onward.config.layers import load_saved
from onward.config.settings import TENSORFLOW, Settings, tidy
from onward.config.tree import Config
from onward.errors import UsageError
from onward.frameworks.devices import choose_device, make_deterministic
from onward.frameworks.distributed.group import DistributedGroup, Group, choose_backend
from onward.frameworks.memory import apply_cap
from onward.loop.attempt import Attempt
from onward.loop.engine import Engine
from onward.loop.joining import forking
from onward.loop.joining.alone import Alone, explain_errors
from onward.loop.joining.follower import Follower
from onward.loop.joining.framework import with_framework
from onward.loop.joining.supervised import Link, link
from onward.loop.joining.unsupervised import this_launch, torchrun_team, warn_of_launch_settings
from onward.loop.probes.attaching import attach_probe
from onward.loop.run import Run
from onward.protocol.board import Board
from onward.protocol.messages import Hello, Join, Plan, RemoteKeeper, Team
from onward.runs.launch import Launch
from onward.runs.paths import RunPaths
from onward.runs.record import read_record
from onward.store.keeper import Keeper

# Tells spawned loader workers, which run the script's top level again, about the run.
_FOLDER_VARIABLE = "ONWARD_RUN_DIR"


class _Process:
    """A process has one run at a time, as it has one set of signal handlers."""

    run: Run | None = None
    alone: Alone | None = None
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


def _join(supervisor: Link, keywords: dict[str, Any]) -> Run:
    cold = forking.obstacle() if supervisor.booted else "the script is run by another command"
    welcome = supervisor.ask(Hello(keywords, torch.get_num_threads(), cold))
    settings = with_framework(welcome.settings)
    supervisor.handle_stop_signals()
    if cold:
        supervisor.move_to(Connection(recv_handle(supervisor.connection)))
    else:
        supervisor.move_to(forking.fork_attempts(supervisor.connection, settings.framework))
    plan = supervisor.ask(Join(os.getpid()))
    if not cold:
        os.setpgid(0, 0)  # So that this attempt and its loader workers can be ended together.
    if not supervisor.booted:
        sys.excepthook = lambda kind, error, trace: supervisor.crash(error)
        atexit.register(supervisor.finish_at_exit)
    keeper = cast(Keeper, RemoteKeeper(supervisor.connection))
    if plan.team.rank:
        keeper = cast(Keeper, Follower(keeper.note))
    device, group = _set_up(settings, plan.team, supervised=True)
    attempt = Attempt(welcome.dir, settings, device, keeper, supervisor.board, plan, True, group)
    supervisor.engine = _engine(attempt, welcome.threads)
    return _run(supervisor.engine, supervisor.config or welcome.config)


def end_current_run() -> None:
    """With no supervisor: make the last save and free the folder, as the script's end does."""
    if alone := _Process.alone:
        _Process.alone = _Process.run = None
        alone.close()


def _stand_alone(keywords: dict[str, Any]) -> Run:
    end_current_run()
    launch, team = this_launch(), torchrun_team()
    settings = with_framework(Settings.of(launch.given(keywords)))
    device, group = _set_up(settings, team, supervised=False)
    warn_of_launch_settings(settings, team)
    alone = _Process.alone = Alone(launch, keywords, group)
    welcome, plan = alone.welcome, replace(alone.plan, team=team)
    settings = replace(welcome.settings, framework=settings.framework)
    attempt = Attempt(welcome.dir, settings, device, alone.keeper, alone.board, plan, False, group)
    try:
        engine = _engine(attempt, welcome.threads)
    except BaseException:
        end_current_run()
        raise
    alone.attend(engine)
    return _run(engine, welcome.config)


def _set_up(settings: Settings, team: Team, supervised: bool) -> tuple[torch.device, Group]:
    if settings.framework == TENSORFLOW:
        check_for_tensorflow(settings, team.size)
        from onward.frameworks import tensorflow

        tensorflow.choose_device(settings)
        return torch.device("cpu"), Group()
    if settings.deterministic:
        make_deterministic()
    device = choose_device(settings.device, team.local_rank, team.size)
    if team.size == 1 and settings.strategy != "fsdp":
        return device, Group()
    backend = choose_backend(settings.backend, device)
    return device, DistributedGroup(team.rank, team.size, team.address, backend, supervised)


def _engine(attempt: Attempt, threads: int) -> Engine:
    torch.set_num_threads(threads)
    cap, parts = attempt.settings.memory_cap, {}
    if attempt.settings.framework == TENSORFLOW:
        from onward.frameworks import tensorflow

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
    from onward.loop.tensorflow_run import TensorFlowRun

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
    device, _ = _set_up(settings, Team(), supervised=False)
    keeper = cast(Keeper, Follower(lambda event, facts: None))
    attempt = Attempt(paths.root, settings, device, keeper, Board(), Plan(None), False, Group())
    attempt.generators.seed(attempt.seeds("start"))
    return _run(Engine(attempt), launch.config)
