"""What `onward run` does to a script before its trainer is called, and when it does nothing."""

import ast
import json
import textwrap

import pytest

from onward.adapters.launch import mark_ends_of_imports
from onward.errors import UsageError
from onward.protocol.target import calls_fit

# It shows what the adapters would see, and needs no library to import.
TELLS = """
import sys
print("adapters:", "onward.adapters.launch" in sys.modules)
"""


@pytest.mark.parametrize(
    ("script", "lines"),
    [
        ("import a\nimport b\nx = a.f()\nb.g()", [3]),
        ("import os\nos.environ.setdefault('A', '1')\nimport a\ndef f(): a.g()\nf()", [5]),
        ("import a\na.use('x')\ntry:\n  import b\nexcept ImportError:\n  pass\nb.f()", [2, 7]),
        ("import a\nclass A(a.B()): pass\nif __name__ == '__main__':\n  A()", [3]),
        ("import a\nX = 1", []),
    ],
)
def test_the_template_is_offered_where_imports_give_way_to_work(script, lines):
    tree = ast.parse(script)
    mark_ends_of_imports(tree)
    assert [each.lineno for each in tree.body if "after_imports" in ast.unparse(each)] == lines
    compile(tree, "train.py", "exec")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("model.fit(x, y)", True),
        ("t = SFTTrainer(model)\nt.train()", True),
        ("LightningCLI(Model, Data)", True),
        ("model.train()", False),
    ],
)
def test_a_fit_is_guessed_from_the_text(tmp_path, text, expected):
    (tmp_path / "train.py").write_text(textwrap.dedent(text))
    assert calls_fit(tmp_path / "train.py") is expected


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ((), True),
        (("--adapter", "off"), False),
        (("--checkpoints", "out/*.pt"), False),
        (("--", "python"), False),
    ],
)
def test_only_a_script_with_no_other_arrangement_is_adapted(lab, words, expected):
    lab.write("train.py", TELLS)
    assert f"adapters: {expected}" in lab.onward("run", *words, "train.py").finish()


def test_a_run_that_was_begun_with_no_adapters_goes_on_without(lab):
    lab.write("train.py", TELLS)
    lab.onward("run", "--dir", "run", "train.py").finish()
    journal = lab.folder / "run/journal.jsonl"
    entries = [json.loads(line) for line in journal.read_text().splitlines()]
    del entries[0]["format"]
    journal.write_text("".join(json.dumps(entry) + "\n" for entry in entries))

    assert "adapters: False" in lab.onward("run", "--dir", "run", "train.py").finish()


def test_attach_names_what_it_takes(start):
    with pytest.raises(UsageError, match="given a dict; expected a Transformers or Lightning"):
        start().attach({})
