"""Reads a source of state: a checkpoint of Onward's, or a file of another tool's."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from onward.errors import CheckpointError, UsageError, announce, suggestion
from onward.format import Extras, Tree
from onward.runs.find import LATEST
from onward.runs.paths import STATE_FILE
from onward.runs.remote import with_urls
from onward.state.constructors import from_pytracking
from onward.state.decode import Decoder
from onward.state.encode import Encoder
from onward.state.file import StateFile, StoredStateFile
from onward.state.optimizer_state import read_other_shares
from onward.store.audit import identity
from onward.store.checkpoints import read_manifest
from onward.store.foreign import folders, outputs, pretrained
from onward.store.select import Choice, choose_checkpoint, holds_other_files
from onward.tensors.modules import with_plain_keys
from onward.weights.constructors import from_ritm
from onward.weights.fit import Weights, is_weights, plain_weights
from onward.weights.keras_files import SUFFIX, read_keras_file
from onward.weights.torch_files import read_file

# Given the fields that a source has and those of them that are modules, picks the ones to read.
Select = Callable[[list[str], list[str]], Iterable[str]]

# Where Onward's examples and the other tools keep the network.
_USUAL_FIELDS = ("model", "net", "state_dict", "model_state_dict")
# Stands for the network in a file that holds nothing else, and so gives it no name.
WHOLE_FILE = ""


class Loaded(dict[str, Any]):
    """The state of each tracked object by its name, or the keys of another tool's file."""

    state: dict[Any, Any]  # `run.state`
    step: int  # 0 where another tool's file does not say, and so is `epoch`
    epoch: int
    path: Path | str  # a URL, for a run that was read from its mirror
    _modules: list[str]  # the fields that are a module's weights
    _constructors: dict[str, dict[str, Any] | None]  # by field
    _classes: dict[str, Any]  # the name of each field's class, where the source has it


def read_source(source: Path, choice: Choice, select: Select) -> Loaded:
    """Read the chosen checkpoint of a file, folder or run that `store.select.locate` has found."""
    if source.is_file():
        if choice not in (Choice(), Choice(LATEST)):
            raise UsageError(f"{source} is one file. To choose a checkpoint, give its folder.")
        if pretrained.index_of(source):
            announce(f"{source} is one shard of a model. For all its weights, give the folder.")
        return _read_foreign(source, select)
    if not holds_other_files(source):
        return _read_own(source, choice, select)
    if choice.step is not None and all(
        folders.step_of(file) is None for file in folders.files_in(source)
    ):
        raise UsageError(f"The files in {source} are not named by step. Give an epoch or a name.")
    *others, last = outputs.choose_files(source, **vars(choice))
    for path in others:
        try:
            return _read_foreign(path, select)
        except CheckpointError as damage:
            announce(f"{damage} Trying the one before.")
    return _read_foreign(last, select)


def _read_own(source: Path, choice: Choice, select: Select) -> Loaded:
    """Read one of Onward's checkpoints, and choose again if a live run prunes or replaces it."""
    while True:
        folder, manifest = choose_checkpoint(source, **vars(choice))
        before = identity(folder)
        try:
            loaded = read_checkpoint(folder, select)
            if identity(folder) == before and read_manifest(folder) == manifest:
                return loaded
        except (FileNotFoundError, CheckpointError):
            if before is not None and identity(folder) == before:
                raise


def read_checkpoint(folder: Path, select: Select) -> Loaded:
    """Read one of Onward's own checkpoints, whose checksums the caller has checked."""
    manifest = read_manifest(folder)
    state_file = StoredStateFile(folder / STATE_FILE)
    tree = state_file.tree
    decoder = Decoder(tree, state_file.tensor, None)
    extras = decoder.decode(tree[Tree.EXTRAS])
    modules = list(extras["hidden"])
    fields = select(list(tree[Tree.OBJECTS]), modules)
    loaded = Loaded({field: decoder.decode(tree[Tree.OBJECTS][field]) for field in fields})
    for field in fields:
        if field in modules:
            loaded[field] = with_plain_keys(loaded[field])
        elif field in tree.get(Tree.OPTIMIZER_SHARES, ()) and manifest.name is None:
            loaded[field]["state"] |= read_other_shares(state_file, field, None, None)
    loaded.state = decoder.decode(tree[Tree.VALUES])
    loaded.step, loaded.epoch, loaded.path = manifest.step, manifest.epoch, folder
    loaded._modules = [field for field in modules if field in loaded]
    loaded._classes = extras.get(Extras.CLASSES, {})
    records = tree[Tree.CONSTRUCTORS]
    loaded._constructors = {field: decoder.decode(records[field]) for field in records}
    return loaded


def write_weights(fields: Mapping[str, Weights], path: Path) -> None:
    """Write a state file that holds only modules' weights, as `read_checkpoint` reads it."""
    encoder = Encoder()
    sections = {
        Tree.OBJECTS: {field: encoder.encode(dict(item), field) for field, item in fields.items()},
        Tree.EXTRAS: encoder.encode({"hidden": dict.fromkeys(fields)}, "__extras__"),
        Tree.VALUES: encoder.encode({}, "run.state"),
        Tree.CONSTRUCTORS: {},
    }
    tree = encoder.tree(**sections)
    StateFile(tree, encoder.tensors, []).write(path)


def _read_shards(index: Path) -> dict[str, Any]:
    """Read all of a model's shards, or raise, since a part would leave the rest of it random."""
    weights: dict[str, Any] = {}
    for path, keys in pretrained.shards_of(index).items():
        shard = read_file(path)
        if lacking := [key for key in keys if not isinstance(shard, Mapping) or key not in shard]:
            raise CheckpointError(
                f"{path} lacks {lacking[0]}, which {index.name} says it holds. "
                "Copy the folder again, or use an earlier checkpoint."
            )
        weights |= {key: shard[key] for key in keys}
    return weights


def _read_content(path: Path) -> Any:
    if path.name.endswith(pretrained.INDEX_SUFFIX):
        return _read_shards(path)
    return read_keras_file(path) if path.name.endswith(SUFFIX) else read_file(path)


def _read_foreign(path: Path, select: Select) -> Loaded:
    content = _read_content(path)
    try:
        content = plain_weights(content)
        if not isinstance(content, Mapping):
            raise CheckpointError(
                f"{path} holds a {type(content).__name__}; expected a checkpoint or a state_dict."
            )
        values = {key: plain_weights(value) for key, value in content.items()}
    except (AttributeError, KeyError, TypeError, RecursionError):
        raise CheckpointError(f"{path} is damaged: a module in it is not whole.") from None
    modules = [key for key, value in values.items() if isinstance(key, str) and is_weights(value)]
    is_plain = is_weights(values)
    fields = select(list(values), list(values) if is_plain else modules)
    loaded = Loaded({field: values[field] for field in fields})
    loaded.state, loaded.path = {}, path
    steps = (values.get(key) for key in ("n_total_iter", "global_step", "step"))
    loaded.step = _count(*steps, folders.step_of(path))
    noted = pretrained.trainer_state(path).get("epoch")  # with a fraction, in mid-epoch
    loaded.epoch = _count(values.get("epoch"), folders.epoch_of(path), noted)
    loaded._modules = [WHOLE_FILE] if is_plain else [key for key in modules if key in loaded]
    loaded._classes = {"net": values.get("net_type")}
    loaded._constructors = {
        "net": from_pytracking(values.get("constructor")),
        "state_dict": from_ritm(values.get("config")),
    }
    return loaded


def _count(*candidates: Any) -> int:
    for candidate in candidates:
        with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
            return int(candidate)
    return 0


def finished_epochs(loaded: Loaded) -> int:
    """Return the epoch as `onward.Trainer` counts it, which may have gone on from another run's."""
    progress = loaded.get("trainer")
    return _count(progress.get("epoch") if isinstance(progress, Mapping) else None, loaded.epoch)


def only_modules(fields: list[str], modules: list[str]) -> list[str]:
    return modules


def weights_of(loaded: Loaded) -> dict[str, Weights]:
    """Return each module's weights by its field, the main network first."""
    if not loaded._modules:
        raise CheckpointError(f"{loaded.path} holds no module's weights.")
    fields = sorted(loaded._modules, key=lambda field: field not in _USUAL_FIELDS)
    return {field: loaded[field] if field in loaded else dict(loaded) for field in fields}


def main_field(loaded: Loaded, asked: str | None) -> str:
    """Return the field that was asked for, or the only module, or the one with a usual name."""
    fields = list(weights_of(loaded))
    if asked in fields:
        return asked
    if asked is not None:
        there = "only plain weights" if fields == [WHOLE_FILE] else ", ".join(fields)
        hint = suggestion(asked, fields)
        raise UsageError(f"{loaded.path} has no module {asked!r}.{hint} It holds {there}.")
    if len(fields) > 1 and sum(field in _USUAL_FIELDS for field in fields) != 1:
        raise UsageError(
            f"{loaded.path} holds several modules: {', '.join(fields)}. "
            "Name one of them as the field."
        )
    return fields[0]


def origin(path: Path | str, field: str) -> str:
    """Name a module's weights for a message."""
    return with_urls(path if field == WHOLE_FILE else f"{field!r} in {path}")
