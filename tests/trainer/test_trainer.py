import copy
import types

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader

import onward
from onward.worker.start import current_run, end_current_run
from tests.faults.harness import read_lines


def samples(count):
    return [{"x": torch.tensor([i / 10, 1.0]), "y": torch.tensor([i / 5])} for i in range(count)]


def named(name, count, **attributes):
    loader = DataLoader(samples(count), batch_size=4, shuffle=name.startswith("train"))
    vars(loader).update(name=name, **attributes)
    return loader


class Regression(onward.Actor):
    def __init__(self, before=lambda batch: None):
        layers = nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1)
        super().__init__(nn.Sequential(*layers), nn.MSELoss())
        self.before = before

    def __call__(self, batch):
        stats = self.before(batch) or {}
        loss = self.objective(self.net(batch["x"]), batch["y"])
        return loss, {"Loss/total": loss.item(), "y": batch["y"].mean(), **stats}


def make(before=lambda batch: None, loaders=None, scheduler=None, kind=onward.Trainer, **options):
    actor = Regression(before)
    optimizer = torch.optim.Adam(actor.net.parameters(), lr=0.04)
    loaders = loaders or [named("train", 10), named("val", 6)]
    return kind(actor, loaders, optimizer, (scheduler or halving)(optimizer), **options)


def halving(optimizer):
    return StepLR(optimizer, 2, 0.5)


def outcome(trainer):
    weights = {key: value.tolist() for key, value in trainer.actor.net.state_dict().items()}
    return weights, copy.deepcopy(trainer.stats.state_dict()), trainer.epoch


def kept(run):
    end_current_run()
    return sorted(p.name for p in (run.dir / "checkpoints").iterdir() if "step" not in p.name)


def test_loaders_run_at_their_intervals_and_keep_weighted_histories(start, capsys):
    run, seen = start(), []
    settings = types.SimpleNamespace(print_interval=2, print_stats=["y"], description="a try")

    def before(batch):
        seen.append((batch["epoch"], batch["settings"] is settings, torch.is_grad_enabled()))
        return {"late": 1.0} if batch["epoch"] > 2 else {}

    loaders = [named("train", 10), named("val", 6, epoch_interval=2), named("test", 3)]
    trainer = make(before, loaders, settings=settings)
    trainer.train(4)

    assert (trainer.epoch, run.epoch, run.step) == (4, 4, 12)
    assert seen[:4] == [(1, True, True)] * 3 + [(1, True, False)]
    train, val = trainer.stats["train"], trainer.stats["val"]
    assert train["y"].history == pytest.approx([0.9] * 4)  # The last batch has only two samples.
    assert (val["y"].history, val["y"].epochs) == (pytest.approx([0.5] * 2), [2, 4])
    assert train["late"].epochs == [3, 4]
    assert train["LearningRate/group0"].history == [0.04, 0.04, 0.02, 0.02]
    printed = capsys.readouterr().out
    assert "[train: epoch 1, batch 2]" in printed and "y: 0.50000" in printed
    assert "Loss/total" not in printed
    end_current_run()
    rows = [row for row in read_lines(run.dir / "metrics.jsonl") if "epoch" in row]
    assert ["val/y" in row for row in rows] == [False, True, False, True]
    assert rows[0]["info/description"] == "a try"
    assert rows[-1]["train_epoch/Loss/total"] == train["Loss/total"].history[-1]


def test_it_trains_as_a_hand_written_loop_does(start):
    start()
    net = nn.Linear(2, 1)
    twin, pairs = copy.deepcopy(net), [(sample["x"], sample["y"]) for sample in samples(10)]
    actor = onward.Actor(net, nn.MSELoss())
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    onward.Trainer(actor, [DataLoader(pairs, 4)], optimizer, clip=0.3).train(2)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    for x, y in [*DataLoader(pairs, 4)] * 2:
        optimizer.zero_grad()
        nn.MSELoss()(twin(x), y).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.3)
        optimizer.step()
    assert torch.equal(net.weight, twin.weight)


@pytest.mark.parametrize("lanes", [1, 2])
def test_a_crash_at_any_batch_leaves_no_trace(start, tmp_path, lanes):
    def train(crash_at):
        run, calls = start(dir=tmp_path / str(crash_at), lanes=lanes, save_every="2steps"), []

        def before(batch):
            calls.append(None)
            if len(calls) == crash_at:
                raise RuntimeError("a passing fault")

        loaders = [named("train", 8), named("val", 4), named("train2", 8)]
        trainer = make(before, loaders, monitor="val/loss:min", checkpoint_interval=1)
        trainer.train(2)
        return (outcome(trainer), kept(run), read_lines(run.dir / "metrics.jsonl")), len(calls)

    expected, calls = train(0)
    for crash_at in range(1, calls + 1, 2 * lanes - 1):
        found, more_calls = train(crash_at)
        assert found == expected and more_calls > calls


@pytest.mark.parametrize(
    ("error", "fail_safe", "attempts"),
    [
        (RuntimeError, True, 10),
        (RuntimeError, False, 1),
        (KeyboardInterrupt, True, 1),
        (onward.UsageError, True, 1),
    ],
)
def test_an_error_that_stays_is_raised(start, error, fail_safe, attempts):
    start()
    calls = []

    def before(batch):
        calls.append(None)
        raise error("lasting")

    with pytest.raises(error, match="lasting"):
        make(before).train(2, fail_safe=fail_safe)
    assert len(calls) == attempts


def test_an_interrupt_that_became_another_error_is_not_retried(start):
    start()
    calls = []

    def before(batch):
        calls.append(None)
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            raise RuntimeError("interrupted") from None

    with pytest.raises(RuntimeError):
        make(before).train(2)
    assert len(calls) == 1


def test_max_epochs_is_a_total_over_calls_and_launches(start, tmp_path):
    start(dir=tmp_path / "whole")
    (whole := make()).train(5)
    for limits in [2], [2, 3], [2, 5], [2, 5]:
        run, trainer = start(), make()
        for limit in limits:
            trainer.train(limit)
    assert (run.epoch, outcome(trainer)) == (5, outcome(whole))


def scripted(values):
    return lambda batch: {"score": values[batch["epoch"] - 1]}


def test_early_stop_keeps_the_best_and_holds_on_a_resume(start):
    for _ in range(2):
        run = start()
        values = [1, 3, 3, float("nan"), 2, 9]
        trainer = make(scripted(values), monitor="max val_score", early_stop=2)
        trainer.train(6)
        assert trainer.epoch == run.epoch == 5
    assert onward.load(run.dir, name="best").epoch == 2


def test_a_plateau_scheduler_steps_only_when_its_statistic_is_measured(start):
    start()
    trainer = make(
        scripted([0, 5, 0, 6, 0, 7, 0]),
        [named("train", 4), named("val", 4, epoch_interval=2)],
        lambda optimizer: ReduceLROnPlateau(optimizer, factor=0.5, patience=0),
        monitor="val/score:min",
    )
    trainer.train(7)
    assert trainer.stats["train"]["LearningRate/group0"].history == [0.04] * 4 + [0.02] * 2 + [0.01]


def test_save_intervals_change_by_epoch(start):
    run = start(keep=1)
    make(checkpoint_interval=[(0, 3), (7, 1)]).train(8)
    assert kept(run) == ["epoch-0003", "epoch-0006", "epoch-0007", "epoch-0008"]
    assert onward.load(run.dir, epoch=3)["trainer"]["epoch"] == 3


def test_train_epoch_can_be_overridden(start):
    class Twice(onward.Trainer):
        def train_epoch(self):
            for _ in range(2):
                self.cycle_dataset(self.loaders[0])
            self.stats.add("extra", {"square": self.epoch**2})

    run = start()
    (trainer := make(kind=Twice)).train(2)
    assert (run.step, trainer.stats["extra"]["square"].history) == (12, [1, 4])


def test_a_frozen_backbone_and_a_loss_with_weights(start):
    run = start()
    actor = Regression()
    vars(actor.net)["feature_extractor"] = actor.net[:2]
    actor.others = {"scale": nn.Linear(1, 1)}
    optimizer = torch.optim.SGD(actor.net.parameters(), lr=0.1)
    onward.Trainer(actor, named("train", 8), optimizer, freeze_backbone_bn_layers=True).train(1)
    assert actor.net[1].num_batches_tracked == 0
    assert {"net", "others_scale"} <= onward.load(run.dir).keys()


def test_each_trainer_starts_a_run_if_there_is_none(start):
    end_current_run()
    first, second = make(settings={"use_gpu": False}), make(settings={"device": "cpu"})
    second.train(1)
    assert first.run.dir != second.run.dir == current_run().dir


def test_loading_another_run_whole_or_in_part(start, tmp_path):
    source = start(dir=tmp_path / "source").dir
    first = make()
    assert not first.load_checkpoint()
    first.train(3)
    assert first.load_checkpoint(2) and first.epoch == 2

    for _ in range(2):  # The second launch is a resume, which the source must not disturb.
        run, trainer = start(), make()
        trainer.load_checkpoint(source)
        trainer.train(5)
        assert (trainer.epoch, run.step) == (5, 6)
        rates = trainer.stats["train"]["LearningRate/group0"].history
        assert rates == [0.04, 0.04, 0.02, 0.02, 0.01] and trainer.scheduler.get_last_lr() == [0.01]

    start(dir=tmp_path / "part")
    (trainer := make()).load_checkpoint(source, fields=["net"], epoch=2)
    assert outcome(trainer) == (outcome(first)[0], {"train": {}, "val": {}}, 0)
    trainer.load_checkpoint(source, ignore_fields=["optimizer", "lr_scheduler", "settings"])
    assert (trainer.epoch, trainer.optimizer.state, trainer.scheduler.last_epoch) == (3, {}, 3)
    assert trainer.optimizer.param_groups[0]["lr"] == 0.02
    with pytest.raises(onward.UsageError, match="Did you mean 'optimizer'"):
        trainer.load_checkpoint(source, fields=["optimiser"])


class AverageMeter:
    def __init__(self):
        self.history, self.count = [3.0, 2.0], 0


def test_loading_a_file_of_pytrackings(start, tmp_path):
    start()
    old, path = Regression().net, tmp_path / "Sequential_ep0002.pth.tar"
    optimizer = torch.optim.Adam(old.parameters(), lr=0.02)
    content = {"epoch": 2, "net": old.state_dict(), "optimizer": optimizer.state_dict()}
    content |= {"stats": {"train": {"y": AverageMeter()}, "val": None}, "net_type": "Sequential"}
    torch.save(content, path)
    (trainer := make()).load_checkpoint(tmp_path / path.name)
    assert torch.equal(trainer.actor.net[0].weight, old[0].weight)
    trainer.train(4)
    assert trainer.stats["train"]["y"].history == pytest.approx([3, 2, 0.9, 0.9])
    assert trainer.stats["train"]["y"].epochs == [1, 2, 3, 4]
    assert trainer.optimizer.param_groups[0]["lr"] == 0.01
    torch.save(content | {"net_type": "DiMPnet"}, path)
    with pytest.raises(onward.CheckpointError, match="holds a DiMPnet"):
        trainer.load_checkpoint(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "val/loss"}, "a direction"),
        ({"monitor": "min val_los"}, "Did you mean 'val/loss'"),
        ({"monitor": "max val_y", "scheduler": ReduceLROnPlateau}, "same direction"),
        ({"early_stop": -1}, "early_stop is -1"),
        ({"checkpoint_interval": [5, 1]}, "pairs of"),
        ({"checkpoint_interval": 0}, "from 1 up"),
        ({"scheduler": lambda optimizer: types.SimpleNamespace()}, "settings=settings"),
        ({"loaders": [named("train", 4), named("train", 4)]}, "one of its own"),
        ({"loaders": [named("fit", 4)]}, "None of the loaders"),
        ({"loaders": [named("train", 4, epoch_interval=0)]}, "epoch_interval is 0"),
        ({"freeze_backbone_bn_layers": True}, "feature_extractor"),
    ],
)
def test_wrong_arguments_are_explained(start, options, message):
    start()
    with pytest.raises(onward.UsageError, match=message):
        make(**options).train(1)
