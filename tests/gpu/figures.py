"""The figures: a step's time and waits against a bare loop, and the time of a restart.

The two loops are both on the device, and take turns. Onward has its default settings, so snapshots
and every guard are on. The time in which it waits for its turn counts towards the next snapshot,
which makes those about twice as frequent as in a run of its own.
"""

import json
import os
import re
import signal
import time
from functools import partial

from benchmarks.measuring import against, median
from tests.faults.harness import events
from tests.gpu.rig import SCRIPTS
from tests.gpu.sizes import SIZES

_WARM_UP = 4  # turns, for the kernels to be chosen and the first snapshots to be taken
_KILLS = 6  # the fewest that give a median an interval


class _Loop:
    """One launch of `timed.py`."""

    def __init__(self, rig, launched):
        self._rig, self.launched = rig, launched

    def reports(self):
        return map(json.loads, re.findall(r'\{"\w+": .*"time": [\d.]+\}', self.launched.output))

    def report(self, is_wanted):
        return self._rig.until(self.launched, lambda: next(filter(is_wanted, self.reports()), None))

    def take_turn(self, turn):
        """Let it train for a stretch, and return its reports from the start and the end."""
        (self.launched.folder / f"go-{turn}").touch()
        began = self.report(lambda report: report.get("began") == turn)
        return began, self.report(lambda report: report.get("ended") == turn)

    def restart(self, turn):
        """Kill it after a turn, and return the seconds until it has finished a step again."""
        victim, killed_at = self.take_turn(turn)[1]["pid"], time.monotonic()
        os.kill(victim, signal.SIGKILL)
        back = self.report(lambda report: "first" in report and report["time"] > killed_at)
        return back["time"] - killed_at


def measure(rig, model):
    """Yield each figure's name and value."""
    size = SIZES[rig.size]
    counted = _WARM_UP + size.turns
    trial = {"model": model, "counted_turn": counted}
    flags = ["--device", rig.device, "--precision", "bf16" if model == "timed_conv" else "fp32"]
    ours = _Loop(rig, rig.onward("onward", "timed.py", *flags, trial={**trial, "onward": True}))
    bare = _Loop(rig, rig.python("bare", SCRIPTS / "timed.py", trial={**trial, "onward": False}))

    turns = [[loop.take_turn(turn) for loop in (ours, bare)] for turn in range(counted + 1)]
    times = [
        [(ended["time"] - began["time"]) / size.stretch for began, ended in side]
        for side in zip(*turns[_WARM_UP:counted], strict=True)
    ]
    first, last = (turns[turn][0][0]["time"] for turn in (_WARM_UP, counted))
    snapshots = sum("snapshot" in each and first < each["time"] < last for each in ours.reports())
    taken = f"snapshots in {size.turns * size.stretch} steps: {snapshots}"
    yield "time per step against a bare loop", f"{against(*times, '.3f')}; {taken}"
    if rig.device != "cpu":
        own, other = (ended["waits"] / size.stretch for _, ended in turns[counted])
        yield "waits for the device in a step", f"{own:.2f}, against {other:.2f}"

    bare.launched.end()
    restarts = [ours.restart(counted + 1 + kill) for kill in range(_KILLS)]
    yield "from a kill to the end of the next step", median(restarts).text(".2f", "s")
    journal = events(ours.launched.folder / "run", "restart")
    assert journal[-1]["step"], "no snapshot was taken"
    lost = [restart["steps_lost"] for restart in journal]
    yield "steps redone after a kill", f"{min(lost)} to {max(lost)}"


FIGURES = {
    "ResNet-50, bf16 autocast, SGD": partial(measure, model="timed_conv"),
    "GPT-2, bf16 weights, fused AdamW": partial(measure, model="timed_transformer"),
}
