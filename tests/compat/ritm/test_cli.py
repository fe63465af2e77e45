"""RITM's flags and defaults in the commands that launch nothing."""

import json
import shlex

import pytest
from click.testing import CliRunner

from onward.cli import config, submit
from onward.errors import UsageError
from tests.cli.test_submit import launch_of


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text("def main(config): pass\nmain({})\n")
    (tmp_path / "config.yml").write_text("lr: 0.1\n")
    monkeypatch.chdir(tmp_path)


def output_of(command, *words):
    return CliRunner().invoke(command, words, catch_exceptions=False).stdout


def test_a_functions_config_has_ritms_defaults():
    found = json.loads(output_of(config.command, "train.py:main", "--set", "lr=1e-4", "--json"))
    assert found == {"workers": 4, "batch_size": -1, "lr": 1e-4}


def test_a_submitted_job_keeps_ritms_flags(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1.0)  # A function's command says when it was typed.
    typed = shlex.split("train.py:main --batch-size -1 --exp-name wide -- --own")
    script = output_of(submit.command, "--dry-run", "--mem", "4G", *typed)
    words = shlex.split(script.partition("\nsrun ")[2])
    assert launch_of(words[words.index("run") + 1 :]) == launch_of(typed)


def test_ritms_flags_are_refused_for_a_script():
    with pytest.raises(UsageError, match=r"--workers is for SCRIPT\.py:FUNCTION"):
        launch_of(["--workers", "0", "train.py"])
