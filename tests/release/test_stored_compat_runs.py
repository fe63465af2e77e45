"""As test_stored_runs.py, for the kinds of run that stand in for Onward's predecessors."""

import pytest

from tests.release.stored import StoredRun, slow

QUICK = ["trainer", "ritm", "cycle", "splits"]
SLOW = ["function", "pipeline"]


@pytest.mark.parametrize("kind", QUICK + SLOW)
def test_it_opens(kind, lab):
    StoredRun(kind, lab).check_that_it_opens()


@pytest.mark.parametrize("kind", QUICK + slow(*SLOW))
def test_it_goes_on_to_the_result_of_an_undisturbed_run(kind, lab):
    StoredRun(kind, lab).check_that_it_goes_on()
