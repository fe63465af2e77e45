"""The verdicts, with a real folder and status page, and fingerprints written by hand."""

import math
from dataclasses import replace

import pytest

from onward.format import Event, JobKind, RunState
from onward.protocol.self_check import SelfCheck
from onward.protocol.status import FINGERPRINT, RING_SIZE, WorkerStatus
from onward.report.details import incidents_of
from onward.runs.folder import RunFolder
from onward.runs.journal import read_journal
from onward.runs.launch import Launch
from onward.runs.provenance import LaunchPaths
from onward.runs.record import Command
from tests.faults.harness import wait_for

SPLIT = {"work": 0, "first_sample": 0, "samples": 8, "size": 1.0}


class Job:
    def __init__(self, root):
        self.script = root / "train.py"
        self.script.write_text("pass\n")
        self.first = Launch(Command(JobKind.SCRIPT, ["train.py"], str(root)), self.script, {})
        self.root, self.status, self.folder = root / "run", WorkerStatus(), None
        self.root.mkdir()
        self.launch()

    def launch(self, **changes):
        """Open the folder anew. As after a kill, the check of the launch before is not closed."""
        if self.folder:
            self.folder.close(RunState.STOPPED)
        self.folder = RunFolder(self.root, replace(self.first, **changes), lambda text: None)
        self.check = SelfCheck(self.folder, self.status, len(self.folder.journal.decisions))

    def compute(self, losses):
        status = self.status
        for step, loss in losses.items():
            offset = status.fingerprints % RING_SIZE * FINGERPRINT.size
            FINGERPRINT.pack_into(status.ring, offset, step, 1, loss)
            status.fingerprints, status.step = status.fingerprints + 1, step

    def attempt(self, step, losses, ranks=1, varies=False, decides=None, **ending):
        self.status.clear()
        self.status.varies, self.status.step = varies, step
        verdicts = [self.check.begin(step, ranks)]
        if decides:
            self.folder.journal.write(**decides)
        self.compute(losses)
        verdicts += [self.check.poll(), self.check.end(**ending)]
        return " | ".join(verdict.text for verdict in verdicts if verdict)


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = Job(tmp_path)
    yield job
    job.folder.close(RunState.STOPPED)


def losses(first, end, wrong_from=math.inf):
    return {step: step + (0.5 if step >= wrong_from else 0.0) for step in range(first, end)}


def test_only_steps_that_were_redone_are_said_to_match(job):
    assert job.attempt(0, losses(0, 8)) == ""
    assert job.attempt(3, {}) == "no redone step was compared"
    assert job.attempt(3, losses(3, 5)) == "2 redone steps matched"
    assert job.attempt(3, losses(3, 12)) == "5 redone steps matched"
    assert job.attempt(12, {12: math.nan}) == ""
    assert job.attempt(12, {12: math.nan}) == "1 redone step matched"


def test_a_second_kill_neither_hides_a_mismatch_nor_repeats_one_that_is_past(job):
    job.attempt(0, losses(0, 9))
    for _ in range(2):
        job.folder.journal.write(Event.FAILURE, step=8, cause="killed")
        job.folder.journal.write(Event.RESTART, step=3, steps_lost=5, seconds_lost=1)
        assert "redone step 5 did not match" in job.attempt(3, losses(3, 8, wrong_from=5))
    assert job.attempt(6, losses(6, 12, wrong_from=5)) == "2 redone steps matched"

    incidents = incidents_of(read_journal(job.folder.paths.journal))
    assert [incident.verdict.at_step for incident in incidents] == [5, 5]


def test_a_ring_that_has_wrapped_gives_its_newest_fingerprints(job):
    end = 2 * RING_SIZE + 5
    job.attempt(0, losses(0, end))
    assert job.attempt(end - 9, losses(end - 9, end)) == "9 redone steps matched"


@pytest.mark.parametrize(
    ("now", "cause"), [({"ranks": 2}, "number of processes"), ({"varies": True}, "--deterministic")]
)
def test_other_conditions_promise_nothing(job, now, cause):
    job.attempt(0, losses(0, 8))
    text = job.attempt(3, losses(3, 9, wrong_from=3), **now)
    assert text.startswith("no match is promised") and cause in text


def test_a_new_decision_ends_the_promise_and_an_old_one_does_not(job):
    job.attempt(0, losses(0, 8))
    split = {"event": Event.OUT_OF_MEMORY, "step": 5, **SPLIT}
    text = job.attempt(3, losses(3, 7, wrong_from=5), decides=split)
    assert text.startswith("2 redone steps matched; from step 5 no match is promised, as memory")

    skip = {"event": Event.SKIPPED_STEP, "step": 6}
    assert job.attempt(3, losses(3, 7, wrong_from=5)) == "4 redone steps matched"
    job.attempt(3, losses(3, 7, wrong_from=5), decides=skip, is_planned=True)
    text = job.attempt(3, losses(3, 6, wrong_from=5) | {7: 0.0})
    assert "from step 6 no match is promised, as a step is now left out" in text


def test_a_passing_fault_that_made_numbers_non_finite_is_no_mismatch(job):
    skip = {"event": Event.NONFINITE_UPDATE, "step": 4, "work": 0, "cause": "the loss"}
    job.attempt(0, losses(0, 8) | {4: math.nan}, decides=skip)
    text = job.attempt(3, losses(3, 9) | {9: math.nan}, is_spoilt=True)
    assert text == "5 redone steps matched"
    assert "as the weights had turned non-finite" in job.attempt(3, losses(3, 10))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "redone step 4 did not match"),
        ({"tree": {"lr": 1}}, "as lr has changed"),
        ({"command": Command(JobKind.SCRIPT, ["train.py", "-x"], "/")}, "the command has changed"),
    ],
)
def test_a_new_launch_compares_with_the_killed_one(job, changes, expected):
    job.attempt(0, losses(0, 8))
    with job.folder.paths.fingerprints.open("ab") as file:
        file.write(bytes(FINGERPRINT.size + 5))
    job.launch(**changes)
    assert expected in job.attempt(3, losses(3, 9, wrong_from=4))
    assert job.attempt(5, losses(5, 9, wrong_from=4)) == "4 redone steps matched"
    job.check.close(is_stopped=False)
    assert not job.folder.paths.fingerprints.exists()


def test_a_script_that_is_edited_within_a_launch_promises_nothing(job):
    wait_for(LaunchPaths.of(job.folder.paths, 1).record.exists)
    job.attempt(0, losses(0, 8))
    job.script.write_text("print()\n")
    assert "as train.py has changed" in job.attempt(3, losses(3, 9, wrong_from=4))


@pytest.mark.parametrize("content", [b"", b"[]\n", b'{"launch": 1}\n123', b"\xff" * 99])
def test_a_damaged_file_is_passed_over(job, content):
    job.folder.paths.fingerprints.write_bytes(content)
    job.launch()
    assert job.attempt(0, losses(0, 3)) == ""
