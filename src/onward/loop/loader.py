"""What `run.loader` returns."""

from collections.abc import Iterator
from typing import Any

from onward.loop.feed import Feed
from onward.loop.passes import Pass


class Loader:
    """Batches in an order that follows from the seed. A turn of a training loader is a step."""

    def __init__(self, feed: Feed, original: object) -> None:
        self._feed, self._original = feed, original
        self.name, self.training = feed.name, feed.training
        self.dataset, self.batch_size = feed.recipe.dataset, feed.recipe.batch_size

    @property
    def position(self) -> int:
        """The number of the current batch in its pass. `enumerate` gets it wrong after a resume."""
        return self._feed.delivered.batch.number if self._feed.delivered else 0

    def __iter__(self) -> Iterator[Any]:
        return Pass(self._feed).turns() if self.training else self._feed.look()

    def __len__(self) -> int:
        if (count := self._feed.source.batch_count()) is None:
            raise TypeError(f"The loader {self.name!r} has no length, as its source has none.")
        return count

    def __getattr__(self, name: str) -> Any:
        """Whatever else the `DataLoader` that this one took over has, such as its sampler."""
        if name.startswith("_") or not hasattr(self._original, name):
            raise AttributeError(f"A loader has no attribute {name!r}")
        return getattr(self._original, name)
