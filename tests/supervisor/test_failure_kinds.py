"""Recovery goes by a failure's kind. Its cause is only for the user to read."""

import contextlib
import zipfile

import pytest

from onward.jobs.handover import Handover
from onward.runs.launch import Launch
from onward.runs.record import Command
from onward.supervisor.failures import AttemptOutcome, Failure, FailureKind, combine
from onward.supervisor.group import WorkerGroup
from onward.supervisor.open_run import OpenRun
from onward.supervisor.supervisor import RunOver, Supervisor
from onward.supervisor.task import Program, Task

CAUSES = ["killed by SIGKILL", "hang in a step", "exit code 1", "any other words"]


class NoDisplay:
    def write(self, descriptor, data):
        pass

    def wait(self, timeout):
        return True

    def show(self, status):
        return None


@pytest.fixture
def supervisor(tmp_path):
    launch = Launch(Command("program", ["true"], str(tmp_path)), None, {})
    launch = launch.with_flags({"dir": tmp_path / "run", "max_restarts": 2})
    with contextlib.closing(WorkerGroup(NoDisplay())) as group:
        open_run = OpenRun(launch, group.workers[0].status, group.say)
        yield Supervisor(group, open_run)
        open_run.close("stopped")


@pytest.mark.parametrize(
    ("kind", "handed"),
    [
        (FailureKind.KILLED, "epoch2.pt"),
        (FailureKind.HANG, "epoch2.pt"),
        (FailureKind.MACHINE_LOST, "epoch2.pt"),
        (FailureKind.SIGNAL, "epoch1.pt"),
        (FailureKind.EXCEPTION, "epoch1.pt"),
        (FailureKind.EXIT_CODE, "epoch1.pt"),
    ],
)
def test_rewording_a_cause_does_not_change_the_checkpoint(supervisor, tmp_path, kind, handed):
    checkpoints = [tmp_path / "epoch2.pt", tmp_path / "epoch1.pt"]
    for path in checkpoints:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("weights", "0")

    for cause in CAUSES:
        handover, failure = Handover(supervisor), Failure(cause, 0, (0,), kind)
        chosen = [handover.choose(checkpoints, each) for each in (None, failure, failure)]
        assert chosen[-1].name == handed, cause


@pytest.mark.parametrize("cause", CAUSES)
def test_rewording_a_cause_does_not_change_which_machine_is_blamed(cause):
    loss = Failure(cause, 3, (), FailureKind.MACHINE_LOST)
    hang = Failure(cause, 3, (3,), FailureKind.HANG)
    bug = Failure(cause, 3, (3,), FailureKind.EXCEPTION)

    assert combine([AttemptOutcome(failure=hang)], loss).failure is loss
    assert combine([AttemptOutcome(failure=bug)], loss).failure is bug


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ("kill -KILL $$", FailureKind.KILLED),
        ("sh -c 'kill -KILL $$'; exit $?", FailureKind.KILLED),
        ("kill -ALRM $$", FailureKind.SIGNAL),
        ("exit 3", FailureKind.EXIT_CODE),
    ],
)
def test_the_kind_follows_from_how_the_program_ended(supervisor, tmp_path, script, kind):
    with pytest.raises(RunOver) as over:
        supervisor.run(Task(Program(["sh", "-c", script], str(tmp_path))))

    assert (over.value.failure.kind, over.value.tries) == (kind, 3)
