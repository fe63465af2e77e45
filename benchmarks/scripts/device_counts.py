"""Counts a step's waits and launches on the tests' simulated accelerator, and prints them."""

import importlib
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
importlib.import_module("tests.device").install()  # It has to come before torch.

import onward  # noqa: E402
from onward.worker.start import end_current_run  # noqa: E402
from tests.device.models import gpt2, resnet50, step_counts  # noqa: E402


def counts(name, workload, fused):
    ours, bare = step_counts(onward.start(dir=f"{name}-{fused}", device="sim"), workload, fused)
    end_current_run()
    return f"{name}, {'fused' if fused else 'plain'} AdamW", (
        ours.waits,
        ours.launches - bare.launches,
    )


def main():
    workloads = {"ResNet-50": resnet50, "GPT-2 in bf16": gpt2}
    found = [counts(*each, fused) for each in workloads.items() for fused in (True, False)]
    print(json.dumps(dict(found)))


main()
