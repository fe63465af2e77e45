import numpy
from hypothesis import given
from hypothesis import strategies as st

from onward.report.curves import Curve, read_curves


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=300),
    st.integers(4, 40),
)
def test_thinning_keeps_real_points_with_both_ends_and_both_extremes(values, most):
    curve = Curve(numpy.arange(len(values)), numpy.array(values), numpy.array([]))
    thin = curve.extremes(most)
    assert len(thin.steps) <= most
    assert thin.values.tolist() == [values[step] for step in thin.steps]
    assert (thin.steps[0], thin.steps[-1]) == (0, len(values) - 1)
    assert (thin.values.min(), thin.values.max()) == (min(values), max(values))


def test_only_numbers_on_whole_lines_count(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(
        b'{"step": 0, "a": "text", "iou": [0.5, 1], "train/loss": 2}\n'
        b'\xff\x00\n{"step": "x", "train/loss": 9}\n{"step": 1, "train/loss": null}\n'
        b'{"step": 2, "train/loss": 1.5}\n{"step": 3, "train/loss": 1}'
    )
    curves = read_curves(path)
    assert list(curves) == ["train/loss", "iou_0", "iou_1"]
    assert curves["train/loss"].values.tolist() == [2, 1.5]
    assert curves["train/loss"].nonfinite_steps.tolist() == [1]
