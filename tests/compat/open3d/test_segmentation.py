import json
import math
import sys

import numpy as np
import pytest
import torch
from sklearn import metrics
from sklearn.neighbors import KDTree
from torch import nn

import onward
from onward.compat.open3d.segmentation import SemanticSegmentation
from onward.compat.open3d.worker import import_code, run_pipeline
from onward.config.tree import Config
from onward.worker.start import end_current_run
from tests.faults.harness import read_lines

LABELS = np.array([1, 2, 4])  # 0 and 3 are ignored


def cloud(size):
    random = np.random.default_rng(size)
    point = random.normal(size=(size, 3))
    label = LABELS[(point + random.normal(size=(size, 3)) / 3).argmax(1)]
    return {"point": point, "label": np.where(random.random(size) < 0.2, 3 * (size % 2), label)}


@onward.register("dataset")
class Blobs:
    def __init__(self, seed=None, **splits):
        sizes = {"train": range(20, 27), "validation": [9, 30, 14], "test": [12, 31, 17]}
        self.splits = {name: list(map(cloud, each)) for name, each in sizes.items()} | splits
        self.label_to_names, self.seed = {1: "x", 2: "y", 4: "z"}, seed

    def get_split(self, name):
        return self.splits[name]


@onward.register("model")
class Pointwise(nn.Linear):
    def __init__(self, num_classes=3, **rest):
        super().__init__(3, num_classes)

    def forward(self, inputs):
        assert "label" not in inputs
        return super().forward(inputs["point"])


def pipeline(model=None, dataset=None, **keys):
    keys = {"num_classes": 3, "ignored_label_inds": [0, 3], "max_epoch": 2, **keys}
    return SemanticSegmentation(model or Pointwise(), dataset or Blobs(), **keys)


def by_scikit_learn(model, clouds, weights):
    point, label = (np.concatenate([c[key] for c in clouds]) for key in ("point", "label"))
    scored = np.isin(label, LABELS)
    chances = model({"point": torch.tensor(point).float()}).softmax(1).detach().numpy()[scored]
    truth, guess = LABELS.searchsorted(label[scored]), chances.argmax(1)
    iou = metrics.jaccard_score(truth, guess, average=None)
    return {
        "loss": metrics.log_loss(truth, chances, sample_weight=weights[truth]),
        "accuracy": metrics.accuracy_score(truth, guess),
        "mean_accuracy": metrics.balanced_accuracy_score(truth, guess),
        "mean_iou": iou.mean(),
        **dict(zip(["iou/x", "iou/y", "iou/z"], iou, strict=True)),
    }


@pytest.mark.parametrize("lanes", [1, 2])
def test_scores_are_those_of_all_points_however_they_are_batched(start, lanes):
    run, model, data = start(lanes=lanes), Pointwise(), Blobs()
    made = pipeline(model, data, class_weights=[70, 20, 10], optimizer={"lr": 0}, batch_size=4)
    made.run_train()
    tested = made.run_test()
    end_current_run()
    last = read_lines(run.dir / "metrics.jsonl")[-1]
    for split, prefix in ("train", "train_epoch"), ("validation", "val"), ("test", "test"):
        expected = by_scikit_learn(model, data.splits[split], 1 / np.array([0.72, 0.22, 0.12]))
        assert {key: last[f"{prefix}/{key}"] for key in expected} == pytest.approx(expected, 1e-4)
    assert json.loads((run.dir / "scores.json").read_text()) == tested
    point = torch.tensor(data.splits["test"][1]["point"]).float()
    saved = np.load(run.dir / "predictions" / "000001.npy")
    assert saved.tolist() == LABELS[model({"point": point}).argmax(1)].tolist()


def test_crops_are_joined_and_handed_to_the_data_set_even_without_labels(start):
    class Crops:
        def __len__(self):
            return 2

        def get_data(self, number):
            index = [[0, 1, -1], [1, 4, -1]][number]
            return {"point": np.eye(3)[[number, 2, 0]] * 9, "index": np.array(index), "label": None}

        def get_attr(self, number):
            return {"name": "../hall"}

    run, model, data, saved = start(), Pointwise(), Blobs(test=Crops()), []
    model.load_state_dict({"weight": torch.eye(3), "bias": torch.tensor([0, 1.0, 0])})
    assert pipeline(model, data).run_test() == {}
    (file,) = (run.dir / "predictions").iterdir()
    assert np.load(file).tolist() == [1, 2, -1, -1, 4]
    data.save_test_result = lambda result, attributes: saved.append((result, attributes["name"]))
    pipeline(model, data).run_test()
    ((result, name),) = saved
    assert (result["predict_labels"].tolist(), name) == ([0, 1, -1, -1, 2], "../hall")
    assert result["predict_scores"][1] == pytest.approx([0, 0.5, 0.5], abs=1e-3)


def test_a_model_s_hooks_and_the_keys_that_steer_the_loop(start, capsys):
    class Hooked(Pointwise):
        def preprocess(self, data, attributes):
            prepared.append((attributes["split"], attributes["idx"]))
            return {key: value[:8] for key, value in data.items()}

        def transform(self, data, attributes):
            return {**data, "point": -data["point"]}

        def get_optimizer(self, cfg):
            return torch.optim.SGD(self.parameters(), lr=cfg.adam_lr), None

    run, prepared = start(), []
    keys = {"steps_per_epoch_train": 10, "batch_size": 2, "validation_freq": 2, "adam_lr": 0.25}
    keys |= {"batcher": "DefaultBatcher", "use_cache": True, "save_ckpt_freq": 2, "max_epoch": 3}
    pipeline(Hooked(), monitor="val/mean_iou:max", **keys).run_train()
    assert run.step == 15 and len(prepared) == len(set(prepared)) == 10
    assert capsys.readouterr().out.count(" val: ") == 1
    assert onward.load(run.dir, name="epoch-0002")["optimizer"]["param_groups"][0]["lr"] == 0.25
    assert onward.load(run.dir, name="best").epoch == 2


def test_the_cache_keeps_a_search_tree_and_crops_may_come_as_lists(start):
    class Searching(Pointwise):
        def preprocess(self, data, attributes):
            prepared.append(attributes["name"])
            return {**data, "feat": None, "search_tree": KDTree(data["point"])}

        def transform(self, data, attributes):
            assert data["feat"] is None
            crops = data["search_tree"].query(data["point"][:2], k=5)[1]
            return {"p_list": [*data["point"][crops]], "l_list": [*data["label"][crops]], "cfg": 1}

        def forward(self, inputs):
            assert set(inputs["lengths"].tolist()) == {10}
            return super().forward(inputs)

    run, prepared = start(), []
    pipeline(Searching(), Blobs(validation=[]), use_cache=True).run_train()
    assert run.step == 4 and len(prepared) == 7


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_every_sample_is_the_config_s_and_in_one_is_that_sample_s(
    start, capfd, workers
):
    class Picky(Pointwise):
        def transform(self, data, attributes):
            if attributes["idx"] in self.refused:
                raise RuntimeError("Wrong feature dimension")
            return data

    def train(folder, refused):
        start(dir=folder)
        model = Picky()
        model.refused = refused
        pipeline(model, Blobs(validation=[]), num_workers=workers, max_epoch=1).run_train()

    with pytest.raises(onward.UsageError, match=r"No train sample .* Wrong feature dimension"):
        train("all", range(7))
    assert "skipped" not in capfd.readouterr().err
    train("most", range(1, 7, 2))
    assert "skipped: sample 3 of train" in capfd.readouterr().err


def test_a_batch_with_no_labelled_point_makes_no_update(start):
    run, model = start(), Pointwise()
    blank = {**cloud(5), "label": np.zeros(5)}
    pipeline(model, Blobs(train=[blank, cloud(20)], validation=[]), batch_size=1).run_train()
    assert onward.load(run.dir)["optimizer"]["state"][0]["step"] == 2
    assert math.isfinite(model.weight.sum().item())


class Cropping(nn.Linear):
    """Of Open3D-ML's kind: it thins out a scan, sees eight points at a time, and has a loss."""

    def __init__(self, num_classes=3, ignored_label_inds=(0, 3), batcher="DefaultBatcher"):
        super().__init__(3, num_classes)
        self.load_state_dict({"weight": torch.eye(3), "bias": torch.zeros(3)})

    def trans_point_sampler(self, pc, num_points):
        worker = torch.utils.data.get_worker_info()
        random = np.random.default_rng(worker.seed + worker.id) if worker else np.random
        return None, random.choice(len(pc), num_points), None

    def preprocess(self, data, attributes):
        kept = {key: value[::2] for key, value in data.items()}
        return {**kept, "proj_inds": np.arange(len(data["point"])) // 2}

    def transform(self, data, attributes):
        _, at, _ = self.trans_point_sampler(pc=data["point"], num_points=8)
        return {"coords": [data["point"][at]], "labels": data["label"][at], "point_inds": at}

    def forward(self, inputs):
        return super().forward(inputs["coords"][0].float().to(self.device))

    def get_loss(self, losses, results, inputs, device):
        labels = inputs["data"]["labels"]
        scored = torch.isin(labels, torch.tensor(LABELS))
        loss = losses.weighted_CrossEntropyLoss(results[scored], labels[scored] // 2)
        return loss + 100, None, None


def test_a_model_of_open3d_ml_s_kind_is_found_trained_and_tested_on_whole_scans(start):
    run = start()
    run.config = Config(
        dataset={"name": "Blobs"},
        model={"name": "Cropping"},
        pipeline={"name": "SemanticSegmentation", "max_epoch": 1, "optimizer": {"lr": 0}},
    )
    run_pipeline(run, "torch", "train", [sys.modules[__name__]])
    end_current_run()
    last = read_lines(run.dir / "metrics.jsonl")[-1]
    assert 100 < last["train_epoch/loss"] < 102 and 100 < last["val/loss"] < 102

    run = start(dir="tested")
    scores = pipeline(Cropping(), batcher="DefaultBatcher", test_batch_size=3).run_test()
    hits = []
    for number, scan in enumerate(Blobs().splits["test"]):
        expected = LABELS[scan["point"][np.arange(len(scan["point"])) // 2 * 2].argmax(1)]
        assert np.load(run.dir / f"predictions/{number:06d}.npy").tolist() == expected.tolist()
        hits += list((expected == scan["label"])[np.isin(scan["label"], LABELS)])
    assert scores["accuracy"] == pytest.approx(np.mean(hits))


def test_a_model_that_seeds_itself_from_its_worker_resumes_exactly(start):
    def train(folder, *limits):
        for limit in limits:
            start(dir=folder)
            model, data = Cropping(), Blobs(validation=[])
            keys = {"batcher": "DefaultBatcher", "num_workers": 1}
            pipeline(model, data, max_epoch=limit, **keys).run_train()
        return model.weight.tolist()

    assert train("whole", 2) == train("resumed", 1, 2)


def built(start, folder, split="train", seed=0, model=None, **keys):
    """Runs what the supervisor would launch, in this process."""
    run = start(dir=folder, seed=seed)
    run.config = Config(
        dataset={"type": "Blobs", "args": {"ignored_label_inds": [0, 3]}},
        model={"name": "Pointwise", "num_classes": 3, **(model or {})},
        pipeline={"name": "SemanticSegmentation", "max_epoch": 2, "scheduler_gamma": 0.5, **keys},
    )
    run_pipeline(run, "torch", split)
    return run


def test_the_seed_decides_the_first_weights(start, tmp_path):
    runs = [built(start, tmp_path / f"{n}", seed=n % 2, optimizer={"lr": 0}) for n in range(3)]
    weights = [onward.load(run.dir)["net"]["weight"].tolist() for run in runs]
    assert weights[0] == weights[2] != weights[1]


def test_ckpt_path_goes_on_from_its_epoch_unless_told_not_to(start, tmp_path):
    source = {"ckpt_path": str(built(start, tmp_path / "first").dir)}
    with pytest.raises(onward.UsageError, match="has 2 epochs done"):
        built(start, tmp_path / "done", model=source)
    for name, model, steps in ("on", source, 2), ("anew", {**source, "is_resume": False}, 6):
        loaded = onward.load(built(start, tmp_path / name, model=model, max_epoch=3).dir)
        assert (loaded.step, loaded["optimizer"]["param_groups"][0]["lr"]) == (steps, 0.001 / 8)
    (tmp_path / "first").rename(tmp_path / "moved")
    assert built(start, tmp_path / "on", model=source, max_epoch=4).step == 4
    assert isinstance(onward.load_model(tmp_path / "on"), Pointwise)
    torch.save({"model_state_dict": {"bias": torch.zeros(3)}}, tmp_path / "part.pth")
    with pytest.raises(onward.CheckpointError, match="missing weight"):
        built(start, tmp_path / "part", "test", model={"ckpt_path": "part.pth"})


def test_a_pipeline_of_one_s_own(start, tmp_path):
    @onward.register("pipeline", framework="torch")
    class Own:
        def __init__(self, model, dataset, seed, **keys):
            seen.update(keys, model=type(model), shares=seed is dataset.seed)

        def run_train(self):
            seen.update(trained=True, texts=self.cfg_tb)

    seen = {}
    built(start, tmp_path / "own", name="Own", model={"grad_clip_norm": 2})
    assert seen.items() >= {"model": Pointwise, "shares": True, "grad_clip_norm": 2}.items()
    assert seen["trained"] and seen["name"] == "Own"
    assert (seen["distributed"], seen["device_ids"]) == (False, [0])
    assert "'max_epoch': 2" in seen["texts"]["pipeline"] and all(seen["texts"].values())
    assert seen["texts"].keys() == {"readme", "cmd_line", "dataset", "model", "pipeline"}
    with pytest.raises(onward.UsageError, match=r"run_valid\(\)"):
        built(start, tmp_path / "own", "valid", name="Own")
    with pytest.raises(onward.UsageError, match="Did you mean 'SemanticSegmentation'"):
        built(start, tmp_path / "own", name="SemanticSegmentaton")


def test_imports_that_cannot_work(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "json.py").touch()
    with pytest.raises(onward.UsageError, match="Rename the file"):
        import_code(str(tmp_path / "json.py"))
    with pytest.raises(onward.UsageError, match="Cannot import no_such"):
        import_code("no_such.module")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_epochs": 3}, "Did you mean 'max_epoch'"),
        ({"batch_size": "four"}, "batch_size is 'four'"),
        ({"scheduler_gamma": "fast"}, "scheduler_gamma is 'fast'"),
        ({"optimizer": {"lr": -1}}, "Invalid learning rate"),
        ({"class_weights": [1, 2]}, "each of the 3 classes"),
        ({"ignored_label_inds": [0]}, "has the label 4"),
        ({"num_classes": 4}, "a column for each class"),
        ({"num_classes": None}, "num_classes"),
        ({"batcher": "DefaultBatcher"}, "of one size"),
        ({"optimizer": {"name": "Adamw"}}, "Did you mean"),
        ({"dataset": Blobs(train=[])}, "train split is empty"),
        ({"dataset": Blobs(train=[{"xyz": 1}])}, "expected the keys point and label"),
        ({"dataset": Blobs(train=[{**cloud(5), "label": np.ones(4)}])}, "5 points and 4"),
    ],
)
def test_wrong_input_is_explained(start, keys, message):
    start()
    with pytest.raises(onward.OnwardError, match=message):
        pipeline(**keys).run_train()
