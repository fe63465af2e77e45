"""Today's code gives the very bits of Onward 0.1, which these tests take from git and run."""

import contextlib
import functools
import json
from pathlib import Path

import pytest

from tests.faults.harness import Lab, events
from tests.release import released
from tests.release.stored import metrics_in

pytestmark = pytest.mark.system

SCRIPT = Path(__file__).with_name("every_draw.py")
TODAY = released.PROJECT / "src"
STEPS, STOP_AT = 15, 8  # An epoch has five steps.
# The number of ranks, and further options.
VARIANTS = {
    "loader_workers": (1, ["--set", "+workers=2"]),
    "two_ranks": (2, ["--seed", "7"]),
    "own_seed": (1, ["--set", "+own_seed=123"]),
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    if not released.is_available():
        pytest.skip(f"needs git, and the commit {released.COMMIT}")
    return released.export(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def undisturbed(release, tmp_path_factory):
    """A function that gives the result of a variant under the release."""

    @functools.cache
    def result(variant):
        with contextlib.closing(Lab(tmp_path_factory.mktemp(variant))) as lab:
            begin(lab, variant, release).finish()
        return result_in(lab, variant, ran_by=[release] * STEPS)

    return result


def begin(lab, variant, source, **environment):
    ranks, options = VARIANTS[variant]
    script = lab.write("train.py", SCRIPT.read_text())
    words = ["run", "--dir", "run", "--nproc", ranks, *options, script]
    return lab.onward(*words, PYTHONPATH=str(source), **environment)


def result_in(lab, variant, ran_by):
    """The run's bits and metrics, after checking that `ran_by[step]` is the code that ran."""
    run, result = lab.folder / "run", {}
    assert events(run, "failure") == []
    steps = [f"{step} {source / 'onward/__init__.py'}" for step, source in enumerate(ran_by)]
    for rank in range(VARIANTS[variant][0]):
        assert (run / f"code-{rank}.txt").read_text().splitlines() == steps
        bits = json.loads((run / f"bits-{rank}.json").read_text())
        result |= {f"{name}, on rank {rank}": value for name, value in bits.items()}
    return result | metrics_in(run)


def assert_same(found, expected):
    """Today's code may log further metrics."""
    assert {name: found.get(name, "missing") for name in expected} == expected


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_run_that_the_release_stopped_ends_with_its_bits(variant, release, undisturbed, lab):
    begin(lab, variant, release, STOP_AT=str(STOP_AT)).finish(75)

    lab.onward("resume", lab.folder / "run", PYTHONPATH=str(TODAY)).finish()

    ran_by = [release] * STOP_AT + [TODAY] * (STEPS - STOP_AT)
    assert_same(result_in(lab, variant, ran_by), undisturbed(variant))


@pytest.mark.parametrize("variant", ["loader_workers", "two_ranks"])
def test_a_new_run_of_a_script_that_sets_no_seed_has_the_releases_bits(variant, undisturbed, lab):
    begin(lab, variant, TODAY).finish()

    assert_same(result_in(lab, variant, ran_by=[TODAY] * STEPS), undisturbed(variant))
