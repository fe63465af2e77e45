"""A trainer's statistics: weighted means by loader and name, with one entry per epoch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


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
        """The current epoch's means that are single numbers."""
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
            loader: {name: dict(vars(average)) for name, average in averages.items()}
            for loader, averages in self.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for loader in {**self, **state}:
            saved = state.get(loader, {})
            self[loader] = {name: Average(**fields) for name, fields in saved.items()}
