import copy
import json
import pickle
from collections import Counter
from pathlib import Path

import pytest

from onward.config.tree import ABSENT, Config, changes


def test_keys_are_attributes_at_any_depth():
    config = Config({"model": {"layers": [{"size": 3}]}})
    config.model.layers[0].size += 1
    config.extra = {"inner": {"a": 1}}
    config.update(more={"b": 2})
    config.setdefault("last", {"c": 3}).c += 1
    config |= {"joined": {"d": 5}}
    del config.more

    assert config["model"]["layers"][0]["size"] == 4
    assert (config.extra.inner.a, config.last.c, config.joined.d) == (1, 4, 5)
    assert "more" not in config


def test_other_values_are_kept_as_they_are():
    path, counts = Path("runs"), Counter("aab")
    config = Config({"path": path, "counts": counts})
    assert config.path is path
    assert config.to_dict()["counts"] is counts


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, Config.copy, Config])
def test_a_copy_is_a_config_of_its_own(clone):
    config = Config({"a": 1, "b": {"c": 2}})
    other = clone(config)
    other.a = 5
    assert (config.a, other.a, other.b.c) == (1, 5, 2)


def test_keys_named_like_methods_break_nothing():
    tree = {"items": [1], "keys": {"values": 2}, "update": 3, "to_dict": 4, "self": 5}
    config = Config(tree)

    assert config["keys"]["values"] == 2
    assert json.loads(json.dumps(config)) == tree
    assert pickle.loads(pickle.dumps(config)) == copy.deepcopy(config) == {**config} == tree
    with pytest.raises(AttributeError, match=r"config\['items'\]"):
        config.items = 3


def test_to_dict_is_plain_and_detached():
    config = Config({"a": [{"b": 1}]})
    tree = config.to_dict()
    tree["a"][0]["b"] = 2
    assert type(tree) is type(tree["a"][0]) is dict
    assert config.a[0].b == 1


def test_a_missing_key_suggests_the_nearest():
    config = Config({"batch_size": 4, 7: "seven"})
    with pytest.raises(AttributeError, match="Did you mean 'batch_size'"):
        _ = config.batchsize
    with pytest.raises(KeyError, match="Did you mean 'batch_size'"):
        config["batchsize"]
    assert config.get("batchsize", 1) == 1


def test_changes_lists_what_differs():
    old = {"a": {"b": 1, "nan": float("nan")}, "gone": None, "flag": 1, "steps": [{"n": 1}]}
    new = {"a": {"b": 2, "nan": float("nan")}, "new": [1], "flag": True, "steps": [{"n": 2}]}
    assert changes(old, Config(new)) == [
        ("a.b", 1, 2),
        ("gone", None, ABSENT),
        ("flag", 1, True),
        ("steps.0.n", 1, 2),
        ("new", ABSENT, [1]),
    ]
