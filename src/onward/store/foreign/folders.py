"""Finds other tools' checkpoints in a folder: the newest, the best, or a given epoch's."""

import contextlib
import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from onward.errors import CheckpointError, UsageError, announce, suggestion
from onward.runs.find import LATEST
from onward.runs.paths import BEST
from onward.store.foreign import pretrained
from onward.store.foreign.peek import counters_in

_STEP = re.compile(r"(?<![a-z])(?:steps?|iter|iteration|updates?)[-_=]?([0-9]+)")
_EPOCH = re.compile(r"(?<![a-z])(?:epochs?|ep)[-_=]?([0-9]+)")
_COUNTED = re.compile(r"(?:checkpoint|ckpt|step|iter|epoch)[-_=]?([0-9]+)$")
# A score, such as `loss=0.25`, and Lightning's `-v1` for a name that was taken, say nothing of age.
_NO_COUNT = re.compile(r"[0-9]+\.[0-9]+(?:e-?[0-9]+)?|-v[0-9]+$")
# In `resnet50_best.pt`, the number is the model's.
_ROLE = re.compile(r"(?<![a-z])(?:best|last|latest|final)(?![a-z])")
_DRAFT_SUFFIXES = {".tmp", ".temp", ".part", ".partial", ".lock"}

SUFFIXES = (".pth.tar", ".pth", ".pt", ".safetensors", ".ckpt")
_SUBFOLDERS = ("checkpoints", "checkpoint")  # RITM's and Open3D-ML's
# RITM, XLM and Lightning write a file of this name again at every save.
_ROLLING_NAMES = ("last_checkpoint", "checkpoint", "last")
# Files that are dated this many seconds apart, or fewer, may be of the same save.
_SAME_SAVE = 60.0
_EPOCH_NAME = re.compile(r"(?:.*(?:_ep|epoch[-_=]?|ckpt_|periodic-))?([0-9]+)")
_LIGHTNING_LOGS = "lightning_logs"
_LIGHTNING_VERSION = re.compile(r"version_([0-9]+)")
_LIGHTNING_REPEAT = re.compile(r"(.+)-v([0-9]+)\.ckpt")


def number_of(path: Path) -> tuple[int, ...]:
    """Return how far a checkpoint has got by its name, or () if the name does not say."""
    name = _stem(path)
    # The step counts on through the epochs in some programs, and starts again in others.
    labelled = _EPOCH.findall(name)[:1] + _STEP.findall(name)[:1]
    if _ROLE.search(name):
        others = _COUNTED.findall(name)
    else:
        others = re.findall(r"[0-9]+", _NO_COUNT.sub("", name))
    return tuple(map(int, labelled or others or _COUNTED.findall(path.parent.name.lower())))


def is_counted(path: Path) -> bool:
    """Tell whether the name itself shows that its number rises, as `gpt2.pt` does not."""
    return any(label.search(_stem(path)) for label in (_EPOCH, _STEP, _COUNTED))


def _stem(path: Path) -> str:
    return re.sub(r"(\.[a-z][a-z0-9]*)+$", "", path.name.lower())


def by_number(paths: Iterable[Path]) -> list[Path]:
    """Sort by number, highest first, and then by date. Names without a number come last."""
    ranked = []
    for path in paths:
        with contextlib.suppress(OSError):  # The program may have pruned it meanwhile.
            ranked.append((number_of(path), path.stat().st_mtime_ns, path))
    return [path for *_, path in sorted(ranked, reverse=True)]


def newest_first(paths: Iterable[Path]) -> list[Path]:
    """Sort checkpoints by how far they have got, for `--checkpoints` and `onward.load` alike.

    The numbers in the names decide. A rolling file such as `last.ckpt` has none, and goes first
    unless it has fallen behind the highest of the others.
    """
    ordered = by_number(paths)
    highest = next((path for path in ordered if not _is_rolling(path)), None)
    if highest is None:
        return ordered
    ahead = [path for path in ordered if _is_rolling(path) and _has_kept_up(path, highest)]
    return ahead + [path for path in ordered if path not in ahead]


def _is_rolling(path: Path) -> bool:
    # In `checkpoint-500/` it is written only once.
    return _has_rolling_name(path) and not number_of(path)


def _has_rolling_name(path: Path) -> bool:
    repeat = _LIGHTNING_REPEAT.fullmatch(path.name)
    name = repeat[1] if repeat else _bare_name(path)
    return path.name.endswith(SUFFIXES) and name in _ROLLING_NAMES


def _has_kept_up(rolling: Path, other: Path) -> bool:
    """Compare the counters inside two files, or else their dates, which copying changes."""
    mine, theirs = counters_in(rolling), counters_in(other)
    if shared := [key for key in mine if key in theirs]:
        return [mine[key] for key in shared] >= [theirs[key] for key in shared]
    try:
        stat = rolling.stat()
        return stat.st_size > 0 and stat.st_mtime >= other.stat().st_mtime - _SAME_SAVE
    except OSError:  # The program has pruned one of them meanwhile.
        return rolling.exists()


def matching(pattern: str, folder: Path) -> list[Path]:
    """Return the checkpoints that a glob finds from a folder, newest first."""
    names = glob.glob(os.path.expanduser(pattern), root_dir=folder, recursive=True)
    paths = (folder / name for name in names)
    return newest_first(path for path in paths if not _is_draft(path))


def _is_draft(path: Path) -> bool:
    """Tell a temporary file or a folder that is still empty from a checkpoint."""
    with contextlib.suppress(OSError):
        return path.suffix in _DRAFT_SUFFIXES or not os.listdir(path)
    return False


def files_in(folder: Path) -> list[Path]:
    """List the checkpoint files in a folder's usual subfolder for them, or else in itself.

    A model in shards is listed by its index, and a `checkpoint-N` folder by its model's file.
    """
    return next(_groups_in(folder), [])


def _groups_in(folder: Path) -> Iterator[list[Path]]:
    """Yield the folder's own files, and then those of each Lightning version, newest first."""
    versions = {
        path: int(match[1])
        for parent in (folder, folder / _LIGHTNING_LOGS)
        for path in parent.glob("version_*")
        if (match := _LIGHTNING_VERSION.fullmatch(path.name))
    }
    for place in (folder, *sorted(versions, key=lambda path: -versions[path])):
        candidates = (*(place / name for name in _SUBFOLDERS), place)
        if files := next(filter(None, map(_own_files, candidates)), None):
            yield files


def _own_files(folder: Path) -> list[Path]:
    try:
        paths = [folder / name for name in os.listdir(folder) if not name.startswith(".")]
    except OSError:
        return []
    files = {path for path in paths if path.name.endswith(SUFFIXES) and path.is_file()}
    if model := pretrained.model_file(folder):
        files = {model, *(file for file in files if not pretrained.index_of(file))}
    return sorted({*files, *pretrained.checkpoint_files(folder)})


def _bare_name(path: Path) -> str:
    suffix = next((suffix for suffix in SUFFIXES if path.name.endswith(suffix)), path.suffix)
    return path.name.removesuffix(suffix)


def epoch_of(path: Path) -> int | None:
    """Return the epoch in a file's name or at its `checkpoint-N`, as its own tool counts."""
    if pretrained.number_of(path) is not None:
        epoch = pretrained.trainer_state(path).get("epoch")
        if isinstance(epoch, int | float) and float(epoch).is_integer():
            return int(epoch)
    match = _EPOCH_NAME.fullmatch(_bare_name(path))
    if not match and path.suffix == ".ckpt":  # Lightning's names go on with a step or a score.
        match = _EPOCH.search(_stem(path))
    return int(match[1]) if match else None


def step_of(path: Path) -> int | None:
    """Return the step in a file's name, or that of its `checkpoint-N`."""
    if match := _STEP.search(_stem(path)):
        return int(match[1])
    step = pretrained.trainer_state(path).get("global_step")
    return step if isinstance(step, int) else pretrained.number_of(path)


def choose_files(
    folder: Path, name: str | None, epoch: int | None, step: int | None = None
) -> list[Path]:
    """Return the file that is asked for, and then those to fall back on if it is damaged.

    Lightning begins a new version at each launch, a resume too, so earlier ones are searched.
    """
    groups = list(_groups_in(folder))
    for files in groups:
        if found := _choose_among(folder, files, name, epoch, step):
            if len(groups) > 1:
                announce(f"{folder} holds several versions. Taking {found[0]}.")
            return found
    every = [file for files in groups for file in files]
    if name is None:
        wanted = f"at step {step}." if epoch is None else f"of epoch {epoch}."
    else:
        wanted = f"named {name!r}.{suggestion(name, map(_bare_name, every))}"
    raise CheckpointError(f"{folder} has no checkpoint {wanted} There are: {_names(every)}.")


def _choose_among(
    folder: Path, files: list[Path], name: str | None, epoch: int | None, step: int | None
) -> list[Path]:
    saves = [file for file in files if _is_in_series(folder, file)]
    saves.sort(key=lambda file: pretrained.number_of(file) or 0, reverse=True)
    own = [file for file in files if file not in saves]
    model = next(filter(pretrained.is_model_file, own), None)
    if epoch is not None:
        found = [file for file in _without_repeated(files) if epoch_of(file) == epoch]
        last = max((step_of(file) or 0 for file in found), default=0)
        return _only(folder, [file for file in found if (step_of(file) or 0) == last])
    if step is not None:
        found = [file for file in _without_repeated(files) if step_of(file) == step]
        return _only(folder, [file for file in found if file in saves] or found)
    if name is not None and name != LATEST:
        best = pretrained.best_of(saves) if name == BEST else None
        readings = [
            [file for file in saves if file.parent.name in (name, best)],
            [file for file in own if name in (file.name, _bare_name(file))],
            [file for file in own if file.name.startswith(name)],
            [file for file in own if name in re.split(r"[-_.]", file.name)],
        ]
        return _only(folder, next(filter(None, readings), []))
    if saves and not any(_has_rolling_name(file) or is_counted(file) for file in own):
        return _with_final_model(model, saves)
    return _choose_newest(folder, _without_repeated(own), model)


def _is_in_series(folder: Path, file: Path) -> bool:
    """Tell whether a file stands for one of the `checkpoint-N` inside the folder."""
    return file.parent != folder and pretrained.number_of(file) is not None


def _without_repeated(files: list[Path]) -> list[Path]:
    """Keep the last of `last.ckpt`, `last-v1.ckpt` and so on, as Lightning names a file again.

    Other names, such as `best-v1.ckpt`, it gives to whichever is free.
    """
    dated = [file for file in files if is_counted(file) or _has_rolling_name(file)]
    repeats = [match for file in dated if (match := _LIGHTNING_REPEAT.fullmatch(file.name))]
    latest = {f"{m[1]}.ckpt": m[0] for m in sorted(repeats, key=lambda m: int(m[2]))}
    earlier = {*latest, *(match[0] for match in repeats)} - set(latest.values())
    return [file for file in files if file.name not in earlier]


def _with_final_model(model: Path | None, saves: list[Path]) -> list[Path]:
    """Put the model that `save_model` wrote first, unless the training has gone on since."""
    if model is None:
        return saves
    with contextlib.suppress(OSError):  # Reading says what is missing.
        if model.stat().st_mtime < saves[0].stat().st_mtime:
            announce(f"{model} is older than {saves[0].parent.name}, so that is the newest.")
            return saves
    return [model, *saves]


def _choose_newest(folder: Path, files: list[Path], model: Path | None) -> list[Path]:
    """Sort the files whose names show them to be a series, and refuse to guess among others.

    Nobody has chosen these files with a pattern, so a number may be a model's or a shard's.
    """
    rolling = _only(folder, [file for file in files if _has_rolling_name(file)])
    series = [file for file in files if epoch_of(file) is not None]
    series = series or [file for file in files if is_counted(file)]
    ordered = newest_first(rolling + series)
    if not ordered:
        return [model] if model else _only(folder, files)
    if ordered[0] in series:
        _only(folder, [file for file in series if number_of(file) == number_of(ordered[0])])
        if rolling:
            announce(f"{rolling[0]} is empty or out of date, so {ordered[0].name} is the newest.")
    return ordered


def _only(folder: Path, files: list[Path]) -> list[Path]:
    if len(files) > 1:
        raise UsageError(f"Several files in {folder} fit. Name one of them: {_names(files)}.")
    return files


def _names(files: list[Path]) -> str:
    def label(file: Path) -> str:
        return file.name if pretrained.number_of(file) is None else file.parent.name

    ordered = sorted(files, key=lambda f: (pretrained.number_of(f) or epoch_of(f) or 0, f))
    return ", ".join(map(label, ordered))
