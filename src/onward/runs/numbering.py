"""Where a new run goes: `<root>/<family>/<model>/NNN[_name]`."""

import ast
import logging
import os
import re
from pathlib import Path

from onward.errors import UsageError
from onward.runs import durable
from onward.runs.paths import RunPaths

_log = logging.getLogger(__name__)

_FAMILIES_FOLDER = "models"
_NAME_VARIABLE = "MODEL_NAME"
_MAX_NAME_BYTES = 200
_NUMBERED = re.compile(r"([0-9]{3,})(?:_(.*))?", re.DOTALL)
_UNFIT_FOR_A_NAME = re.compile(r"[/\\\x00-\x1f\x7f]")


def model_folder(script: Path | None, root: Path) -> Path:
    """The folder that holds a script's numbered runs."""
    if script is None:
        return root / "interactive"
    return root.joinpath(*_family(script), _model_name(script) or script.stem)


def _family(script: Path) -> tuple[str, ...]:
    folders = Path(os.path.abspath(script)).parent.parts
    starts = [index + 1 for index, name in enumerate(folders) if name == _FAMILIES_FOLDER]
    return folders[starts[-1] :] if starts else ()


def _model_name(script: Path) -> str | None:
    """Read and not run, since importing a script costs seconds and may begin to train."""
    try:
        statements = ast.parse(script.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        # Python says it better when the script is launched.
        return None
    values = [value for statement in statements if (value := _assigned_name(statement))]
    if not values:
        return None
    match values[-1]:
        case ast.Constant(value=str(name)):
            # Many scripts keep a hub's `owner/model` under this name.
            return _UNFIT_FOR_A_NAME.sub("-", name).strip(". ")
    _log.warning(
        "%s:%d: %s is not a plain string, so the runs are filed under %r.",
        *(script, values[-1].lineno, _NAME_VARIABLE, script.stem),
    )
    return None


def _assigned_name(statement: ast.stmt) -> ast.expr | None:
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return None
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    is_named = any(isinstance(name, ast.Name) and name.id == _NAME_VARIABLE for name in targets)
    return statement.value if is_named else None


def split_folder_name(folder_name: str) -> tuple[int | None, str]:
    """A run's number and name: `007_wide` gives (7, "wide"), and `spot` gives (None, "spot")."""
    match = _NUMBERED.fullmatch(folder_name)
    return (int(match[1]), match[2] or "") if match else (None, folder_name)


def new_run_folder(parent: Path, name: str | None) -> Path:
    """Make the next numbered folder. Launches at the same moment get different numbers."""
    if name:
        _check_name(name)
    try:
        parent.mkdir(parents=True, exist_ok=True)
        number = _highest_number(parent) + 1
        while not (folder := _claim(parent, number)):
            number += 1
        if name:
            folder = folder.rename(f"{folder}_{name}")
        durable.sync(parent)
    except OSError as error:
        raise UsageError(
            f"Cannot make a run folder in {parent}: {error.strerror}. "
            "Choose another place with --root or EXPS_PATH."
        ) from None
    return folder


def _check_name(name: str) -> None:
    is_too_long = len(os.fsencode(name)) > _MAX_NAME_BYTES
    if is_too_long or _UNFIT_FOR_A_NAME.search(name) or not name.strip(". "):
        raise UsageError(
            f"The run name {name!r} cannot be part of a folder's name. Use a word or a few, "
            f"of at most {_MAX_NAME_BYTES} bytes, with no slash and no control character."
        )


def _highest_number(parent: Path) -> int:
    numbered = [
        (number, entry)
        for entry in parent.iterdir()
        if (number := split_folder_name(entry.name)[0]) is not None
    ]
    for number, entry in sorted(numbered, reverse=True):
        if _counts(entry, number):
            return number
    return -1


def _counts(entry: Path, number: int) -> bool:
    """Another tool's `012` counts as a run, but a full `20240131_plots` must not set the count."""
    try:
        if number < 1000 or RunPaths(entry).record.exists():
            return entry.is_dir()
        return not os.listdir(entry)
    except OSError:
        return False


def _claim(parent: Path, number: int) -> Path | None:
    """Take a number by making its bare folder, which is atomic even where locks do not work."""
    folder = parent / f"{number:03d}"
    try:
        folder.mkdir()
    except FileExistsError:
        return None
    # An earlier claimant may have freed the bare name by adding its own name to it.
    if any(entry.startswith(f"{folder.name}_") for entry in os.listdir(parent)):
        folder.rmdir()
        return None
    return folder
