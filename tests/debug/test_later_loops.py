import types

import pytest

from onward.debug.later_loops import may_loop_again

LOOP = "for epoch in run.epochs(9):  # here\n    pass\n"
FUNCTION = "def fit():\n    for epoch in run.epochs(9):\n        pass\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (f"{LOOP}model.train()\nwrite_out(model)", False),
        (f"{LOOP}for step in run.steps(3):\n    pass", True),
        (f"{FUNCTION}def tune():\n    fit()\n{LOOP}tune()", True),
        (f"{FUNCTION}for fold in range(3):\n    fit()  # here", True),
        (f"{FUNCTION}scores = [fit() for fold in range(3)]  # here", True),
        (f"{FUNCTION}if quick:\n    fit()  # here\nelse:\n    fit()", False),
        ("trainer.train(3)  # here\ntrainer.train(6)", True),
    ],
)
def test_whether_a_loop_may_follow(tmp_path, source, expected):
    (script := tmp_path / "train.py").write_text(source)
    line = source[: source.index("# here")].count("\n") + 1
    code = types.SimpleNamespace(co_filename=str(script))

    assert may_loop_again([types.SimpleNamespace(f_code=code, f_lineno=line)]) is expected
