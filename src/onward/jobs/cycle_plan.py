"""What `onward cycle` launches and where it looks. The defaults are dcm-net's."""

import glob
import os
import re
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onward.config.reading import read_file
from onward.errors import UsageError
from onward.jobs.output import check_writable
from onward.jobs.shell import ShellCommand, fill, read_command, read_template


@dataclass(frozen=True)
class Options:
    """As typed. They are saved with the run."""

    config: str | None = None
    only_training: bool = False
    s3dis_gt_pcd: bool = False
    train: str | None = None
    evaluate: str | None = None
    checkpoints: str | None = None
    current: str | None = None
    limit_file: str | None = None
    resume_with: str = "-r {checkpoint}"
    limit_with: str = "-p {limit} -o {epoch}"
    trained_code: int = 92
    evaluated_code: int = 10
    oom_code: int = 91
    finished_code: int = 0


@dataclass(frozen=True)
class Limit:
    """The size of the batch that did not fit, and the epoch in which that was learned."""

    epoch: int
    size: int


class Plan:
    """Making one checks all that can be checked before a launch."""

    def __init__(self, options: Options, cwd: Path) -> None:
        self.options, self.cwd = options, cwd
        _check(options)
        self._resume_words = read_template(options.resume_with, "--resume-with", "checkpoint")
        self._limit_words = read_template(options.limit_with, "--limit-with", "limit")
        self.train = self._command(options.train, "--train") or ShellCommand(
            [_python(), "run.py", "-c", "{config}"]
        )
        self._evaluate = self._command(options.evaluate, "--eval") or _with(self.train, ["-e"])
        for command in (self.train, self._evaluate):
            command.check(cwd)
        self.config: dict[str, Any] = {}
        if options.checkpoints:
            self.pattern = os.path.expanduser(options.checkpoints)
            self.folder = cwd / os.path.dirname(re.split(r"[*?[]", self.pattern)[0])
        else:
            self.config = read_file(cwd / str(options.config), str(options.config)).tree
            self.folder = cwd / _folder_of(self.config, str(options.config))
            self.pattern = os.path.join(glob.escape(str(self.folder)), "checkpoint-epoch*.pth")
        check_writable(self.folder, "the checkpoints' folder")
        self.current = cwd / (options.current or self.folder / "checkpoint-curr.pth")
        self.limit_file = cwd / (options.limit_file or self.folder / "max_num_points.txt")

    def _command(self, text: str | None, option: str) -> ShellCommand | None:
        if text is not None and "{config}" in text and not self.options.config:
            raise UsageError(f"{option} has {{config}}, but there is none. Give it with -c.")
        return None if text is None else read_command(text, option)

    def training(self, checkpoint: Path | None, limit: Limit | None) -> ShellCommand:
        words = self._resume_words * bool(checkpoint)
        if limit:
            words += fill(self._limit_words, limit=limit.size, epoch=limit.epoch)
        return self._filled(_with(self.train, words), checkpoint, self.options.config)

    def evaluation(self, checkpoint: Path, config: Path | None = None) -> ShellCommand:
        is_placed = any("{checkpoint}" in word for word in self._evaluate.words)
        command = _with(self._evaluate, [] if is_placed else self._resume_words)
        return self._filled(command, checkpoint, config or self.options.config)

    def _filled(
        self, command: ShellCommand, checkpoint: Path | None, config: object
    ) -> ShellCommand:
        words = fill(command.words, checkpoint=checkpoint, config=config)
        return replace(command, words=words + ["-s"] * self.options.s3dis_gt_pcd)


def _check(options: Options) -> None:
    if not options.config and not (options.train and options.checkpoints):
        raise UsageError(
            "Give dcm-net's config with -c CONFIG.json, or, for another project, "
            "--train COMMAND and --checkpoints GLOB."
        )
    if options.oom_code in (options.trained_code, options.finished_code):
        raise UsageError(
            f"--oom-code is {options.oom_code}, which also means that training went well. "
            "Give it a code of its own."
        )
    if "{checkpoint}" in (options.train or ""):
        raise UsageError(
            "--train has {checkpoint}, but the first epoch has none. "
            "Move those arguments to --resume-with."
        )


def _with(command: ShellCommand, words: list[str]) -> ShellCommand:
    return replace(command, words=[*command.words, *words])


def _python() -> str:
    """That of the active environment, which for an old project need not be Onward's own."""
    is_active = "VIRTUAL_ENV" in os.environ or "CONDA_PREFIX" in os.environ
    return "python" if is_active and shutil.which("python") else sys.executable


def _folder_of(config: dict[str, Any], name: str) -> Path:
    trainer = config.get("trainer")
    parts = {
        "trainer.save_dir": trainer.get("save_dir") if isinstance(trainer, dict) else None,
        "name": config.get("name"),
        "id": config.get("id"),
    }
    if missing := [key for key, value in parts.items() if not isinstance(value, str | int | float)]:
        raise UsageError(
            f"{name} lacks {' and '.join(missing)}; expected a config of dcm-net, which saves in "
            "<trainer.save_dir>/<name>/<id>/. For another project, add --checkpoints GLOB."
        )
    return Path(*map(str, parts.values()))
