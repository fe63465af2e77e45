"""Scripts under the real `hydra.main`."""

import signal

import pytest

SCRIPT = """
    from pathlib import Path
    import hydra
    from training import train

    @hydra.main(config_path=".", config_name="config", version_base="1.3")
    def main(cfg):
        result = train(cfg.name, cfg.optimizer.lr, dir=cfg.dir)
        Path("result").write_text(repr(result))

    main()
"""
FILES = {
    "train.py": SCRIPT,
    "config.yaml": """
        defaults: [optimizer: slow, _self_]
        name: a
        dir: null
        hydra:
          job: {chdir: true}
          run: {dir: "outputs/${now:%H-%M-%S-%f}"}
          sweep: {dir: "outputs/${now:%H-%M-%S-%f}"}
    """,
    "optimizer/slow.yaml": "lr: 0.01",
    "optimizer/fast.yaml": "lr: 0.1",
}


def results(project):
    (output,) = (project.folder / "outputs").iterdir()
    return [file.read_text() for file in sorted(output.rglob("result"))]


@pytest.mark.slow
def test_a_multirun_goes_on_in_its_first_output_folder(project):
    words = ["--multirun", "name=a,b", "optimizer=slow,fast"]
    calm, hit = project("calm", FILES), project("hit", FILES)
    calm.python(*words)
    assert calm.runs == [("finished", 12)] * 4

    hit.place("kill-a-7", "raise-a-9", "kill-b-2", "stop-b-5")
    output = hit.onward("run", "train.py", *words, code=75)
    assert "restart at step 2" in output
    hit.onward("resume", "2")
    assert results(hit) == results(calm) and len(set(results(hit))) == 2
    assert hit.runs == [("finished", 12)] * 4


@pytest.mark.slow
def test_a_lone_job_begun_by_python_is_resumed_and_its_exception_is_seen(project):
    job = project("job", FILES)
    job.place("kill-a-3", "raise-a-6")
    job.python("optimizer=fast", code=-signal.SIGKILL)
    output = job.onward("resume")
    assert "going on from step 3" in output
    assert "restart at step 6: OSError: a passing fault" in output
    assert len(results(job)) == 1 and job.runs == [("finished", 12)]


def test_a_saved_job_is_not_handed_to_other_overrides(project):
    job = project("job", FILES)
    job.python("-m", "dir=out", "optimizer.lr=0.1")
    output = job.python("-m", "dir=out", "optimizer.lr=0.2")
    assert "holds the job with dir=out optimizer.lr=0.1, so the job with" in output
    assert len({file.read_text() for file in job.folder.rglob("result")}) == 2

    job.python("-m", "+api_key=hunter2hunter2", "dir=keyed")
    assert "hunter2" not in (job.folder / "keyed/sweep.json").read_text()

    job.python("dir=lone")
    assert "launch: optimizer.lr: '0.01' -> '0.1'" in job.python("dir=lone", "optimizer=fast")
