"""Describes one launch of a run: its command and config, and the settings they give."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from onward.config.layers import resolve
from onward.config.merging import SETTINGS_SECTION
from onward.config.settings import flag, tidy
from onward.config.tree import Config
from onward.errors import UsageError
from onward.runs.find import model_folder, new_run_folder, runs_root
from onward.runs.places import refuse_url
from onward.runs.record import Command
from onward.runs.secrets import References

# The folder may be moved, and a run may come back on other machines.
_NOT_SAVED = ("dir", "nodes", "node_rank", "host", "port")


@dataclass(frozen=True)
class Launch:
    """Holds what one command asks for, before any run folder is opened."""

    command: Command
    script: Path | None  # gives the run its family and model, and its source files
    tree: dict[Any, Any]  # the merged config, references unresolved
    # For a fork: fills the new folder, given that and a way to speak to the user.
    origin: Callable[[Path, Callable[[str], None]], None] | None = None

    def with_flags(self, flags: Mapping[str, object]) -> Self:
        """Return a launch with these flags on top of the config's `onward` section."""
        section = self.tree.get(SETTINGS_SECTION) or {}
        if not isinstance(section, Mapping) or not (given := tidy(flags)):
            return self
        for name in given.keys() & {"dir", "root"}:
            refuse_url(given[name], flag(name))
        section = {str(key).replace("-", "_"): value for key, value in section.items()}
        return replace(self, tree={**self.tree, SETTINGS_SECTION: section | given})

    @cached_property
    def _resolved(self) -> Config:
        return resolve(self.tree)

    @property
    def config(self) -> Config:
        """Return what the script sees as `run.config`."""
        return Config({k: v for k, v in self._resolved.items() if k != SETTINGS_SECTION})

    @property
    def saved_tree(self) -> dict[Any, Any]:
        """Return the config without the settings that hold for this launch only."""
        tree = dict(self.tree)
        given = tree.pop(SETTINGS_SECTION, None) or {}
        section = {k: v for k, v in given.items() if str(k).replace("-", "_") not in _NOT_SAVED}
        return {**tree, SETTINGS_SECTION: section} if section else tree

    def export_secrets(self) -> References:
        """Make each secret in the command and the config a variable of this process.

        From then on it is blanked out of logs and journals, and stored references lead to it.
        """
        references = References(os.environ)
        references.learn(self.command, self.tree)
        os.environ.update(references.made)
        return references

    def given(self, keywords: Mapping[str, object]) -> dict[str, Any]:
        """Return the settings that someone chose. Flags and files beat the script's keywords."""
        return tidy(keywords) | tidy(self._resolved.get(SETTINGS_SECTION) or {})

    def numbered_runs(self, keywords: Mapping[str, object]) -> Path:
        """Return the folder that holds this script's numbered runs."""
        root = self.given(keywords).get("root")
        return model_folder(
            self.script, runs_root(self.config, root if root is None else str(root))
        )

    def make_numbered_folder(self, keywords: Mapping[str, object]) -> Path:
        """Make the script's next numbered folder, whether or not another was asked for."""
        name = self.given(keywords).get("name")
        return new_run_folder(self.numbered_runs(keywords), name if name is None else str(name))

    def make_folder(self, keywords: Mapping[str, object]) -> Path:
        """Make the folder that was asked for, or else a new numbered one."""
        given = {name: str(value) for name, value in self.given(keywords).items()}
        if "dir" not in given:
            return self.make_numbered_folder(keywords)
        refuse_url(given["dir"], flag("dir"))
        folder = Path(os.path.abspath(os.path.expanduser(given["dir"])))
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            reason = "It is a file" if os.path.isfile(folder) else error.strerror
            raise UsageError(
                f"Cannot use {folder} as a run folder: {reason}. Choose another --dir."
            ) from None
        return folder
