"""TensorFlow runs, with real processes. This process never imports TensorFlow."""

import json
from pathlib import Path

import pytest

import onward
from onward.debug.fingerprints import fingerprints
from tests.faults.harness import events, read_lines

ROOT = Path(__file__).parents[2]
VICTIM = Path(__file__).with_name("keras_victim.py")


def outcome(folder):
    return fingerprints(onward.load(folder), ""), read_lines(folder / "metrics.jsonl")


@pytest.mark.slow
def test_the_cases_that_need_tensorflow_in_their_process(lab):
    cases = ROOT / "tests" / "adapters" / "tensorflow_cases.py"
    lab.python("-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp=cases", cases).finish()


@pytest.mark.system
def test_faults_leave_no_trace(lab):
    def launch(folder, faults, *options):
        words = ["run", "--dir", folder, "--device", "cpu", *options, VICTIM]
        return lab.onward(*words, FAULTS=json.dumps(faults))

    undisturbed = launch("calm", {})
    calm, stormy = lab.folder / "calm", lab.folder / "stormy"
    faults = {
        "step 5": "kill()",
        "step 9": "tf.ones((1 << 24, 1 << 24))",
        "step 13": "kill(signal.SIGTERM)",
    }
    output = launch("stormy", faults, "--set", "+workers=1").finish(75)
    assert "killed by SIGKILL" in output
    assert "ResourceExhaustedError" in output
    assert "cold" not in output
    assert any(entry["warm"] for entry in events(stormy, "attempt"))

    newest = max((stormy / "checkpoints").glob("step-*"))
    (file,) = newest.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-9])
    faults = {"import": "tf.config.list_physical_devices()", "step 14": "hang()"}
    output = launch("stormy", faults, "--hang-timeout", "15s").finish()
    assert newest.name in output
    assert "cold, and so slower: the script uses TensorFlow before" in output
    assert [entry["step"] for entry in events(stormy, "failure")][-1] == 14

    undisturbed.finish()
    assert [entry["step"] for entry in events(calm, "poisonous_step")] == [2]
    assert all(weight.isfinite().all() for weight in onward.load(calm)["model"].values())
    assert outcome(stormy) == outcome(calm)


def test_a_torch_user_never_imports_tensorflow(lab):
    """Nor do the supervisor and the report. Stand-ins come first on the path, and leave a mark."""
    for name in "tensorflow", "keras":
        lab.write(f"traps/{name}.py", f"open({str(lab.folder / 'imported')!r}, 'a')")
    path = f"{lab.folder / 'traps'}:{ROOT / 'src'}"
    victim = VICTIM.with_name("victim.py")
    lab.onward("run", "--dir", "run", "--device", "cpu", victim, PYTHONPATH=path).finish()
    lab.onward("report", "run", PYTHONPATH=path).finish()
    assert list((lab.folder / "run" / "tensorboard").iterdir())
    assert not (lab.folder / "imported").exists()
