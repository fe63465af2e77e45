import json
import os
import subprocess
import sys

import pytest


@pytest.fixture
def onward_config(tmp_path):
    (tmp_path / "config.yml").write_bytes("lr: 0.1\nplace: café\n".encode())
    (tmp_path / "train.py").write_text("raise SystemExit('must not run')\n")
    (tmp_path / "train.yml").write_text("opt:\n  lr: ${lr}\n  steps:\n  - size: 1\n")

    def run(*arguments, **environment):
        return subprocess.run(
            [sys.executable, "-m", "onward", "config", *arguments],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            encoding="utf-8",
        )

    return run


def test_a_scripts_config_is_merged_in_any_locale(onward_config):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = onward_config("train.py", "--set", "lr=1e-4", "--json", **ascii_only)
    assert json.loads(result.stdout) == {
        "lr": 1e-4,
        "place": "café",
        "opt": {"lr": 1e-4, "steps": [{"size": 1}]},
    }
    assert onward_config(**ascii_only).stdout == "lr: 0.1\nplace: caf\\xe9\n"


def test_a_config_file_stands_alone_and_warnings_stay_off_stdout(onward_config, tmp_path):
    (tmp_path / "a.json").write_text('{"a": 1,\n"a": 2}')
    result = onward_config("a.json")
    assert (result.returncode, result.stdout) == (0, "a: 2\n")
    assert "a.json:2" in result.stderr and "a.json:1" in result.stderr


def test_explain_names_each_file_and_line(onward_config):
    assert onward_config("train.py", "--set", "lr=2", "--explain").stdout.splitlines() == [
        "lr: 2                # command line",
        'place: "café"        # config.yml:2',
        "opt.lr: 2            # train.yml:2, as ${lr}",
        "opt.steps.0.size: 1  # train.yml:4",
    ]
    rows = json.loads(onward_config("train.py", "--explain", "--json").stdout)
    assert rows["opt.lr"] == {"value": 0.1, "origin": "train.yml:2", "written": "${lr}"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tabs.yml"], "tabs.yml:2: the line is indented with a tab"),
        (["trian.py"], "Did you mean 'train.py'"),
        (["train.py", "--set", "plase=x"], "Did you mean 'place'"),
        (["train.py", "--set", "onward.sead=1"], "Did you mean 'seed'"),
    ],
)
def test_wrong_input_exits_2_with_one_line(onward_config, tmp_path, arguments, message):
    (tmp_path / "tabs.yml").write_text("a:\n\tb: 1\n")
    result = onward_config(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert message in line
