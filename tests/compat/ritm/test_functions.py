"""`onward run SCRIPT.py:FUNCTION` with RITM's flags, keys and checkpoints."""

import json
import signal
import subprocess

import pytest

from tests.faults.harness import events, read_lines
from tests.faults.stand_ins import arm, install
from tests.faults.stand_ins.files import load, save, truncate

TARGET = "models/iter_mask/hrnet.py:main"
RUNS = "experiments/iter_mask/hr18"

# It resumes and saves as RITM's trainer does.
SCRIPT = """
    import json, os, signal
    from files import load, record, save, strikes, wait_if

    MODEL_NAME = "hr18"

    def main(cfg):
        cfg.val_batch_size = cfg.batch_size
        assert all(path.is_dir() for path in (cfg.CHECKPOINTS_PATH, cfg.VIS_PATH, cfg.LOGS_PATH))
        visible = os.getenv("CUDA_VISIBLE_DEVICES")
        record(**json.loads(json.dumps(cfg, default=str)), visible=visible)
        signal.signal(signal.SIGTERM, lambda *_: exit(print("asked to stop")))
        wait_if("wait")
        weights = {"trained": []}
        if cfg.resume_exp and cfg.epochs:
            (file,) = cfg.CHECKPOINTS_PATH.glob(f"{cfg.resume_prefix}*.pth")
            weights = load(file)
        for epoch in range(cfg.start_epoch, cfg.epochs):
            wait_if(f"wait-{epoch}")
            weights["trained"].append(epoch)
            for _ in range(cfg.get("saves", 1)):
                save(weights, cfg.CHECKPOINTS_PATH / "last_checkpoint.pth")
            if epoch % cfg.get("interval", 2) == 0:
                save(weights, cfg.CHECKPOINTS_PATH / f"{epoch:03d}.pth")
            if strikes(f"kill-{epoch}"):
                os.kill(os.getpid(), signal.SIGKILL)

    if __name__ == "__main__":
        raise SystemExit("not to be run")
"""


@pytest.fixture
def configs(lab):
    """Makes a project, and returns a function for the configs that `main` has been given."""
    install(lab)
    lab.write("models/iter_mask/hrnet.py", SCRIPT)
    lab.write("config.yml", "EXPS_PATH: ./experiments\nWORKERS: 2\nbatch_size: 3\nepochs: 0\n")
    lab.write("models/config.yml", "opt: {lr: 1, eps: 2}\nSUBCONFIGS: {hrnet: {opt: {lr: 5}}}")
    return lambda: read_lines(lab.folder / "calls.jsonl")


def test_the_function_gets_ritms_keys_and_flags_beat_files(lab, configs):
    lab.onward("run", TARGET).finish()
    lab.onward("run", "--workers", 0, TARGET, "--batch-size=8", "--exp-name", "wide").finish()
    plain, flagged = configs()
    folder = lab.folder / RUNS / "000"
    assert plain == plain | {
        "EXP_PATH": str(folder),
        "CHECKPOINTS_PATH": str(folder / "checkpoints"),
        "opt": {"lr": 5, "eps": 2},
        "workers": 2,
        "batch_size": 3,
        "exp_name": "",
        "weights": None,
        "resume_exp": None,
        "resume_prefix": "latest",
        "start_epoch": 0,
        "distributed": False,
        "local_rank": 0,
        "multi_gpu": False,
        "gpus": "0",
        "gpu_ids": [0],
        "ngpus": 1,
    }
    assert flagged["EXP_PATH"] == str(lab.folder / RUNS / "001_wide")
    assert [flagged[key] for key in ("workers", "WORKERS", "batch_size")] == [0, 0, 8]


def test_a_resume_keeps_the_flags_and_shows_what_has_changed(lab, configs):
    lab.write("start.pth", "")
    arm(lab, "wait")
    flags = ("--batch-size", 8, "--exp-name", "wide", "--weights", "start.pth")
    launched = lab.onward("run", TARGET, *flags)
    launched.wait_for_output("waiting")
    launched.process.send_signal(signal.SIGTERM)
    assert "asked to stop" in launched.finish(75)

    lab.write("models/iter_mask/hrnet.py", SCRIPT + "    # edited\n")
    lab.write("models/config.yml", "opt: {lr: 7}")
    output = lab.onward("resume", "wide", "--set", "opt.eps=4").finish()
    assert "opt.eps: 2 -> 4" in output
    assert "changed since the last launch: models/config.yml, models/iter_mask/hrnet.py" in output
    assert configs()[1] == configs()[0] | {"opt": {"lr": 5, "eps": 4}}
    assert configs()[1]["weights"].endswith("start.pth")

    run = lab.folder / RUNS / "000_wide"
    words = (*launched.process.args[:3], "resume", run, "--set", "opt.eps=5")
    assert lab.launch("env", "-C", "/", *words).finish().count("changed") == 1
    assert configs()[2] == configs()[1] | {"opt": {"lr": 5, "eps": 5}}


def test_a_launch_is_recorded_and_found_again(lab, configs):
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", "-C", lab.folder]
    for words in (["init", "-q"], ["add", "models"], ["commit", "-qm", "first"]):
        subprocess.run([*git, *words], check=True)
    lab.write("models/config.yml", "opt: {lr: 7}")
    lab.onward("run", TARGET, "--name", "wide_a", MY_TOKEN="hunter2hunter2").finish()
    lab.onward("run", TARGET, "--name", "wide_b").finish()

    run = lab.folder / RUNS / "000_wide_a"
    source = run / "source/launch-001"
    record = json.loads((source / "launch.json").read_text())
    assert record["command"][-3:] == [TARGET, "--name", "wide_a"]
    assert len(record["git"]["commit"]) == 40
    assert record["packages"]["click"] and record["hardware"]
    assert "+opt: {lr: 7}" in (source / "git.diff").read_text()
    assert "lr: 7" in (source / "config.yml").read_text()
    assert (source / "files/files.py").exists()
    assert not any(b"hunter2" in path.read_bytes() for path in run.rglob("*") if path.is_file())

    assert "000_wide_a\n  iter_mask/hr18/001_wide_b" in lab.onward("resume", "wide").finish(2)
    for spec in ("0", "latest"):
        lab.onward("resume", spec, "--set", "opt.lr=8").finish()
    assert [config["exp_name"] for config in configs()[2:]] == ["wide_a", "wide_b"]


def test_a_restart_goes_on_from_what_the_function_has_saved(lab, configs):
    lab.write("start.pth", "")
    arm(lab, "kill-1", "kill-3", "kill-5", "kill-7")
    lab.onward("run", TARGET, "--set", "epochs=9", "--weights", "start.pth").finish()
    assert [(config["resume_prefix"], config["start_epoch"]) for config in configs()] == [
        *(("latest", 0), *(("last_checkpoint", epoch) for epoch in (2, 4, 6, 8)))
    ]
    assert [bool(config["weights"]) for config in configs()] == [True, *[False] * 4]
    lab.onward("run", TARGET, "--weights", "0:epoch-4").finish()
    assert configs()[-1]["weights"] == str(lab.folder / RUNS / "000/checkpoints/004.pth")


def starts(configs):
    return [(config["resume_prefix"], config["start_epoch"]) for config in configs()]


def test_the_epoch_of_the_last_checkpoint_outlives_the_supervisor(lab, configs):
    run, words = lab.folder / RUNS / "000", ("--set", "epochs=9", "--set", "+interval=5")
    last = run / "checkpoints/last_checkpoint.pth"
    arm(lab, "kill-1", "kill-2", "kill-3", "wait-4", "wait-8")
    first = lab.onward("run", TARGET, *words, "--max-restarts", 1)
    first.wait_for_output("waiting at wait-4")
    first.end()
    second = lab.onward("resume")
    second.wait_until(lambda: events(run, "trained")[-1]["epoch"] == 8)
    second.wait_for_output("waiting at wait-8")
    second.end()
    truncate(last)
    lab.onward("resume").finish()
    counted = [("last_checkpoint", epoch) for epoch in (2, 3, 4, 4)]
    assert starts(configs) == [("latest", 0), *counted, ("005", 6)]
    assert load(last)["trained"] == list(range(9))


def test_a_finished_function_is_called_only_after_a_change(lab, configs):
    words = ("run", TARGET, "--dir", "run", "--set", "epochs=4")
    lab.onward(*words).finish()
    assert "nothing has changed" in lab.onward("resume", "run", "--time-limit", "1h").finish()
    lab.onward(*words).finish()
    assert len(configs()) == 1
    lab.write("models/iter_mask/hrnet.py", SCRIPT + "    # edited\n")
    lab.onward("resume", "run").finish()
    lab.onward(*words, "--", "--own").finish()
    lab.onward("resume", "run", "--set", "epochs=5").finish()
    assert starts(configs)[1:] == [("last_checkpoint", 4)] * 3
    assert load(lab.folder / "run/checkpoints/last_checkpoint.pth")["trained"] == list(range(5))


def test_a_count_that_a_numbered_file_contradicts_is_not_used(lab, configs):
    arm(lab, "kill-1")
    words = ("run", TARGET, "--dir", "run", "--set", "epochs=4", "--set", "+saves=2")
    assert "its epoch is not known" in lab.onward(*words).finish()
    lab.onward("resume", "run", "--set", "epochs=5").finish()
    assert starts(configs) == [("latest", 0), ("000", 1), ("002", 3)]
    (final,) = lab.folder.glob("run/checkpoints/last_checkpoint.pth.finished-*")
    assert load(final)["trained"] == list(range(4))


def test_resume_exp_takes_over_a_folder_that_ritm_made(lab, configs):
    for name in ("007_old/checkpoints/002", "007_old/checkpoints/004", "070/checkpoints/002"):
        save({"trained": []}, lab.folder / RUNS / f"{name}.pth")
    words = ("run", TARGET, "--set", "epochs=9", "--resume-exp")
    assert "007_old\n  070" in lab.onward(*words, "0").finish(2)
    assert "matches 2 files" in lab.onward(*words, 7, "--resume-prefix", "00").finish(2)
    arm(lab, "kill-6")
    lab.onward(*words, 7, "--resume-prefix", "002", "--start-epoch", 3).finish()
    assert [(config["resume_prefix"], config["start_epoch"]) for config in configs()] == [
        *(("002", 3), ("006", 7))
    ]
    assert {config["EXP_PATH"] for config in configs()} == {str(lab.folder / RUNS / "007_old")}


def test_a_temporary_script_is_moved_in_and_serves_the_restarts(lab, configs):
    temporary = lab.write("queued.py", SCRIPT.replace("cfg.val_batch_size", "cfg.from_copy"))
    arm(lab, "kill-0")
    lab.onward("run", TARGET, "--set", "epochs=1", "--temp-model-path", "queued.py").finish()
    lab.onward("resume", "--set", "epochs=2").finish()
    assert [config["from_copy"] for config in configs()] == [3, 3, 3]
    assert not temporary.exists()


def test_a_function_may_use_onwards_loop(lab):
    install(lab)
    lab.write(
        "train.py",
        """
        import os, signal
        import onward, torch
        from files import strikes

        def main(config):
            config.seen = True
            run = onward.start()
            assert run is onward.start() and run.config is config
            assert (config.EXP_PATH, config.device, config.lr) == (run.dir, run.device, 0.5)
            for step in run.steps(4):
                run.state["sum"] = run.state.get("sum", 0) + step
                if step == 2 and strikes("kill"):
                    os.kill(os.getpid(), signal.SIGKILL)
            print("sum", run.state["sum"])
        """,
    )
    arm(lab, "kill")
    words = ("run", "train.py:main", "--device", "cpu", "--set", "lr=0.5")
    assert "sum 6" in lab.onward(*words, EXPS_PATH="elsewhere").finish()
    assert [entry["warm"] for entry in events(lab.folder / "elsewhere/train/000", "attempt")] == [
        *(False, True)
    ]


def test_gpus_beat_ngpus_and_are_mapped_once(lab, configs, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    lab.onward("run", TARGET, "--ngpus", 3, "--gpus", "2,3", "--device", "cpu").finish()
    lab.onward("resume", "--set", "opt.lr=8").finish()
    assert sorted(config["local_rank"] for config in configs()) == [0, 0, 1, 1]
    expected = {"visible": "2,3", "gpus": "2,3", "ngpus": 2, "distributed": True, "multi_gpu": True}
    assert all(config == config | expected for config in configs())
    assert all(config["gpu_ids"] == [config["local_rank"]] for config in configs())
    lab.onward("run", TARGET, "--gpus", "2,3", "--nproc", 1, "--device", "cpu").finish()
    assert configs()[-1] == configs()[-1] | expected | {"gpu_ids": [0, 1], "distributed": False}


def test_ritms_flags_may_be_keys_in_its_files(lab, configs):
    lab.write("models/iter_mask/hrnet.yml", "ngpus: 2\nexp_name: filed")
    lab.onward("run", TARGET).finish()
    lab.onward("run", TARGET, "--ngpus", 1, "--exp-name", "typed").finish()
    found = [(config["exp_name"], config["ngpus"]) for config in configs()]
    assert found == [("filed", 2), ("filed", 2), ("typed", 1)]


def test_a_function_without_onwards_loop_is_given_its_process_group(lab):
    lab.write(
        "train.py",
        """
        import torch

        def main(config):
            total = torch.tensor(config.rank + 1, device=config.device)
            torch.distributed.all_reduce(total)
            assert torch.backends.cudnn.benchmark
            assert torch.multiprocessing.get_sharing_strategy() == "file_system"
            (config.VIS_PATH / f"{config.rank}-{total}").touch()
        """,
    )
    lab.onward("run", "train.py:main", "--ngpus", 2, "--device", "cpu").finish()
    assert sorted(path.name for path in lab.folder.glob("runs/train/000/vis/*")) == ["0-3", "1-3"]
