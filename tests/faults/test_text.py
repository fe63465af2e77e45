"""A user's control characters stay text in all that Onward prints."""

import json
import re

import pytest
from click.testing import CliRunner

from onward.cli.main import onward

WILD = "\x1b[2J\x1b]0;title\x07\x9b1m\x08\u202e"
SCRIPT = f"""
    import onward
    run = onward.start()
    for step in run.steps(3):
        run.log(**{{"metric" + {WILD!r}: 1.0}})
        if step == 1:
            run.save()
        if step == 2:
            raise ValueError("bad " + {WILD!r})
"""


def raw_in(text):
    return re.findall(r".{0,60}[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e].{0,20}", text)


@pytest.mark.slow
def test_in_an_exception_a_name_a_metric_and_a_config(lab, monkeypatch):
    lab.write("config.yml", json.dumps({f"key{WILD}": WILD}))
    options = ["--dir", f"runs/train/000_{WILD}", "--max-restarts", "1"]
    output = lab.onward("run", *options, lab.write("train.py", SCRIPT)).finish(1)
    assert "restart at step 2: ValueError: bad \\x1b[2J" in output
    assert not raw_in(output)
    for words in (["run", f"no{WILD}.py"], ["show", "a", WILD], ["run", "--set", WILD + "=1", "x"]):
        assert not raw_in(lab.onward(*words).finish(2))

    monkeypatch.chdir(lab.folder)
    for line in ("ls", "show --all", "logs", "verify", "diff 0 0", "config", "config --explain"):
        result = CliRunner().invoke(onward, line, env={"NO_COLOR": "1"}, color=True)
        assert result.exit_code == 0 and result.output, line
        assert not raw_in(result.output), line
