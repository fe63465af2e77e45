"""A trainer's statistics, and what follows from them: is an epoch the best, kept, or the last."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from onward import format
from onward.config.settings import Goal
from onward.errors import UsageError, suggestion

LEARNING_RATE = "LearningRate/group"  # followed by the number of the optimizer's group


@dataclass
class Average:
    """One statistic of one loader. The attributes are named as pytracking's are."""

    val: Any = math.nan  # the latest value
    sum: Any = 0.0  # over the current epoch
    count: float = 0.0
    history: list[Any] = field(default_factory=list)  # the mean of each epoch that had any value
    epochs: list[int] = field(default_factory=list)  # which epochs those were

    @property
    def avg(self) -> Any:
        """The mean of the current epoch so far."""
        return self.sum / self.count if self.count else math.nan

    def update(self, value: Any, weight: float = 1.0) -> None:
        self.val = value
        self.sum = self.sum + value * weight
        self.count += weight


class Statistics(dict[str, dict[str, Average]]):
    """`stats[loader][name]`. New names may appear at any time."""

    def add(self, loader: str, values: Mapping[str, Any], weight: float = 1.0) -> None:
        averages = self.setdefault(loader, {})
        for name, value in values.items():
            is_single = getattr(value, "ndim", None) == 0
            average = averages.get(name) or averages.setdefault(name, Average())
            average.update(value.item() if is_single else value, weight)

    def means(self, loader: str) -> dict[str, float]:
        """Return the current epoch's means that are single numbers."""
        means = {name: average.avg for name, average in self[loader].items() if average.count}
        return {name: mean for name, mean in means.items() if isinstance(mean, float)}

    def end_epoch(self, epoch: int) -> None:
        for averages in self.values():
            for average in averages.values():
                if average.count:
                    average.history.append(average.avg)
                    average.epochs.append(epoch)
                average.sum = average.count = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {
            loader: {name: format.AVERAGE.dump(average) for name, average in averages.items()}
            for loader, averages in self.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for loader in {**self, **state}:
            saved = state.get(loader, {})
            self[loader] = {
                name: Average(**format.AVERAGE.load(fields)) for name, fields in saved.items()
            }


Interval = int | Sequence[Sequence[int]] | None


@dataclass(frozen=True)
class Monitor:
    """The statistic that says whether training still helps."""

    loader: str
    goal: Goal

    @classmethod
    def parse(cls, text: str, loaders: Sequence[str]) -> Self:
        """Read `val/loss:min` or `min val_loss`. A bare name is the first loader's."""
        name, _, direction = str(text).rpartition(":")
        if direction not in ("min", "max"):
            direction, _, name = str(text).partition(" ")
        if direction not in ("min", "max") or not name or not loaders:
            raise UsageError(
                f"monitor is {text!r}; expected a loader's statistic and a direction, "
                "such as 'val/loss:min' or 'max val_accuracy'."
            )
        for loader in sorted(loaders, key=len, reverse=True):
            if name.startswith((f"{loader}/", f"{loader}_")):
                return cls(loader, Goal(name[len(loader) + 1 :], direction == "min"))
        return cls(loaders[0], Goal(name, direction == "min"))

    def __str__(self) -> str:
        return f"{self.loader}/{self.goal.metric}"

    def measured(self, stats: Statistics, epoch: int) -> Average | None:
        """Return the statistic, if this finished epoch has added to its history."""
        average = stats[self.loader].get(self.goal.metric)
        if stats[self.loader] and not average:
            known = [f"{loader}/{name}" for loader in stats for name in stats[loader]]
            raise UsageError(
                f"monitor names {self.goal.metric!r}, which the loader {self.loader!r} does not "
                f"have.{suggestion(str(self), known)} There are: {', '.join(known)}."
            )
        return average if average and average.epochs[-1:] == [epoch] else None

    def since_best(self, history: Sequence[float]) -> int:
        """Count the measurements since the best. A tie or a NaN is no improvement."""
        best, since = None, 0
        for value in history:
            if math.isfinite(value) and self.goal.beats(value, best):
                best, since = value, 0
            else:
                since += 1
        return since


def whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{name} is {value!r}; expected a whole number from {least} up.")
    return int(value)


def stages_of(interval: Any) -> list[tuple[int, int]]:
    """Read a `checkpoint_interval` as rising pairs of (from epoch, every)."""
    if interval is None:
        return []
    pairs = interval if isinstance(interval, list | tuple) else [(0, interval)]
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise UsageError(
            f"checkpoint_interval is {interval!r}; expected a number of epochs, "
            "or pairs of (from epoch, every) such as [(0, 5), (200, 1)]."
        )
    return sorted(
        (whole("checkpoint_interval's epoch", first, 0), whole("checkpoint_interval", every, 1))
        for first, every in pairs
    )


def is_kept(stages: Sequence[tuple[int, int]], epoch: int) -> bool:
    begun = [every for first, every in stages if first <= epoch]
    return bool(begun) and epoch % begun[-1] == 0
