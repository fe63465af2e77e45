"""`make test-gpu` itself, as far as it goes with no GPU."""

import sys

import pytest

from tests.gpu.rig import ROOT


def make(lab, words="", **variables):
    command = ["make", "-s", "-C", ROOT, "test-gpu", f"PYTHON={sys.executable}", f"ARGS={words}"]
    return lab.launch(*command, **variables)


def test_with_no_gpu_it_says_so_in_one_line_and_fails(lab):
    said, _from_make = make(lab, CUDA_VISIBLE_DEVICES="").finish(2).splitlines()
    assert said.startswith("No GPU, so nothing was tested")


@pytest.mark.slow
def test_the_figures_are_taken_on_the_simulated_accelerator(lab):
    output = make(lab, "--device sim --size tiny GPT-2 compile").finish()

    rows = [line.split(" | ") for line in output.splitlines() if line.startswith("| ")][1:]
    assert [row[1] for row in rows] == ["skipped", *["measured"] * 4], output
    assert rows[2][2].endswith("against 0.00"), output


def test_a_case_that_runs_out_of_time_fails_by_name(lab):
    output = make(lab, f"--device cpu --size tiny --seconds 0 --logs {lab.folder} graph").finish(2)
    assert "| A captured graph | **FAILED** | out of time |" in output
