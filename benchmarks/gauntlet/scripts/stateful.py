"""What torchdata's tutorial asks of a data set with random transforms, to resume in mid-epoch."""

import random

import numpy
import torch

from benchmarks.gauntlet.workload import Images


class StatefulImages(Images):
    """`StatefulDataLoader` calls these methods in each loader worker."""

    def state_dict(self) -> dict[str, object]:
        name, keys, *rest = numpy.random.get_state()
        return {
            "torch": torch.get_rng_state(),
            "numpy": (name, keys.tolist(), *rest),  # `torch.load` refuses arrays by default.
            "random": random.getstate(),
        }

    def load_state_dict(self, state: dict[str, object]) -> None:
        torch.set_rng_state(state["torch"])
        numpy.random.set_state(state["numpy"])
        random.setstate(state["random"])
