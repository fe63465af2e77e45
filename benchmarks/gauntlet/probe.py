"""The loss that every script computes. It writes down each update, and brings on the faults."""

import os
import resource
import signal
import time
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.gauntlet import course
from benchmarks.gauntlet.course import Cue
from benchmarks.gauntlet.faults import FAULTS, look_for_half_written
from benchmarks.gauntlet.workload import digest

_STEP_SECONDS = 0.05  # stands for the time that a real model takes
# The batch that holds this sample in this epoch is bad each time that it is tried.
_BAD_SAMPLE, _BAD_EPOCH = 17, 2
_PADDED_BYTES = 1 << 30  # for each sample of that batch. The pages are never touched.
_FITTING_SAMPLES = 5


class Probe:
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self._name = os.environ[course.VARIABLE]
        self._cues = FAULTS[self._name].strikes
        self._rank = int(os.environ.get("RANK", 0))
        self._pending: list[tuple[int, int]] = []  # the epoch and index of each sample
        optimizer.register_step_post_hook(lambda *_: self._after_update())
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # See `faults.die_in_next_save`.
        if self._name == "kill-in-save":
            look_for_half_written(Path())
        if self._name == "oversized":
            cap = psutil.Process().memory_info().data + (_FITTING_SAMPLES + 0.9) * _PADDED_BYTES
            resource.setrlimit(resource.RLIMIT_DATA, (int(cap), resource.RLIM_INFINITY))

    def loss(self, model: nn.Module, batch: list[torch.Tensor], epoch: int) -> torch.Tensor:
        images, labels, indices = batch
        self._wait_at(Cue(self._updates(), rank=self._rank))
        time.sleep(_STEP_SECONDS)
        fault = self._name if epoch == _BAD_EPOCH and _BAD_SAMPLE in indices else None
        if fault == "oversized":
            torch.empty(len(images), _PADDED_BYTES, dtype=torch.uint8)
        if fault == "nan-input":
            images = images.masked_fill((indices == _BAD_SAMPLE).view(-1, 1, 1, 1), torch.nan)
        loss = F.cross_entropy(model(images), labels)
        if fault == "nan-loss":
            loss = loss * torch.nan
        if loss.isfinite():
            self._pending += [(epoch, index) for index in indices.tolist()]
        return loss

    def finish(self) -> None:
        if self._rank == 0:
            state = self._model.state_dict().values()
            is_finite = all(bool(tensor.isfinite().all()) for tensor in state)
            course.tell("end", weights=digest(self._model), finite=is_finite)

    def _updates(self) -> int:
        """By the optimizer's own count, which goes back with the weights under every tool."""
        return next((int(state["step"]) for state in self._optimizer.state.values()), 0)

    def _after_update(self) -> None:
        samples, self._pending = self._pending, []
        if not samples:  # Lightning steps the optimizer for a skipped batch too, without gradients.
            return
        weights = next(self._model.parameters()).detach().numpy().tobytes()[:32].hex()
        number = self._updates()
        course.tell("update", rank=self._rank, number=number, samples=samples, weights=weights)
        self._wait_at(Cue(number, in_forward=False, rank=self._rank))

    def _wait_at(self, cue: Cue) -> None:
        if cue in self._cues and not cue.passed.exists():
            course.tell("cue", name=str(cue.passed))
            while not cue.passed.exists():
                time.sleep(0.01)
            if self._name == "hang":
                time.sleep(10**6)
