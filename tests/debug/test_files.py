import argparse

import pytest
import torch

from onward.debug.files import compare_files
from onward.runs.paths import RunPaths


@pytest.fixture
def compare(tmp_path):
    def compare(*contents):
        runs = [RunPaths(tmp_path / str(number)) for number in range(3)]
        for run, content in zip(runs, contents, strict=True):
            (run.root / "out").mkdir(parents=True, exist_ok=True)
            run.journal.write_text(str(run.root))
            if isinstance(content, str):
                (run.root / "out/file").write_text(content)
            elif content is not None:
                torch.save(content, run.root / "out/file")
        return compare_files(*runs)

    return compare


def test_a_saved_dict_is_compared_by_its_steady_entries(compare):
    def saved(pid, bias=0.0):
        model = torch.nn.Linear(1, 1).requires_grad_(False)
        model.weight.fill_(1), model.bias.fill_(bias)
        return {"model": model.state_dict(), "pid": pid, "args": argparse.Namespace(lr=1)}

    assert compare(saved(1), saved(2), saved(3)).same == ["out/file"]
    assert compare(saved(1), saved(2), saved(3, 0.5)).different == {"out/file": "its model/bias"}


def test_a_log_may_gain_lines_but_not_lose_them(compare):
    assert compare("a\nb\n", "a\nb\n", "a\na\nb\n").longer == ["out/file"]
    assert compare("a\nb\n", "a\nb\n", "b\n").different


def test_what_differs_with_no_kill_is_not_blamed_and_nor_is_a_time(compare):
    assert compare("1", "2", "3").unsteady == ["out/file"]
    assert compare("loss 1 in 0.1 s", "loss 1 in 0.1 s", "loss 1 in 0.3 s").same


def test_a_missing_file_is_a_difference(compare):
    assert compare("a", "a", None).different == {"out/file": "it is missing"}
