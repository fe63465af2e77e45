"""Defines Onward's own settings. One field gives the flag, the config key and `start`'s keyword."""

import contextlib
import os
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from onward.config.units import parse_duration, parse_size
from onward.errors import UsageError, suggestion

AUTO = "auto"
TORCH, TENSORFLOW = "torch", "tf"
MIRROR_SCHEMES = ("s3", "gs", "az", "file")


@dataclass(frozen=True)
class Cadence:
    """Says how often a checkpoint is written: whenever one of these has passed."""

    steps: int | None = None
    epochs: int | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class Goal:
    metric: str
    lower_is_better: bool

    def beats(self, value: float, best: float | None) -> bool:
        return best is None or (value < best if self.lower_is_better else value > best)


@dataclass(frozen=True)
class Allowance:
    """Says how many bad samples a run puts up with: it fails once both numbers are passed."""

    count: int = 0
    share: float = 0.0


# A parser raises ValueError with a description of what it expects.


def _text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise ValueError("some text")
    return str(value)


def _whole(least: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if not re.fullmatch(r"[0-9]+", str(value)) or int(str(value)) < least:
            raise ValueError(f"a whole number from {least} up")
        return int(str(value))

    return parse


def _one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if value not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return str(value)

    return parse


def _switch(value: object) -> bool:
    word = str(value).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "on", "1")


def _auto_or_off(value: object) -> str:
    return "off" if value is False else _one_of(AUTO, "off")(value)  # YAML reads off as false.


def _device(value: object) -> str:
    name = str(value).lower().replace("gpu", "cuda")
    if not re.fullmatch(r"auto|cpu|(?!auto:|cpu:)[a-z_]+(:[0-9]+)?", name):
        raise ValueError("auto, cpu, or an accelerator such as cuda, cuda:N, xpu or mps")
    return name


def _framework(value: object) -> str:
    name = str(value).lower()
    name = {"pytorch": TORCH, "tensorflow": TENSORFLOW, "keras": TENSORFLOW}.get(name, name)
    return _one_of(AUTO, TORCH, TENSORFLOW)(name)


def _nproc(value: object) -> int | str:
    if value != AUTO and not re.fullmatch(r"0*[1-9][0-9]*", str(value)):
        raise ValueError("a whole number from 1 up, or auto")
    return AUTO if value == AUTO else int(str(value))


def _gpus(value: object) -> tuple[int, ...]:
    words = re.split(r"[,\s]+", str(value).strip("[]() "))
    if not all(map(str.isdecimal, words)) or len(set(words)) != len(words):
        raise ValueError("the numbers of different GPUs, such as 0,1")
    return tuple(map(int, words))


def _nodes(value: object) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9][0-9]*)(?::([1-9][0-9]*))?", str(value))
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise ValueError("a number of machines, or a range such as 2:4")
    return int(match[1]), int(match[2] or match[1])


def _node_rank(value: object) -> int:
    number = os.environ.get(str(value), str(value))
    if not number.isdecimal():
        raise ValueError("a number from 0 up, or the name of an environment variable that has one")
    return int(number)


def _port(value: object) -> int:
    if not str(value).isdecimal() or not 0 < int(str(value)) < 1 << 16:
        raise ValueError("a number from 1 to 65535")
    return int(str(value))


def _cadence(value: object) -> Cadence:
    parts: dict[str, Any] = {}
    for word in str(value).lower().replace(" ", "").split(","):
        if match := re.fullmatch(r"([1-9][0-9]*)?(step|epoch)s?", word):
            parts[match[2] + "s"] = int(match[1] or 1)
        elif re.fullmatch(r"([0-9.]+(ms|min|[smhd]))+", word):
            parts["seconds"] = parse_duration(word)
        else:
            raise ValueError("a number with a unit, such as 50steps, 2epochs or 10m")
    return Cadence(**parts)


def _keep(value: object) -> int | None:
    if value != "all" and not re.fullmatch(r"0*[1-9][0-9]*", str(value)):
        raise ValueError("a whole number from 1 up, or all")
    return None if value == "all" else int(str(value))


def _goal(value: object) -> Goal:
    metric, _, direction = str(value).rpartition(":")
    if not metric or direction not in ("min", "max"):
        raise ValueError("a metric and a direction, such as val/loss:min or val/accuracy:max")
    return Goal(metric, lower_is_better=direction == "min")


def _allowance(value: object) -> Allowance:
    parts: dict[str, Any] = {}
    for word in str(value).replace(" ", "").split(","):
        if re.fullmatch(r"[0-9]+", word):
            parts["count"] = int(word)
        elif re.fullmatch(r"[0-9]+(\.[0-9]+)?%", word):
            parts["share"] = float(word[:-1]) / 100
        else:
            raise ValueError("a count, a share or both, such as 0, 5% or 10,1%")
    return Allowance(**parts)


def _hang_timeout(value: object) -> float:
    return float("inf") if str(value).lower() in ("off", "false") else parse_duration(value)


def mirror_url(value: object) -> str | None:
    """Check a mirror's URL. It is stored with the run, so it must have no room for a credential."""
    if str(value).lower() in ("off", "false"):
        return None
    url = str(value).rstrip("/")
    in_bucket = r"(s3|gs|az)://[\w.-]+(/[^/?#\x00-\x1f]+)*"
    if not re.fullmatch(rf"{in_bucket}|file://(/[^/?#\x00-\x1f]+)+", url) or "/../" in f"{url}/":
        raise ValueError(
            "s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or file:///PATH, "
            "with any keys in the environment"
        )
    return url


def _command(value: object) -> str | None:
    if value is False or value == "off":
        return None
    with contextlib.suppress(ValueError):
        if isinstance(value, str) and "\0" not in value and any(shlex.split(value)[:1]):
            return value
    raise ValueError("a program and its arguments as one text, with every quote closed, or off")


def _setting(default: object, parse: Callable[[object], object], shape: str, summary: str) -> Any:
    """Make a field of `Settings`. `shape` names the flag's value in the help; a switch has none."""
    return field(default=default, metadata={"parse": parse, "shape": shape, "summary": summary})


@dataclass(frozen=True)
class Settings:
    """Holds a run's settings, parsed.

    They travel and are stored as the user spelt them, in the form that `tidy` returns, and `of`
    parses that form. To add a setting, add a field here.
    """

    dir: str | None = _setting(None, _text, "PATH", "Start or continue the run in this folder.")
    name: str | None = _setting(None, _text, "NAME", "A suffix for the numbered run folder.")
    root: str | None = _setting(None, _text, "PATH", "Where numbered runs go. Default: runs.")
    seed: int = _setting(
        0, _whole(0), "N", "Decides every random draw, with the script's own seed. Default: 0."
    )
    device: str = _setting(
        AUTO, _device, "DEVICE", "auto (default), cpu, or an accelerator: cuda, cuda:N, xpu, mps."
    )
    framework: str = _setting(
        AUTO, _framework, "NAME", "torch or tf. Default: the one that the script imports."
    )
    precision: str = _setting(
        "fp32", _one_of("fp32", "bf16", "fp16"), "KIND", "fp32 (default), bf16 or fp16."
    )
    deterministic: bool = _setting(False, _switch, "", "Use only repeatable GPU kernels.")
    lanes: int = _setting(
        1, _whole(1), "N", "Cut each batch into N parts. Default: one for each process."
    )
    nproc: int | str | None = _setting(
        None, _nproc, "N", "Processes on this machine; auto is one for each GPU. Default: 1."
    )
    gpus: tuple[int, ...] = _setting((), _gpus, "LIST", "Train on these GPUs, such as 0,1.")
    strategy: str = _setting(
        "ddp", _one_of("ddp", "fsdp"), "KIND", "ddp (default), or fsdp to shard the model."
    )
    backend: str = _setting(
        AUTO, _one_of(AUTO, "gloo", "nccl"), "KIND", "Default: nccl on CUDA, else gloo."
    )
    nodes: tuple[int, int] = _setting((1, 1), _nodes, "N|MIN:MAX", "Machines. Default: 1.")
    node_rank: int | None = _setting(
        None, _node_rank, "N", "This machine's number, or the environment variable that has it."
    )
    host: str | None = _setting(None, _text, "HOST", "The address of machine 0.")
    port: int | None = _setting(None, _port, "N", "The port that the machines meet at.")
    weights: str | None = _setting(
        None, _text, "SOURCE", "Begin with the weights of another run, checkpoint or file."
    )
    save_every: Cadence = _setting(  # noqa: RUF009
        Cadence(epochs=1, seconds=600),
        _cadence,
        "WHEN",
        "50steps, 2epochs or 10m; join several with commas. Default: 1epoch,10m.",
    )
    variables: str = _setting(
        AUTO, _auto_or_off, "auto|off", "Save the script's own variables. Default: auto."
    )
    restart: str = _setting(
        "warm",
        _one_of("warm", "early", "cold"),
        "warm|early|cold",
        "Fork restarts from the latest safe moment (default), only from start(), or never.",
    )
    resume_at: str = _setting(
        "step", _one_of("step", "epoch"), "step|epoch", "Where a run may go on. Default: step."
    )
    adapter: str = _setting(
        AUTO,
        _auto_or_off,
        "auto|off",
        "Take part in Transformers', Lightning's and Keras's loops. Default: auto.",
    )
    keep: int | None = _setting(3, _keep, "N", "How many checkpoints stay, or all. Default: 3.")
    mirror: str | None = _setting(
        None, mirror_url, "URL", "Keep a copy of the run at s3://, gs://, az:// or file://, or off."
    )
    notify: str | None = _setting(
        None,
        _command,
        "COMMAND",
        "Run this on a restart, a stop, a failure and the finish, with JSON on its input; or off.",
    )
    best: Goal | None = _setting(  # noqa: RUF009
        None, _goal, "METRIC:min|max", "Keep the weights with the best value of a metric."
    )
    tensorboard: bool = _setting(True, _switch, "", "Write curves for TensorBoard. Default: on.")
    max_restarts: int = _setting(
        2, _whole(0), "N", "Restarts in a row that get no further. Default: 2."
    )
    time_limit: float | None = _setting(
        None, parse_duration, "TIME", "Save and exit with 75 after this long."
    )
    grace: float = _setting(
        30.0, parse_duration, "TIME", "How long a plain program has to stop. Default: 30s."
    )
    hang_timeout: float | None = _setting(
        None, _hang_timeout, "TIME", "Longest wait for a sign of life, or off. Default: learned."
    )
    memory_cap: int | None = _setting(
        None, parse_size, "SIZE", "Limit the worker's memory, to rehearse a smaller machine."
    )
    max_nonfinite: int = _setting(
        10, _whole(0), "N", "Non-finite updates in a row to skip; 0 makes one fatal. Default: 10."
    )
    max_bad_samples: Allowance = _setting(  # noqa: RUF009
        Allowance(10, 0.01),
        _allowance,
        "N,P%",
        "Fail once skipped samples pass both numbers; 0 makes one fatal. Default: 10,1%.",
    )
    on_leak: str = _setting(
        "restart",
        _one_of("restart", "fail", "ignore"),
        "ACTION",
        "When memory keeps growing: restart (default), fail or ignore.",
    )

    @classmethod
    def of(cls, given: Mapping[str, object]) -> Self:
        """Parse settings in the form that `tidy` returns."""
        return cls(**{name: _parse(name, value) for name, value in given.items()})


_FIELDS = {setting.name: setting for setting in fields(Settings)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def tidy(given: object) -> dict[str, Any]:
    """Check settings from any source, and return them in a form that JSON holds."""
    if not isinstance(given, Mapping):
        raise UsageError(
            f"The config key 'onward' holds {given!r}; expected a section of settings."
        )
    tidied = {}
    for key, value in given.items():
        name = str(key).replace("-", "_")
        if name not in _FIELDS:
            advice = suggestion(name, _FIELDS) or f" The settings are {', '.join(_FIELDS)}."
            raise UsageError(f"Onward has no setting {key!r}.{advice}")
        if value is not None:
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            _parse(name, value)
            tidied[name] = value if isinstance(value, bool | int | float) else str(value)
    return tidied


def _parse(name: str, value: object) -> Any:
    try:
        return _FIELDS[name].metadata["parse"](value)
    except ValueError as expected:
        if name == "notify":  # It may hold a token, and messages end up in logs.
            raise UsageError(f"{flag(name)} is no command; expected {expected}.") from None
        if name == "mirror":  # Likewise, a key.
            value = re.sub(r"(?<=//).*(?=@)|(?<=\?).*", "...", str(value))
        raise UsageError(f"{flag(name)} is {value!r}; expected {expected}.") from None
