"""Works out how XLM goes on in the middle of a shard.

`--reload_checkpoint` restores its weights, epoch, schedule and best scores. But `--max_epoch` and
the patience of `--stopping_criterion` count from each launch, so short launches would never end.
"""

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from onward.compat.shell import flag_value, with_flag
from onward.store.foreign.peek import counters_in

RELOAD_CHECKPOINT = "--reload_checkpoint"
# Of XLM's files only this one has the optimizer's state, which that flag needs.
CHECKPOINT = "checkpoint.pth"
_MAX_EPOCH = "--max_epoch"
_SCORES = re.compile(rb"__log__:(\{.*\})")


@dataclass(frozen=True)
class Rest:
    """Describes what is left of a shard after one of its checkpoints."""

    checkpoint: Path
    epochs: int | None  # for the next launch; None where the command has no limit
    # Whether that launch ends where the patience would run out, and so perhaps before the shard.
    is_provisional: bool = False

    def applied_to(self, words: Sequence[str]) -> list[str]:
        """Return the shard's command with the flags that make it train only the rest."""
        words = with_flag(words, RELOAD_CHECKPOINT, str(self.checkpoint))
        return words if self.epochs is None else with_flag(words, _MAX_EPOCH, str(self.epochs))


def epochs_in(checkpoint: Path) -> int | None:
    """Return how many epochs a checkpoint holds. XLM stores the last one's number, from 0."""
    try:
        stat = checkpoint.stat()
    except OSError:
        return None
    return _epochs_in(checkpoint, (stat.st_mtime_ns, stat.st_size))


@functools.lru_cache
def _epochs_in(checkpoint: Path, version: object) -> int | None:
    """Read each version of a file once, since the vocabulary in it makes that take seconds."""
    epoch = counters_in(checkpoint).get("epoch")
    return None if epoch is None else epoch + 1


def rest_after(checkpoint: Path, words: Sequence[str], cwd: Path) -> Rest | None:
    """Return what is left of the shard that `words` train, or None if that cannot be told."""
    limit, done = flag_value(words, _MAX_EPOCH), epochs_in(checkpoint)
    if done is None:
        return None if limit else Rest(checkpoint, None)
    start = flag_value(words, RELOAD_CHECKPOINT)
    before = epochs_in(cwd / start) if start else 0
    if limit and (before is None or not limit.isdecimal()):
        return None
    left = max(int(limit) - (done - (before or 0)), 0) if limit else None
    criterion = flag_value(words, "--stopping_criterion") or ""
    patience = _patience_left(criterion, _scores_beside(checkpoint), done)
    if patience is not None and (left is None or patience < left):
        return Rest(checkpoint, patience, is_provisional=patience > 0)
    return Rest(checkpoint, left)


def _patience_left(
    criterion: str, scores: Mapping[int, Mapping[str, object]], done: int
) -> int | None:
    """Return how many more epochs may fail to improve, or None if XLM's own count will be right."""
    if not (match := re.fullmatch(r"(_?)(.+),([0-9]+)", criterion)):
        return None
    sign, metric, patience = 1 if match[1] else -1, match[2], int(match[3])
    ranked = [
        (sign * value, epoch)
        for epoch, row in scores.items()
        if epoch < done and isinstance(value := row.get(metric), int | float)
    ]
    without_gain = done - 1 - min(ranked)[1] if ranked else 0
    return max(patience + 1 - without_gain, 0) if without_gain else None


def _scores_beside(checkpoint: Path) -> dict[int, dict[str, object]]:
    """Read each epoch's scores from the logs of all tries. A later try's replace an earlier's."""
    scores = {}
    with contextlib.suppress(OSError):
        logs = checkpoint.parent.parent.glob("*/train.log")
        for row in _rows(sorted(logs, key=lambda log: log.stat().st_mtime_ns)):
            if isinstance(epoch := row.get("epoch"), int):
                scores[epoch] = row
    return scores


def _rows(logs: Iterable[Path]) -> Iterable[dict[str, object]]:
    for log in logs:
        with log.open("rb") as lines:
            for match in filter(None, map(_SCORES.search, lines)):
                with contextlib.suppress(ValueError):  # A kill may have torn the line.
                    yield json.loads(match[1])
