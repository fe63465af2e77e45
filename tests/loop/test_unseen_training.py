import pytest
import torch
from torch.optim.optimizer import _global_optimizer_post_hooks

from onward.report.details import read_details
from onward.report.summary import summary_lines
from onward.worker.start import end_current_run

WARNING = "this training is not saved"


def tracked_model(run):
    model = torch.nn.Linear(2, 1)
    run.track(model=model)
    return model


def fit(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        optimizer.step()


def shown(run):
    return " ".join(" ".join(summary_lines(read_details(run.dir, "run"), False)).split())


@pytest.mark.parametrize("loops_before", [0, 1])
def test_a_loop_of_the_scripts_own_is_named_at_once_and_only_once(start, capsys, loops_before):
    model = tracked_model(run := start())
    for _ in range(loops_before):
        list(run.steps(1))
    fit(model, 3)
    assert "`for epoch in run.epochs(n)`" in capsys.readouterr().err
    fit(model, 20)
    end_current_run()
    assert "saved" not in capsys.readouterr().err
    assert WARNING in shown(run)


def test_a_new_optimizer_in_every_step_is_no_warm_up(start, capsys):
    model = tracked_model(start())
    for _ in range(9):
        fit(model, 1)
    assert WARNING in capsys.readouterr().err


def test_warm_ups_and_a_probe_raise_no_alarm(start, capsys):
    model = tracked_model(run := start())
    hooks_outside = len(_global_optimizer_post_hooks)
    for _ in range(2):
        fit(model, 2)
        for _ in run.steps(2):
            assert len(_global_optimizer_post_hooks) == hooks_outside - 1
            fit(model, 5)
        fit(torch.nn.Linear(2, 1), 20)
    end_current_run()

    said = capsys.readouterr().err
    assert said.count("SGD fits untracked weights") == 1
    assert "not saved" not in said + shown(run)
    assert not _global_optimizer_post_hooks


@pytest.mark.parametrize("change", [0, 1])
def test_a_script_with_no_loop_is_told_if_its_weights_have_changed(start, capsys, change):
    model = tracked_model(run := start())
    model.weight.data += change
    end_current_run()
    assert ("nothing was saved" in capsys.readouterr().err) == bool(change)
    assert ("nothing was saved" in shown(run)) == bool(change)
