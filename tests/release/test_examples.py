"""The examples, as a reader would try them. Each check is three launches."""

from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.system


@pytest.mark.parametrize("name", ["digits", "gpt", "gan", "classifier", "huggingface"])
def test_an_example_resumes_exactly(lab, name):
    # So many steps cross an epoch's end in each that has epochs.
    words = ["check", "--device", "cpu", "--steps", 60, EXAMPLES / f"{name}.py"]

    output = lab.onward(*words, HF_HUB_OFFLINE="1").finish()

    assert "Resumable: kills leave no trace" in output
    assert "over 60 steps" in output
    assert name == "gpt" or "before epoch 1" in output
    assert "Not tracked" not in output
