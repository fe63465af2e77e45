"""Cases with the real Open3D-ML, which `test_real.py` runs in a process of their own."""

import json
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import onward
from onward.compat.open3d.bridge import library
from tests.compat.open3d.real_runs import in_fork, launch, prepare
from tests.compat.open3d.test_example import KILLER
from tests.faults.harness import events, read_lines
from tests.faults.test_trainer import outcome

NO_WORKERS = "--pipeline.num_workers=0"


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def finish(*words):
    code, output = launch(words)
    assert code == 0, output
    assert "not be exact" not in output and "did not match" not in output, output
    return output


def scores_of(words, split, run="calm"):
    finish(*words, "--dir", run, "--split", split)
    return json.loads(max(Path("logs").glob(f"*/*_{split}/scores.json")).read_text())


@pytest.mark.parametrize(
    ("config", "more", "saved"),
    [
        ("randlanet_parislille3d", [], "test/ParisLille3D/dijon.txt"),
        ("pointtransformer_s3dis", ["--batch_size=1"], "test/S3DIS/Area_5_office_1.npy"),
        ("sparseconvunet_scannet", ["--batch_size=1"], "test/Scannet/scene0707_00.npy"),
        ("pointpillars_kitti", ["--pipeline.num_workers=2"], "test/000007.txt"),
        ("pointrcnn_kitti", ["--batch_size=1"], "test/000007.txt"),
    ],
)
def test_a_model_resumes_exactly_with_any_workers_and_is_tested(config, more, saved):
    words = [*prepare(config), "--dataset.steps_per_epoch_valid=1", *more]
    words += ["--dataset.steps_per_epoch_train=2"] if "--batch_size=1" in more else []
    finish(*words, NO_WORKERS, "--dir", "calm")
    assert launch([*words, "--dir", "killed"], kill_at=3)[0] == -signal.SIGKILL
    finish(*words, "--dir", "killed")
    assert outcome(Path("killed")) == outcome(Path("calm"))
    scores_of(words, "test")
    assert Path(saved).is_file()


def test_kpfcnn_by_the_real_command_line_with_a_kill_and_a_new_kernel_file(lab):
    lab.write("killer.py", KILLER)
    words = prepare("kpconv_s3dis")
    lab.onward("pipeline", *words, "--import", "killer", "--dir", "killed").finish()
    finish(*words, NO_WORKERS, "--dir", "calm")
    assert len(events(Path("killed"), "failure")) == 1
    assert outcome(Path("killed")) == outcome(Path("calm"))
    accuracy = scores_of(words, "test")["accuracy"]
    room, _ = pickle.loads(Path("data/scans/original_pkl/Area_3_office_1.pkl").read_bytes())
    assert accuracy == pytest.approx(
        np.mean(np.load("test/S3DIS/Area_3_office_1.npy") == room[:, 6])
    )


def test_detection_is_scored_as_open3d_ml_scores_it_and_saved_where_it_cannot():
    words = [*prepare("pointpillars_waymo"), "--pipeline.overlaps=[0.001]", "--max_epochs=1"]
    words += ["--pipeline.val_batch_size=1", f"--model.head.ranges={[[18, 0, -1, 22, 2, -1]] * 3}"]
    config = finish(*words, "--dir", "calm").split("onward:")[0]
    ours = scores_of(words, "test")

    def score_by_open3d_ml():
        cfg = library.module("utils").Config(yaml.safe_load(config))
        model = library.registered("model").PointPillars(**cfg.model)
        model.load_state_dict(onward.load("calm")["net"])
        dataset = library.registered("dataset").Waymo(**cfg.dataset)
        pipeline = library.registered("pipeline").ObjectDetection(model, dataset, **cfg.pipeline)
        pipeline.run_valid()
        theirs = {name: np.mean(values) for name, values in pipeline.valid_losses.items()}
        assert theirs["mAP BEV"] > 0 and theirs["loss_bbox"] > 0
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs)

    code, output = in_fork(score_by_open3d_ml)
    assert code == 0, output
    (file,) = Path("logs").glob("*/*_test/predictions/test_0.npz")
    assert np.load(file)["bbox"].shape[1] == 7


OWN = """
import pathlib, torch
import open3d.ml as ml3d
from open3d.ml.torch import models, pipelines

class Cramped(models.RandLANet):
    def forward(self, inputs):
        with open("crops", "a") as file:
            print(*(int(crop.sum()) for crop in inputs["point_inds"][:, :9]), file=file)
        if len(inputs["features"]) > 1:
            raise torch.OutOfMemoryError("out of memory")
        return super().forward(inputs)

class Batching(pipelines.SemanticSegmentation):
    def get_batcher(self, device):
        pathlib.Path("asked").touch()
        return super().get_batcher(device)

ml3d.utils.MODEL._register_module(Cramped, "torch", "Registered")
"""


def test_subclasses_are_used_and_a_split_batch_has_the_crops_that_were_drawn():
    Path("own.py").write_text(OWN)
    words = [*prepare("randlanet_parislille3d"), "--max_epochs=1", "--import", "own.py"]
    finish(*words, "-m", "Registered", "-p", "Batching", "--dir", "run")
    whole, first, second = Path("crops").read_text().splitlines()[:3]
    assert whole.split() == [first, second] and first != second
    assert Path("asked").exists() and "val/mean_iou" in read_lines(Path("run/metrics.jsonl"))[-1]


def test_open3d_ml_s_checkpoint_is_trained_on():
    words = [*prepare("randlanet_s3dis"), NO_WORKERS, "--dataset.steps_per_epoch_train=2"]
    finish(*words, "--max_epochs=1", "--dir", "first")
    first = onward.load("first")
    parts = {"model": "net", "optimizer": "optimizer", "scheduler": "scheduler"}
    state = {f"{theirs}_state_dict": first[ours] for theirs, ours in parts.items()}
    torch.save({"epoch": 1, **state}, "ckpt_00001.pth")
    finish(*words, "--ckpt_path", "ckpt_00001.pth", "--dir", "next")
    assert onward.load("next").step == 1


def test_a_config_that_fits_no_sample_is_said_to():
    code, output = launch([*prepare("randlanet_semantickitti"), "--model.in_channels=3"])
    assert code and "No train sample can be prepared" in output and "in_channels" in output
    assert "skipped" not in output
