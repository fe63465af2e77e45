"""A batch on its way to the script, and finding it again when the script hands it back."""

from typing import Any, NoReturn

import torch

from onward.data.batch import Batch, Source, TooLarge
from onward.data.collation import Collation
from onward.errors import UsageError
from onward.frameworks.batches import Fingerprint, to_device
from onward.frameworks.memory import is_out_of_memory


class Delivery:
    """The lanes of one batch, with the means to fetch their samples again."""

    def __init__(self, batch: Batch, loader: str, source: Source, collation: Collation) -> None:
        self.batch, self.loader, self.source, self.collation = batch, loader, source, collation
        self.lanes = batch.lanes
        self._fingerprint: Fingerprint | None = None

    def for_script(self, device: torch.device, several_lanes: bool) -> Any:
        """A plain batch on the device if there is one; else a value for `update` or `lanes`."""
        if several_lanes:
            return Lanes(self, "This process has several lanes of the batch")
        if not self.lanes:
            return Lanes(self, "The batch is too short to give this process a sample")
        lane = self.lanes[0]
        try:
            lane.data = to_device(lane.data, device)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        else:
            if lane.data is not TooLarge:
                self._fingerprint = Fingerprint(lane.data)
                return lane.data
        return Lanes(self, "This batch does not fit in memory as a whole")

    def is_same(self, value: object) -> bool:
        return self._fingerprint is not None and self._fingerprint.matches(value)


class Lanes:
    """A batch that only `run.update` or `run.lanes` can open."""

    def __init__(self, delivery: Delivery, reason: str) -> None:
        self._delivery, self._reason = delivery, reason

    def __repr__(self) -> str:
        return f"<a batch in {len(self._delivery.lanes)} lanes, for run.update or run.lanes>"

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise UsageError(
            f"{self._reason}, so the loop cannot look inside it. Pass it whole to "
            "run.update(optimizer, loss_fn, batch) and unpack it in loss_fn, "
            "or write `for lane in run.lanes(batch)`."
        )

    __iter__ = __getitem__ = __setitem__ = __len__ = __contains__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, arguments: Any = (), *_: Any, **__: Any
    ) -> Any:
        lanes = next((item for item in arguments if isinstance(item, Lanes)), None)
        return lanes._refuse() if lanes is not None else NotImplemented

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Debuggers and `copy` look for these.
            raise AttributeError(name)
        self._refuse()


def delivery_of(value: object) -> Delivery | None:
    return value._delivery if isinstance(value, Lanes) else None
