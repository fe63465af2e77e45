"""File systems without `flock`, or without the renaming of folders, by way of `poor_mount.c`."""

import errno
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from onward.runs.record import read_record
from onward.store.audit import audit
from tests.faults.harness import events


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    built = tmp_path_factory.mktemp("mount") / "poor_mount.so"
    source = Path(__file__).with_name("poor_mount.c")
    subprocess.run(
        ["cc", "-std=gnu11", "-shared", "-fPIC", "-o", built, source, "-ldl"], check=True
    )
    return built


@pytest.fixture
def mount(library):
    """The variables for a command that is to meet these errors."""
    return lambda **errors: {"LD_PRELOAD": str(library), **{k: str(v) for k, v in errors.items()}}


KILLED_SAVES = """
    import itertools, os
    from pathlib import Path
    from onward.store.checkpoints import Checkpoints, Manifest, verify
    from onward.store.writer import write_file

    def save(checkpoints, step, name=None):
        draft = checkpoints.draft()
        files = {f: write_file(draft / f, memoryview(bytes([step] * 99))) for f in "ab"}
        checkpoints.commit(draft, Manifest(step, 0, False, name, 0.0, {}, files))

    for point in itertools.count(1):
        checkpoints = Checkpoints(Path(f"checkpoints-{point}"))
        save(checkpoints, 1)
        save(checkpoints, 0, "best")
        if not (pid := os.fork()):
            os.environ["DIE_AT"] = str(point)
            save(checkpoints, 2)
            save(checkpoints, 2, "best")
            checkpoints.prune(1)
            os._exit(0)
        status = os.waitpid(pid, 0)[1]
        assert [verify(path) for path in checkpoints.by_step()], point
        for path in checkpoints.named():
            verify(path)
        checkpoints.tidy()
        left = {path.name: verify(path).step for path in checkpoints.folder.iterdir()}
        assert "best" in left and not any(name.startswith(".") for name in left), (point, left)
        if not status:
            print(point, sorted(left.items()))
            break
"""


@pytest.mark.parametrize("files", [{}, {"FILE_RENAME_ERROR": errno.ENOSYS}], ids=["folders", "all"])
def test_with_no_renaming_a_kill_at_any_point_leaves_only_whole_checkpoints(lab, mount, files):
    variables = mount(FOLDER_RENAME_ERROR=errno.EMFILE, **files)

    output = lab.python(lab.write("saves.py", KILLED_SAVES), **variables).finish()

    points, left = output.strip().split(" ", 1)
    assert int(points) > 30
    assert left == "[('best', 2), ('step-000000002', 2)]"


@pytest.mark.slow
def test_a_run_saves_and_resumes_on_a_bucket_with_no_locks(lab, mount, victim, undisturbed):
    def launch(faults, **errors):
        words = ["--dir", victim.folder, "--device", "cpu", "--save-every", "2steps", "--keep", "2"]
        script = Path(__file__).with_name("victim.py")
        return lab.onward("run", *words, script, FAULTS=faults, **mount(**errors))

    errors = {"FLOCK_ERROR": errno.ENOSYS, "FOLDER_RENAME_ERROR": errno.EMFILE}
    first = launch('{"forward 7": "pause()"}', **errors)
    first.wait_for_output("paused")
    first.wait_until(lambda: read_record(victim.folder / "run.json").saved_step == 6)
    first.end()

    output = launch("{}", **errors).finish()

    assert "going on from step 6" in output
    assert victim.outcome() == undisturbed
    assert [finding.damage for finding in audit(victim.folder)] == [None, None]
    assert not events(victim.folder, "save_failed")


@pytest.mark.parametrize("error", [errno.ENOSYS, errno.ENOLCK])
def test_with_no_flock_a_live_holder_keeps_the_folder_and_a_dead_one_does_not(lab, mount, error):
    def launch(*words):
        return lab.onward("run", "--dir", "run", "--", *words, **mount(FLOCK_ERROR=error))

    first = launch("sleep", "600")
    first.wait_for_output("run folder")
    assert "has no file locks" in first.output
    if error == errno.ENOSYS:
        assert f"in use by process {first.process.pid}" in launch("true").finish(2)
    first.end()

    launch("true").finish()
    assert not (lab.folder / "run/.holder").exists()


def test_a_live_holder_on_a_host_whose_lock_does_not_show_keeps_the_folder(lab):
    first = lab.onward("run", "--dir", "run", "--", "sleep", "600")
    first.wait_for_output("run folder")
    (lab.folder / "view").mkdir()  # The other host's view: the same files, but a lock of its own.
    (lab.folder / "view/run.json").symlink_to(lab.folder / "run/run.json")
    lab.write("view/.holder", "process 1 on node1, since today")

    output = lab.onward("run", "--dir", "view", "--", "true").finish(2)

    assert "in use by process 1 on node1" in output


@pytest.mark.slow
def test_a_silent_holder_on_another_host_is_taken_over_and_then_writes_elsewhere(lab, mount):
    def launch(*words):
        return lab.onward("run", "--dir", "run", "--", *words, **mount(FLOCK_ERROR=errno.ENOSYS))

    first, holder = launch("sh", "-c", "until [ -e go ]; do sleep 0.1; done"), "run/.holder"
    first.wait_for_output("run folder")
    first.process.send_signal(signal.SIGSTOP)
    text = (lab.folder / holder).read_text()
    lab.write(holder, text.replace(f" on {socket.gethostname()},", " on node1,"))

    launch("true").finish()
    first.process.send_signal(signal.SIGCONT)
    first.wait_for_output("the run goes on in")
    lab.write("go", "")
    first.finish()

    assert len(events(lab.folder / "run", "finished")) == 1
    assert read_record(lab.folder / "run/run.json").command.words == ["true"]
    assert read_record(lab.folder / "run-recovered/run.json").state == "finished"
