"""Unchanged trainer scripts that search."""

import pytest

SEARCH = """
    import json, os, signal
    from pathlib import Path
    import optuna, torch
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))

        def forward(self, x, labels):
            return {"loss": (self.layers(x)[:, 0] - labels).square().mean()}

    class Faults(TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            fault = Path(f"kill-{args.learning_rate}-{state.global_step}")
            if fault.exists():
                fault.unlink()
                os.kill(os.getpid(), signal.SIGKILL)

    torch.manual_seed(0)
    data = [{"x": torch.randn(4), "labels": torch.randn(())} for _ in range(16)]
    arguments = TrainingArguments(
        "out", per_device_train_batch_size=4, num_train_epochs=2, eval_strategy="epoch",
        save_strategy="no", use_cpu=True, disable_tqdm=True, report_to=[],
    )
    trainer = Trainer(
        model_init=lambda: Net(), args=arguments, train_dataset=data, eval_dataset=data,
        callbacks=[Faults()],
    )
    rates = [0.1, 0.01, 0.03]
    best = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_categorical("learning_rate", rates)},
        n_trials=3, backend="optuna",
        sampler=optuna.samplers.GridSampler({"learning_rate": rates}, 0),
    )
    Path("report.json").write_text(json.dumps([best.objective, best.hyperparameters]))
"""


@pytest.mark.system
def test_each_trial_of_a_hyperparameter_search_is_a_run(project):
    calm, hit = project("calm", {"train.py": SEARCH}), project("hit", {"train.py": SEARCH})
    calm.python()
    hit.place("kill-0.1-6", "kill-0.01-6", "kill-0.03-6")
    assert hit.onward("run", "train.py").count("restart at") == 3
    assert hit.report == calm.report
    assert hit.runs == [("finished", 8)] * 3
