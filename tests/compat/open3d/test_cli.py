import json
from pathlib import Path

import click
import pytest

from onward.compat.open3d import cli as pipeline
from onward.errors import UsageError

SHARED = Path(__file__).parents[4] / "shared" / "configs" / "open3d-ml"
CONFIG = """
dataset: {name: Scans, dataset_path: here}
model: {name: nets.Net, depth: 1, augment: {noise: 0.1, scale: 2}}
pipeline: {batch_size: 2, max_epoch: 9}
"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """The launch that a command line leads to."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pipeline, "launch_run", lambda launch, flags: launch)
    Path("all.yml").write_text(CONFIG)
    for checkpoint in "b", "${x}", "w.pt":
        Path(checkpoint).touch()
    return lambda line: pipeline.command(line.split(), standalone_mode=False)


def test_flags_beat_files_in_open3d_ml_s_order(launch, tmp_path, capsys):
    found = launch(
        "PyTorch --model.augment.noise -1e-4 -c all.yml --dataset_path 010 --max_epochs 3 "
        "--ckpt_path a --model.ckpt_path=b --pipeline.batch_size 5 --batch_size 7 --mode fast "
        "--model.new [1,2] --main_log_dir logs --seed 4 --device gpu --set model.depth=2"
    )
    assert found.config.dataset == {"name": "Scans", "dataset_path": "010"}
    assert found.config.model == {
        "name": "nets.Net",
        "depth": 2,
        "augment": {"noise": -1e-4, "scale": 2},
        "ckpt_path": "b",
        "new": [1, 2],
        "mode": "fast",
    }
    assert found.config.pipeline == {
        "name": "SemanticSegmentation",
        "batch_size": 7,
        "max_epoch": 3,
        "main_log_dir": "logs",
    }
    folder = str(tmp_path / "logs" / "Net_Scans_torch" / "000")
    assert found.given({}) == {"root": "logs", "seed": "4", "device": "gpu", "dir": folder}
    assert "max_epoch: 3" in capsys.readouterr().out


def test_three_files_and_names_in_either_spelling(launch):
    Path("d.yml").write_text("name: Old\nsize: 3")
    Path("m.json").write_text('{"type": "Net", "args": {"depth": 2}}')
    Path("p.yml").write_text("device: cpu\nbatch_size: ${dataset.size}")
    found = launch(
        "torch -d Scans -p Mine --cfg_dataset d.yml --cfg_model m.json --cfg-pipeline p.yml "
        "--ckpt_path ${x}"
    )
    assert found.config == {
        "dataset": {"name": "Scans", "size": 3},
        "model": {"type": "Net", "args": {"depth": 2, "ckpt_path": "${x}"}},
        "pipeline": {"name": "Mine", "device": "cpu", "batch_size": 3},
    }
    assert found.given({})["device"] == "cpu"


def test_a_new_key_that_is_nearly_an_old_one_is_named(launch, caplog):
    launch("torch -c all.yml --model.augment.scales 1 --model.width 2")
    assert caplog.messages[-1] == "--model.augment.scales adds a new key. Did you mean 'scale'?"
    assert "width" not in caplog.text


def test_a_config_s_imports_are_found_beside_it(launch, tmp_path):
    Path("sub").mkdir()
    Path("sub/c.yml").write_text(CONFIG + "imports: [nets.py, package.module]")
    Path("sub/nets.py").touch()
    Path("nets.py").touch()
    assert launch("torch -c sub/c.yml --import nets.py").config.imports == [
        *(str(tmp_path / "sub" / "nets.py"), "package.module", str(tmp_path / "nets.py"))
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tf -c all.yml --device_ids 0 1", "one process on one GPU"),
        ("tf -c all.yml --set +onward.framework=torch", "the command says tf"),
        ("torch -c all.yml --split tset", "'tset' is not one of"),
        ("torch -c all.yml --split test", "needs a checkpoint"),
        ("torch -c all.yml --split valid", "needs a checkpoint"),
        ("torch -c all.yml --ckpt_path v.pt", "Did you mean 'w.pt'"),
        ("torch -c all.yml --ckpt_path b --weights b", "Leave one out"),
        ("torch -d Scans", "No model is named"),
        ("torch -c all.yml --modle.depth 2", "Did you mean 'model'"),
        ("torch -c all.yml --model.depth", "has no value"),
        ("torch -c all.yml --model.depth.x 2", "not a section"),
        ("torch -c all.yml --max_epoch 2", "--max_epochs"),
        ("torch -c all.yml --import nets.py", "no such file"),
        ("torch -c all.yml --seed x", "whole number"),
        ("torch -c all.yml --device_ids", "expected numbers"),
    ],
)
def test_wrong_usage_is_explained_and_leaves_no_folder(launch, words, message):
    with pytest.raises((UsageError, click.UsageError)) as caught:
        launch(words)
    assert message in getattr(caught.value, "format_message", caught.value.__str__)()
    assert not Path("runs").exists()


def test_distributed_flags_become_settings(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    seen = []

    def plan(framework, split, tree, settings):
        seen.append(settings)
        raise click.Abort

    monkeypatch.setattr(pipeline, "plan", plan)
    lines = "--device_ids 2 3 --nodes 2 --node_rank MY_RANK --port 9", "--device_ids 1"
    for line in (*lines, "--device_ids 0", "--device cpu --device_ids 0 1"):
        with pytest.raises(click.Abort):
            pipeline.command(f"torch {line} -m M -d D".split(), standalone_mode=False)
    assert seen == [
        {"gpus": "2,3", "nproc": 2, "nodes": "2", "node_rank": "MY_RANK", "port": "9"},
        {"device": "cuda:1"},
        {},
        {"device": "cpu", "nproc": 2},
    ]


def test_a_test_takes_the_newest_checkpoint_and_leaves_its_run_alone(launch, start, tmp_path):
    for _ in range(2):
        folder = Path(launch("torch -c all.yml").given({})["dir"])
        list(start(dir=folder).steps(2))
    record = json.loads((folder / "run.json").read_text())
    for words, source in ("", "001"), (f"--dir {folder.with_name('000')}", "000"):
        found = launch(f"torch -c all.yml --split test {words}")
        assert Path(found.config.model.ckpt_path).parents[1] == folder.with_name(source)
        assert found.given({})["dir"].endswith("_test")
    assert json.loads((folder / "run.json").read_text())["command"] == record["command"]
    tuned = launch("torch -c all.yml --ckpt_path 1:step-2")
    assert tuned.config.model.ckpt_path == f"{folder}:step-2"
    assert launch("torch -c all.yml --split test --weights w.pt").config.model.ckpt_path == "w.pt"


@pytest.mark.skipif(not SHARED.exists(), reason="needs Open3D-ML's own configs")
def test_open3d_ml_s_own_configs_launch(launch):
    for path in SHARED.glob("*.yml"):
        found = launch(f"torch -c {path} --dataset_path data")
        assert found.config.dataset.dataset_path == "data"
        assert Path(found.given({})["dir"]).parent.name.startswith(found.config.model.name)
