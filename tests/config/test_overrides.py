import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onward.config.layers import load_config
from onward.config.overrides import Override, parse_override
from onward.errors import UsageError

DEFAULTS = {
    "optimizer": {"lr": 0.1, "betas": [0.9, 0.99]},
    "steps": [{"type": "Crop", "args": {}}],
    "labels": {0: "wall"},
    "val.loss": 1,
    "ckpt": None,
}


@pytest.fixture
def apply(write):
    return lambda *overrides, defaults=DEFAULTS: load_config(
        None, overrides=overrides, defaults=defaults
    )


def test_overrides_reach_sections_lists_and_odd_keys(apply):
    config = apply(
        "optimizer={lr: 1e-3}",
        "optimizer.betas[1]=0.5",
        "steps.0.args.size=4",
        "steps.0.args.pad=1",
        "labels.0=floor",
        "+labels.1=door",
        "val.loss=2",
        "ckpt.path=a.pth",
    )
    assert config == {
        "optimizer": {"lr": 1e-3, "betas": [0.9, 0.5]},
        "steps": [{"type": "Crop", "args": {"size": 4, "pad": 1}}],
        "labels": {0: "floor", 1: "door"},
        "val.loss": 2,
        "ckpt": {"path": "a.pth"},
    }
    assert DEFAULTS["optimizer"] == {"lr": 0.1, "betas": [0.9, 0.99]}


@pytest.mark.parametrize("text", ["*.ply", "#3", "a: b", "a=b", "it's", "C:\\data", "1,2", ""])
def test_text_needs_no_quotes(apply, text):
    assert apply(f"ckpt={text}").ckpt == text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimiser.lr=1", r"Did you mean 'optimizer.lr'\? .*\+optimiser.lr=VALUE"),
        ("lr=1", "Did you mean 'optimizer.lr'"),
        ("optimizer={lrr: 1}", "Did you mean 'optimizer.lr'"),
        ("qqq=1", "It has optimizer, steps"),
        ("optimizer=adam", r"is a section.*\(lr, betas\)"),
        ("+optimizer.lr.max=1", "optimizer.lr is 0.1, not a section"),
        ("+optimizer.betas.2=1", "a list of 2"),
        ("optimizer.lr", "not KEY=VALUE"),
        ("a..b=1", "not KEY=VALUE"),
        ("ckpt=[1,", "override of ckpt: not valid YAML"),
        ("+" + "a." * 70 + "a=1", "64 levels"),
    ],
)
def test_a_wrong_override_is_refused(apply, override, message):
    with pytest.raises(UsageError, match=message):
        apply(override)


def test_a_plus_adds_a_key_or_replaces_a_section(apply):
    config = apply("+data.crop=3", "+optimizer=adam", "labels=null")
    assert (config.data.crop, config.optimizer, config.labels) == (3, "adam", None)


@pytest.mark.parametrize("defaults", [{}, {"onward": {"seed": 1}, "EXPS_PATH": "out"}])
def test_any_key_goes_where_there_are_none_to_misspell(apply, defaults):
    config = apply("lr=0.01", "model.depth=2", defaults=defaults)
    assert (config.lr, config.model.depth) == (0.01, 2)


def test_onwards_own_keys_need_no_plus(apply):
    config = apply("onward.seed=3", "EXPS_PATH=out")
    assert (config.onward.seed, config.EXPS_PATH) == (3, "out")


NAMES = st.lists(st.text("ab_1", min_size=1, max_size=4), min_size=1, max_size=4)
TEXTS = st.text(st.characters(max_codepoint=0xD7FF), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
)


@given(NAMES, VALUES, st.booleans())
def test_any_value_can_be_written_as_json(names, value, adds):
    text = f"{'+' * adds}{'.'.join(names)}={json.dumps(value)}"
    assert repr(parse_override(text)) == repr(Override(tuple(names), value, adds))


@given(st.text("[]{}'\"!&*:,#%|>-?=.+ \\\t\n\x00\udc80a1e", max_size=12))
def test_any_text_is_either_read_or_explained(text):
    try:
        assert parse_override(f"key={text}").names == ("key",)
    except UsageError as error:
        assert str(error).startswith("The override of key: ")
