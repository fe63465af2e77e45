import json
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from onward.cli.config import command
from onward.config.layers import dump, load_files, load_layers, load_saved, resolve
from onward.errors import UsageError


def read(name, *overrides):
    return load_files([Path(name)], overrides).tree


@pytest.mark.parametrize(
    "line",
    [
        "_BASE_: ../base/a.yaml",
        "_base_: [../base/a.yaml]",
        "_base_: ('../base/a.yaml',)",
        "BASE: ['../base/a.yaml']",
        "__include__: [../base/a.yaml]",
        "_BASE_CONFIG_: base/a.yaml",
    ],
)
def test_parents_are_merged_under_a_file_and_explained(write, caplog, line):
    write("base/root.toml", "[solver]\nlr = 0.02\nwarm = 5\n")
    write("base/a.yaml", "_base_: root.toml\nsolver: {steps: [1], warm: 6}\nsize: (3, (4, 'x'))\n")
    write("nets/b.yaml", f"{line}\nsolver:\n  steps: (10, 20)\nnote: '(1, 2)'\n")
    shown = CliRunner().invoke(command, ["nets/b.yaml", "--explain", "--json"]).stdout
    assert {key: tuple(row.values()) for key, row in json.loads(shown).items()} == {
        "solver.lr": (0.02, "base/root.toml:2"),
        "solver.warm": (6, "base/a.yaml:2"),
        "solver.steps": ([10, 20], "nets/b.yaml:3"),
        "size": ([3, [4, "x"]], "base/a.yaml:3"),
        "note": ("(1, 2)", "nets/b.yaml:4"),
    }
    assert not caplog.messages


def test_later_parents_win_and_a_sections_own_beat_the_files(write):
    write("root.yml", "a: root\nb: root\ndata: {x: root, y: root}\n")
    write("left.yml", "_base_: root.yml\na: left\nc: left\n")
    write("right.json", '{"_base_": "root.yml", "b": "right"}')
    write("set.yml", "x: set\nz: set\n")
    write("all.yml", "_base_: [left.yml, right.json]\ndata: {_base_: set.yml, z: own}\n")
    write("train.yml", "_base_: all.yml\nmore: [{_base_: set.yml}]\n")
    merged = load_layers(write("train.py", ""), overrides=["c=flag"])
    assert merged.tree == {
        "a": "root",
        "b": "right",
        "c": "flag",
        "data": {"x": "set", "y": "root", "z": "own"},
        "more": [{"x": "set", "z": "set"}],
    }
    assert (merged.origins["data", "x"], merged.origins["more", 0, "z"]) == (
        "set.yml:1",
        "set.yml:2",
    )


@pytest.mark.parametrize("mark", ["_delete_: true", "_inherited_: false"])
def test_a_section_may_start_afresh(write, mark):
    write("a.yml", "opt: {type: SGD, momentum: 0.9}\nn: 1\n")
    write("b.yml", f"_base_: a.yml\nopt: {{{mark}, type: Adam}}\n")
    assert read("b.yml") == {"opt": {"type": "Adam"}, "n": 1}


@pytest.mark.parametrize(
    ("parent", "message"),
    [
        ("_base_: ../a.yml", r"sub/b.yml:1: _base_ .*cycle.*: a.yml -> sub/b.yml -> a.yml"),
        ("x: {_BASE_: b.yml}", "sub/b.yml -> sub/b.yml"),
        ("\n_base_: b.yaml", "sub/b.yml:2: _base_ names sub/b.yaml: .*Did you mean 'b.yml'"),
        ("_base_: ../net.py", "net.py: .*never code"),
        ("a: !Decay {}", "sub/b.yml:1: found the tag"),
    ],
)
def test_a_parent_that_cannot_be_read_is_an_error(write, parent, message):
    write("a.yml", "_base_: sub/b.yml")
    write("sub/b.yml", parent)
    write("net.py", "")
    with pytest.raises(UsageError, match=message):
        read("a.yml")


def test_parents_cannot_grow_without_bound(write):
    write("0.yml", f"x: {[0] * 500}")
    for n in range(30):
        write(f"{n + 1}.yml", f"a: {{_base_: {n}.yml}}\nb: {{_base_: {n}.yml}}\n")
    with pytest.raises(UsageError, match="100,000 values"):
        read("30.yml")


@pytest.mark.parametrize(
    ("line", "is_named"),
    [
        ("extends: a", True),
        ("inherit_from: configs/other.yaml", True),
        ("base_config: [a.yml]", True),
        ("includes: [a.yml]", True),
        ("inheritsFrom: a.yml", True),
        ("defaults: [adam, sgd]", True),
        ("base: 10", False),
        ("BASE: resnet", False),
        ("_base_: {lr: 1}", False),
        ("defaults: {lr: 1}", False),
        ("database: a.yml", False),
    ],
)
def test_other_keys_stay_values_and_are_named_if_they_may_mean_a_parent(
    write, caplog, line, is_named
):
    write("a.yml", "lr: 1")
    assert list(read(write("b.yml", line))) == [line.partition(":")[0]]
    assert [" is not followed" in message for message in caplog.messages] == [True][:is_named]


def test_outside_a_family_a_tuple_is_a_list_under_capitals_or_in_place_of_one(write):
    write("a.yml", "size: (1, 2)\nSTEPS: (1,)\nNOTE: (see below)\nbetas: [0]\n")
    expected = {"size": "(1, 2)", "STEPS": [1], "NOTE": "(see below)", "betas": [0.5, 1]}
    assert read("a.yml", "betas=(0.5,1)") == expected


def test_a_saved_config_means_what_it_did(write, caplog):
    saved = write("run/config.yml", "_BASE_: a.yml\nSTEPS: (1, 2)\ndefaults: [_self_]\n")
    assert load_saved(saved).tree == {"_BASE_": "a.yml", "STEPS": "(1, 2)", "defaults": ["_self_"]}
    write("a.yml", "lr: 1")
    assert load_saved(saved, [write("b.yml", "_base_: a.yml")]).tree["lr"] == 1
    assert not caplog.messages


@pytest.fixture
def hydra_project(write):
    write("conf/model/small.yaml", "width: 1\nout: ${hydra:runtime.output_dir}/m\n")
    write("conf/model/large.yaml", "defaults: [small]\nwidth: 2\n")
    write("conf/trial/fast.yaml", "# @package _global_\ndefaults: [override /model: large]\nlr: 9")
    own = "hydra: {run: {dir: '${root}/${hydra.job.name}-${now:%Y}'}}"
    return f"defaults:\n  - _self_\n  - model: small\nlr: 1\nroot: /r\n{own}\n"


@pytest.mark.parametrize("name", ["conf/main.yaml", "conf/main.yml"])
def test_hydra_composes_a_defaults_list(write, hydra_project, name):
    write(name, hydra_project)
    assert read(name)["model"]["width"] == 1
    merged = load_files([Path(name)], ["+trial=fast", "root=/s"])
    assert (merged.origins["model", "width"], merged.origins["lr",]) == (
        "conf/model/large.yaml:2",
        "conf/trial/fast.yaml:3",
    )
    config = resolve(load_saved(write("saved.yml", dump(merged.tree))).tree)
    assert config.model.pop("out").startswith("/s/main-2")
    assert config == {"lr": 9, "root": "/s", "model": {"width": 2}}


def test_what_hydra_refuses_is_an_error(write, hydra_project):
    write("conf/main.yaml", hydra_project)
    with pytest.raises(UsageError, match=r"main.yaml:1: Hydra .*'model/huge'.*large small"):
        read("conf/main.yaml", "model=huge")
    write("a.yaml", "defaults: [b]")
    write("b.yaml", "defaults: [a]")
    with pytest.raises(UsageError, match=r"a\.yaml:1: .*cycle"):
        read("a.yaml")


def test_a_scripts_own_hydra_is_left_as_it_was(write, hydra_project, tmp_path):
    import hydra

    write("own/mine.yaml", "x: 1")
    with hydra.initialize_config_dir(str(tmp_path / "own"), version_base="1.2"):
        assert read(write("conf/main.yaml", hydra_project))["model"]["width"] == 1
        assert (hydra.compose("mine").x, str(hydra.version.getbase())) == (1, "1.2")


def test_without_hydra_the_list_is_said_not_to_be_followed(
    write, hydra_project, monkeypatch, caplog
):
    monkeypatch.setitem(sys.modules, "hydra", None)
    assert "model" not in read(write("conf/main.yaml", hydra_project))
    (warning,) = caplog.messages
    assert "main.yaml:1: the defaults list is not followed, since Hydra is not installed" in warning
