import contextlib
import shutil
import subprocess

import pytest

from tests.faults.harness import events


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("wb", buffering=0) as file:
        while file.write(bytes(4096)):
            pass


@pytest.mark.slow
def test_damaged_checkpoints_give_way_to_the_one_before(victim, undisturbed):
    victim.run("--save-every", "2steps", "--keep", "4").finish()
    checkpoints = victim.folder / "checkpoints"
    cut, flipped, lacking = (checkpoints / f"step-{n:09}/state.safetensors" for n in (12, 10, 8))
    cut.write_bytes(cut.read_bytes()[:-1])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 4
    flipped.write_bytes(content)
    lacking.unlink()

    output = victim.run("--save-every", "2steps", "--keep", "4").finish()

    for file in (cut, flipped, lacking):
        assert f"checkpoint {file.parent.name} is damaged" in output
        assert (checkpoints / f"damaged-{file.parent.name}").is_dir()
    assert "going on from step 6" in output
    assert victim.outcome() == undisturbed

    for manifest in checkpoints.glob("step-*/manifest.json"):
        manifest.write_text("{")
    before = sorted(checkpoints.iterdir())
    for _ in range(2):
        assert "is sound" in victim.run().finish(1)
    assert sorted(checkpoints.iterdir()) == before
    shutil.rmtree(checkpoints)
    assert "holds no checkpoint" in victim.run().finish(1)


def test_training_goes_on_through_a_full_disk_and_the_last_save_is_retried(
    small_disk, victim, undisturbed
):
    launched = victim.run(faults={"forward 5": "pause()", "forward 10": "kill()"})
    launched.wait_for_output("paused")
    launched.wait_until(lambda: events(small_disk, "checkpoint"))
    fill(small_disk)
    victim.lab.write("go", "")

    launched.wait_for_output("Retrying")
    assert f"cannot save {small_disk}/checkpoints/step-" in launched.output
    assert "No space left" in launched.output
    assert [path.name for path in small_disk.glob("checkpoints/step-*")] == ["step-000000004"]
    (small_disk / "filler").unlink()
    launched.finish()
    assert victim.outcome() == undisturbed


@pytest.mark.system
def test_too_little_room_is_reported_first_and_no_last_save_is_a_failure(small_disk, victim):
    output = victim.run(ballast=600_000).finish(1)

    assert output.index("too little room") < output.index("step 0")
    assert "step 11" in output
    assert "The last save failed" in output
    assert "Traceback" not in output

    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    assert "Read-only file system" in victim.run().finish(1)


@pytest.mark.slow
def test_a_model_that_no_longer_fits_changes_nothing(victim):
    def kept():
        files = [*victim.folder.glob("checkpoints/*/*"), *victim.folder.glob("[cm]*.*l")]
        return {path: path.read_bytes() for path in files}

    victim.run(width=12, epochs=1).finish()
    before = kept()
    output = victim.lab.onward("resume", victim.folder, "--set", "width=16").finish(1)

    assert "0.weight: (12, 6) in the checkpoint, (16, 6) in the model" in output
    assert "Traceback" not in output
    assert "restart" not in output
    assert len(before) == 4
    assert kept() == before
    assert "a run keeps its seed" in victim.run("--seed", "5").finish(2)
