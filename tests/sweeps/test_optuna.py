"""Studies of the real Optuna."""

import signal

import pytest

SCRIPT = """
    import sys
    import optuna
    from training import report, train

    storage, seed, folder = (None if word == "-" else word for word in sys.argv[1:])
    seen = []

    def objective(trial):
        def after_epoch(epoch, loss):
            trial.report(loss, epoch)
            trial.set_user_attr(f"epoch {epoch}", loss)
            if trial.number in (1, 5) and epoch == 1:
                raise optuna.TrialPruned
            if trial.number == 2:
                raise ArithmeticError

        scale = trial.suggest_categorical("scale", [1, 2, 3])
        seen.append(trial.number)
        lr = lambda: scale * trial.suggest_float("lr", 1e-3, 1e-1, log=True)  # after start
        return train(trial.number, lr, after_epoch, dir=folder)

    sampler = optuna.samplers.TPESampler(seed=seed and int(seed), n_startup_trials=2)
    study = optuna.create_study(study_name="s", storage=storage, sampler=sampler)
    study.optimize(objective, n_trials=6 - len(study.trials), catch=[ArithmeticError])
    report([seen] + [
        [t.state.name, t.params, t.values, sorted(t.intermediate_values.items()), t.user_attrs]
        for t in study.trials
    ])
"""
FILES = {"train.py": SCRIPT}
STATES = ["finished", "finished", "failed", "finished", "finished", "finished"]


@pytest.mark.slow
def test_a_stored_study_ends_as_if_undisturbed(project):
    calm, hit = project("calm", FILES), project("hit", FILES)
    calm.python("-", "1", "-")
    assert [state for state, _ in calm.runs] == STATES

    hit.place("kill-0-5", "kill-1-5", "kill-3-9", "all-4-6", "kill-5-1")
    hit.onward("run", "train.py", "sqlite:///study.db", "1", "-", code=-signal.SIGKILL)
    hit.onward("resume")
    assert hit.report == calm.report
    assert [state for state, _ in hit.runs] == STATES
    assert all(step.startswith("2 ") for step in hit.redone)


@pytest.mark.system
def test_an_unseeded_study_in_memory_gets_its_trials_again(project):
    study = project("study", FILES)
    study.python("-", "-", "-")
    first, steps = study.report, study.redone
    output = study.onward("resume", "3")
    assert study.report == first and "changed" not in output
    assert not steps and all(step.startswith("2 ") for step in study.redone)
    assert [state for state, _ in study.runs] == STATES


def test_a_saved_trial_is_not_handed_to_other_parameters(project):
    script = """
        import sys, optuna
        from training import report, train
        study = optuna.create_study()
        for _ in range(2):
            trial = study.ask()
            lr = trial.suggest_float("lr", 1e-3, 1e-1)
            study.tell(trial, train(trial.number, lr, dir=f"out/{trial.number}"))
        report([trial.value for trial in study.trials])
    """
    study = project("study", {"train.py": script})
    study.python()
    first = study.report
    output = study.python()
    assert "out/0 holds trial 0 with lr=" in output and "out/1 holds trial 1 with lr=" in output
    assert not set(first) & set(study.report)
