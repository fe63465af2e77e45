"""Runs that Onward 0.1 stopped, of the kinds that stand in for its predecessors."""

import pytest

from tests.release.stored import StoredRun, slow

QUICK = ["ritm", "cycle", "splits"]
SLOW = ["pipeline"]


@pytest.mark.parametrize("kind", QUICK + SLOW)
def test_it_opens(kind, lab):
    StoredRun(kind, lab).check_that_it_opens()


@pytest.mark.parametrize("kind", QUICK + slow(*SLOW))
def test_it_goes_on_to_the_result_of_an_undisturbed_run(kind, lab):
    StoredRun(kind, lab).check_that_it_goes_on()
