"""A script that starts several runs by itself."""

import shutil
import signal

import pytest

SCRIPT = """
    from training import report, train

    def diverge(epoch, loss):
        if epoch == 1:
            raise ArithmeticError

    results = []
    for name, lr in enumerate([0.1, 0.01, 0.03, 0.2]):
        try:
            results.append(train(name, lr, *[diverge] if name == 3 else []))
        except ArithmeticError:
            results.append(None)
    report(results)
"""
RUNS = [("finished", 12)] * 3 + [("failed", 8)]


@pytest.mark.slow
def test_each_run_survives_kills_and_the_death_of_the_whole_job(project):
    calm, hit = project("calm", {"train.py": SCRIPT}), project("hit", {"train.py": SCRIPT})
    calm.python()
    assert [state for state, _ in calm.runs] == [state for state, _ in RUNS]

    hit.place("kill-0-3", "kill-1-0", "kill-1-5", "kill-2-2", "all-2-6")
    output = hit.onward("run", "train.py", code=-signal.SIGKILL)
    assert output.count("restart") == 4, output
    output = hit.onward("resume", "latest")
    assert "finished 3 runs" in output and "1 more failed" in output
    assert hit.report == calm.report
    assert hit.runs == RUNS
    assert not hit.redone


def test_a_named_first_folder_leads_to_the_others_and_edits_are_said(project):
    script = """
        import sys
        from training import report, train
        report([train(n, float(lr), dir="out") for n, lr in enumerate(sys.argv[1:])])
    """
    study = project("study", {"train.py": script})
    study.place("kill-2-5")
    study.python("0.1", "0.2", "0.3", code=-signal.SIGKILL)
    study.python("0.1", "0.2", "0.3")
    results = study.report
    assert len(set(results)) == 3 and not study.redone
    assert study.runs == [("finished", 12)] * 2

    shutil.rmtree(study.folder / "runs/train/000")
    output = study.python("0.1", "0.2", "0.5")
    assert "000 is gone, so it begins again" in output
    assert "changed since the last launch: train.lr: '0.3' -> '0.5'" in output
    assert study.report == results


@pytest.mark.system
def test_two_ranks_go_through_the_runs_together(project):
    script = """
        import os
        from training import report, train
        rank = os.environ.get("RANK", "0")
        results = [train(f"{n}r{rank}", lr, lanes=2) for n, lr in enumerate([0.1, 0.01, 0.03])]
        if rank == "0":
            report(results)
    """
    calm, hit = project("calm", {"train.py": script}), project("hit", {"train.py": script})
    calm.python()
    hit.place("kill-1r1-5", "kill-2r0-7")
    assert hit.onward("run", "--nproc", "2", "train.py").count("restart at") == 2
    assert hit.report == calm.report
    assert hit.runs == [("finished", 12)] * 3
