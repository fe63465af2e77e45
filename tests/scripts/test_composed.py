"""Composes scripts from common habits, and kills each at seeded places."""

import itertools
import textwrap
from typing import NamedTuple

import hypothesis
import pytest
from hypothesis import strategies as st

from tests.scripts.forks import Scripts


class Habit(NamedTuple):
    """Lines for each place in a script. `rate` weighs the step's loss, which is `loss`."""

    before: str = ""
    top: str = ""
    step: str = ""
    end: str = ""
    result: str = "None"


HABITS = [
    Habit(top="total = 0", step="total += loss", end="rate *= 1 + total / 9", result="total"),
    Habit("history = []", step="history.append((index, loss))", result="history"),
    Habit(
        "best = 9e9",
        end="if loss + epoch / 9 < best: best, kept = loss, copy.deepcopy(model.state_dict())",
        result="best, kept",
    ),
    Habit(
        "class Meter:\n    sum = 0\nmeters = {}",
        top="meter = meters[epoch] = Meter()",
        step="meter.sum += loss",
        result="[each.sum for each in meters.values()]",
    ),
    Habit(
        "hidden = torch.zeros(4)", step="hidden = hidden / 2 + batch[0][0]; rate += hidden[0] / 99"
    ),
    Habit(
        "def counter(seen=[]):\n    seen.append(1)\n    return len(seen)",
        step="rate += counter() / 999",
    ),
    Habit(
        "average = copy.deepcopy(model[3])",
        step="average.bias.data.lerp_(model[3].bias.data, 0.1)",
        result="average",
    ),
    Habit("model.calls = 0", step="model.calls += 1; rate += model.calls / 999"),
    Habit(
        "plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)",
        end="plateau.step(loss)",
    ),
    Habit(
        "from torch.nn.utils import prune",
        top="if epoch == 1: prune.l1_unstructured(model[0], 'weight', 0.5)",
    ),
    Habit(
        "rng, buffer = random.Random(5), collections.deque(maxlen=3)",
        step="buffer.append(batch[1]); rate += rng.choice(buffer).mean() / 99",
    ),
    Habit(end="data.tensors[1][epoch] += 1"),
    Habit("torch.manual_seed(7)"),
    Habit(end="torch.save(model[3].bias, run.dir / f'{fold}')", result="torch.load(run.dir / '0')"),
]
PASSES = [
    "enumerate(train)",
    "enumerate(tqdm(train, disable=None), 5)",
    "tqdm(enumerate(train))",
    "enumerate(itertools.islice(train, 3))",
    "enumerate(passed_on(train))",
    "enumerate(ahead(train))",
    "zip(train, itertools.count(1))",
]
WRAPPERS = """
from tqdm import tqdm
def passed_on(loader):
    for batch in loader:
        yield [column.flip(0) for column in batch]
def ahead(loader):
    batches = iter(loader)
    held = next(batches)
    for following in batches:
        yield held
        held = following
    yield held
"""


def compose(habits, each_pass, folds, in_function):
    def lines(place, depth):
        found = filter(None, (getattr(habit, place) for habit in habits))
        return textwrap.indent("\n".join(found), "    " * depth)

    targets = "batch, index" if each_pass.startswith("zip") else "index, batch"
    body = f"""
rate = 1.0
{lines("before", 0)}
for fold in range({folds}):
    for epoch in run.epochs(2):
{lines("top", 2)}
        for {targets} in {each_pass}:
            loss = step(batch, rate + index / 9)
{lines("step", 3)}
{lines("end", 2)}
    fault(f"after {{fold}}")
report(model, rate, {", ".join(habit.result for habit in habits)})
"""
    if in_function:
        body = f"def main():{textwrap.indent(body, '    ')}\nmain()"
    return WRAPPERS + body


@pytest.mark.slow
def test_any_mixture_of_habits_ends_the_same_after_any_kills(tmp_path_factory):
    number = itertools.count()

    @hypothesis.settings(max_examples=20, phases=[hypothesis.Phase.generate])
    @hypothesis.given(
        st.lists(st.sampled_from(HABITS), min_size=3, max_size=7, unique=True),
        st.sampled_from(PASSES),
        st.integers(1, 2),
        st.booleans(),
        st.sets(st.sampled_from([*range(1, 16), "after 0", "after 1"]), min_size=3, max_size=4),
        st.sampled_from(["1steps", "3steps"]),
    )
    def check(habits, each_pass, folds, in_function, kills, every):
        body = compose(habits, each_pass, folds, in_function)
        scripts = Scripts(tmp_path_factory.mktemp(f"composed{next(number)}-"))
        calm = scripts.run(body, save_every=every)
        killed = scripts.run(body, {*kills, 5}, save_every=every)
        assert killed.launches > 1
        assert killed.report == calm.report, body
        assert not calm.warnings + killed.warnings, body

    check()
