"""Other libraries' trainers on the device: killed, they end as they do under plain Python."""

import contextlib

import pytest

from tests.adapters.trials import Trials

GPT2 = "transformers.models.gpt2.modeling_gpt2"


@pytest.mark.parametrize(
    ("library", "modules", "kills"),
    [
        ("accelerate", ["onward.adapters.accelerate"], ["batch 4", "validation 1"]),
        ("lightning", ["lightning.pytorch"], ["batch 3", "epoch 1"]),
        ("transformers", ["transformers.trainer", GPT2], ["step 2", "step 5"]),
    ],
)
def test_kills_leave_no_trace(library, modules, kills, tmp_path):
    with contextlib.closing(Trials(tmp_path, f"with_{library}.py", modules)) as trials:
        calm = trials.plain(device="sim:0")
        if library == "accelerate":  # That script starts the run itself.
            killed = trials.prepare({"device": "sim:0", "settings": {"save_every": "1step"}}, kills)
        else:
            killed = trials.attached(kills, device="sim:0")
        killed.finish()
    assert killed.launches == 3 and calm.report["used the device"]
    assert killed.report == calm.report and not killed.warnings
