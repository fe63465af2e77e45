"""Runs that Onward 0.1 stopped. Every later release must open each, and take it to its end."""

import shutil

import pytest

from tests.faults.harness import events
from tests.release.stored import StoredRun, slow, work_in

QUICK = ["stream", "shards", "two_ranks", "own_seed", "decisions", "program", "trainer"]
SLOW = ["function", "fsdp", "tensorflow"]


@pytest.mark.parametrize("kind", QUICK + SLOW)
def test_it_opens(kind, lab):
    StoredRun(kind, lab).check_that_it_opens()


@pytest.mark.parametrize("kind", QUICK + slow(*SLOW))
def test_it_goes_on_to_the_result_of_an_undisturbed_run(kind, lab):
    StoredRun(kind, lab).check_that_it_goes_on()


def test_the_journals_decisions_are_replayed_from_an_earlier_checkpoint(lab):
    run = StoredRun("decisions", lab)
    decisions = ("out_of_memory", "unreadable_sample", "nonfinite_update", "poisonous_step")
    journalled = events(run.folder, *decisions)
    assert {entry["event"] for entry in journalled if entry["step"] >= 5} == set(decisions)
    shutil.rmtree(run.folder / "checkpoints/step-000000008")

    run.resume()  # The script meets no fault this time.

    # Step 5 made a weight non-finite, and is left out.
    steps = [line.partition(":")[0] for line in work_in(run.project)["work-0.txt"]]
    assert steps == [f"step {step}" for step in range(6, 15)]
    assert events(run.folder, *decisions) == journalled
    del run.expected["finished"]["metrics"]["train/loss at 7"]  # Now finite, yet not applied.
    run.check_the_result()
