"""Reads a data folder for `onward splits`: common files, and one `split<N>/` for each shard."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from onward.errors import OnwardError, UsageError

_SHARD = re.compile(r"split([0-9]+)")
_MISSPELT = re.compile(r"split[-_ .]?[0-9]+", re.IGNORECASE)
_MOST_NAMED = 5


@dataclass(frozen=True)
class Corpus:
    """Lists the files that every shard shares, and each shard's own."""

    common: list[Path]
    shards: dict[str, list[Path]]  # by folder name, in numeric order

    def link(self, shard: str, folder: Path) -> None:
        """Make `folder` show the common files and one shard. No data is read or moved."""
        try:
            unlink(folder)
            folder.mkdir()
            for path in (*self.common, *self.shards[shard]):
                (folder / path.name).symlink_to(path)
        except OSError as error:
            raise OnwardError(
                f"Cannot make links in {folder.resolve()}: {error.strerror}. "
                "Choose a --dir on a file system that has room, and symbolic links."
            ) from None

    def uneven(self) -> str | None:
        """Describe a shard that lacks a file which another has, if there is one."""
        names = {shard: {path.name for path in paths} for shard, paths in self.shards.items()}
        everywhere = set().union(*names.values())
        for shard, own in names.items():
            if missing := sorted(everywhere - own):
                return f"{shard} lacks {_listed(missing)}, which another shard has"
        return None


def unlink(folder: Path) -> None:
    """Remove a folder of links, and never what they point to."""
    if folder.exists():
        shutil.rmtree(folder)


def read_corpus(folder: Path) -> Corpus:
    """List a data folder, and refuse one with a missing, empty or unreadable shard."""
    entries = _entries(folder)
    for path in filter(Path.is_dir, entries):
        if _MISSPELT.fullmatch(path.name) and not _SHARD.fullmatch(path.name):
            raise UsageError(
                f"Found {path}; expected shards that are named split0, split1, ... "
                "Rename it, or it would never be trained on."
            )
    numbered = sorted(
        (int(match[1]), path)
        for path in entries
        if (match := _SHARD.fullmatch(path.name)) and path.is_dir()
    )
    if not numbered:
        raise UsageError(
            f"{folder} has no shards; expected folders split0, split1, ... beside the common files."
        )
    for expected, (number, path) in enumerate(numbered):
        if number != expected:
            found = f"no split{expected}" if number > expected else f"another split{number}"
            raise UsageError(
                f"{folder} has {path.name} but {found}; expected shards that are numbered from 0 "
                "with no gap. Put the missing one back, or number them anew."
            )
    common = [path for path in entries if not path.is_dir()]
    corpus = Corpus(common, {path.name: _entries(path) for _, path in numbered})
    _check_files(corpus, folder)
    return corpus


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise UsageError(f"Cannot read the data in {folder}: {error.strerror}.") from None


def _check_files(corpus: Corpus, folder: Path) -> None:
    common = {path.name for path in corpus.common}
    for shard, paths in corpus.shards.items():
        if not paths:
            raise UsageError(f"{folder / shard} is empty; expected that shard's training files.")
        if both := [path.name for path in paths if path.name in common]:
            raise UsageError(
                f"{_listed(both)} is both in {folder} and in its {shard}, but a run sees one flat "
                "folder. Rename or remove one of the two."
            )
    for path in corpus.common + [path for paths in corpus.shards.values() for path in paths]:
        if not os.access(path, os.R_OK):
            reason = "permission is denied" if path.exists() else "it is a link to nothing"
            raise UsageError(f"Cannot read {path}: {reason}.")


def _listed(names: list[str]) -> str:
    more = ", ..." if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
