"""What a run's checkpoints say about it, read without torch and without their weights."""

import json
import struct
from pathlib import Path
from typing import Any

from onward.errors import CheckpointError
from onward.runs.paths import STATE_FILE, RunPaths
from onward.store.checkpoints import Checkpoints
from onward.store.layout import TREE, read_header
from onward.store.manifest import Damaged, read_manifest
from onward.store.slots import map_file

NO_LESSONS = {"memory_limits": {}, "split_batches": 0, "skipped_updates": 0, "skipped_samples": {}}


def list_checkpoints(paths: RunPaths) -> list[dict[str, Any]]:
    """Oldest first, then the named ones. Sizes are checked; checksums are `onward verify`'s."""
    checkpoints, found = Checkpoints(paths.checkpoints), []
    for folder in [*reversed(checkpoints.by_step()), *checkpoints.named()]:
        try:
            found.append({"name": folder.name, **_facts(folder), "damage": None})
        except CheckpointError as error:
            if folder.exists():  # Otherwise the run has just pruned it.
                found.append({"name": folder.name, "damage": str(error)})
    return found


def _facts(folder: Path) -> dict[str, Any]:
    manifest = read_manifest(folder)
    for name, expected in manifest.files.items():
        try:
            size = (folder / name).stat().st_size
        except OSError:
            raise Damaged(f"{name} is missing") from None
        if size != expected["bytes"]:
            raise Damaged(f"{name} has {size:,} bytes instead of {expected['bytes']:,}")
    size = sum(file["bytes"] for file in manifest.files.values())
    return {"step": manifest.step, "epoch": manifest.epoch, "time": manifest.time, "bytes": size}


def read_lessons(paths: RunPaths) -> dict[str, Any]:
    """The memory limits and what was skipped, as of the newest readable checkpoint."""
    for folder in Checkpoints(paths.checkpoints).by_step():
        try:
            return _decisions(_read_parts(folder / STATE_FILE))
        except (OSError, ValueError, LookupError, TypeError, AttributeError, struct.error):
            continue
    return NO_LESSONS


def _decisions(parts: dict[str, Any]) -> dict[str, Any]:
    limits, skips = parts["limits"], parts["skips"]
    return {
        "memory_limits": {
            purpose: {"fitted": float(limit["fitted"]), "failed": float(limit["failed"])}
            for purpose, limit in limits.items()
            if limit["failed"] != float("inf")
        },
        "split_batches": int(skips["split_batches"]),
        "skipped_updates": int(skips["nonfinite_count"]),
        "skipped_samples": {
            loader: {index: int(times) for index, times in samples.items()}
            for loader, samples in skips["samples"].items()
        },
    }


def _read_parts(path: Path) -> Any:
    image = map_file(path)
    entries, header_size = read_header(image)
    start, end = entries[TREE]["data_offsets"]
    tree = json.loads(bytes(image[header_size + start : header_size + end]))

    def plain(node: Any) -> Any:
        """Of the kinds in `frameworks.state.encoding`, only dicts of numbers are needed here."""
        if not isinstance(node, dict):
            return node
        if node["t"] == "shared":
            return plain(tree["shared"][node["v"]])
        return {str(key): plain(value) for key, value in node["v"]} if node["t"] == "dict" else None

    return plain(tree["parts"])
