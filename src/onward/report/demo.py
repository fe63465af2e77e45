"""What `onward demo` says about its runs."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from onward.config.units import counted, format_duration, format_size
from onward.debug.demo import EPOCHS, Kill, Outcome
from onward.report.narrator import Narrator

_POINTS = 24
_BLOCKS, _PLAIN_BLOCKS = "▁▂▃▄▅▆▇█", "_.-~=*#"


def introduce(narrator: Narrator, functions: int, steps: int) -> None:
    narrator.say(("Onward", "bold"), " runs a training job to its end.")
    narrator.say(f"A small language model learns {functions:,} functions of Python's library,")
    narrator.say(f"byte by byte, in {steps:,} steps. It does so three times.")


def heading(narrator: Narrator, text: str) -> None:
    narrator.say()
    narrator.say((text, "bold"))


def tell_kill(narrator: Narrator, kill: Kill) -> None:
    cost = f"{format_duration(kill.seconds_lost)}, with {counted(kill.steps_lost, 'step')} redone"
    narrator.say(_label("SIGKILL", "red"), f"at step {kill.step:,} cost {cost}")


def tell_training(narrator: Narrator, outcome: Outcome) -> None:
    means = _means(outcome.losses)
    curve = sparkline(means, _BLOCKS if narrator.has_unicode else _PLAIN_BLOCKS)
    narrator.say(_label("loss"), f"{means[0]:.2f} ", (curve, "cyan"), f" {means[-1]:.2f}")
    narrator.say(_label("time"), format_duration(outcome.seconds))


def tell_weights(narrator: Narrator, outcome: Outcome) -> None:
    narrator.say(_label("weights"), (outcome.weights, "yellow"))


def tell_cap(narrator: Narrator, cap: int, free: Outcome) -> None:
    narrator.say(
        _label("cap"), f"{format_size(cap)}; the first run took {format_size(free.busiest_memory)}"
    )


def tell_splits(narrator: Narrator, outcome: Outcome) -> None:
    narrator.say(
        _label("memory"),
        f"ran out {counted(outcome.allocator_failures, 'time')}; "
        f"{counted(outcome.split_batches, 'batch', 'batches')} split to fit",
    )
    narrator.say(
        _label("samples"),
        f"{outcome.samples_trained:,} of {outcome.samples:,} trained on, "
        f"once in each of {EPOCHS} epochs",
    )


def conclude(
    narrator: Narrator, killed: Outcome, capped: Outcome | None, problems: Sequence[str]
) -> None:
    narrator.say()
    for problem in problems:
        narrator.verdict(False, problem)
    if problems:
        return
    lost = format_duration(sum(kill.seconds_lost for kill in killed.kills))
    kills = counted(len(killed.kills), "kill")
    narrator.verdict(True, f"{kills} cost {lost} in all. The weights are the same, bit for bit.")
    if capped and capped.allocator_failures:
        narrator.verdict(True, "Memory ran out, and every sample was trained on all the same.")
    else:
        narrator.say("This system does not enforce the memory cap, so nothing had to be split.")


def point_onward(narrator: Narrator, page: Path, killed: Outcome) -> None:
    run = min(str(killed.dir), os.path.relpath(killed.dir), key=len)
    narrator.say()
    narrator.say("Curves and incidents:  ", (page.as_uri(), "bold"))
    narrator.say("One run's story:       ", (f"onward show {shlex.quote(run)}", "bold"))
    narrator.say("Your own script:       ", ("onward check train.py", "bold"))


def sparkline(values: Sequence[float], blocks: str) -> str:
    low, span = min(values), max(values) - min(values) or 1
    return "".join(blocks[round((value - low) / span * (len(blocks) - 1))] for value in values)


def _means(values: Sequence[float]) -> list[float]:
    """Of neighbouring steps, since a single batch's loss is noisy."""
    points = min(_POINTS, len(values))
    edges = [len(values) * number // points for number in range(points + 1)]
    return [fmean(values[edges[number] : edges[number + 1]]) for number in range(points)]


def _label(text: str, style: str = "dim") -> tuple[str, str]:
    return f"  {text:<9}", style
