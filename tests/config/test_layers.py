import subprocess
import sys
from pathlib import Path

import pytest

from onward.config.layers import dump, load_config, load_layers, load_saved, resolve
from onward.errors import UsageError


def test_each_layer_beats_the_one_before_key_by_key(write):
    def sets(first, value):
        return "{" + ", ".join(f"{key}: {value}" for key in "abcdefgh"[first:]) + "}"

    script = write("models/fam/net.py", "")
    blocks = f"SUBCONFIGS:\n  net:\n    s: {sets(2, 'block')}\n  other: {{s: 0}}"
    write("config.yml", f"s: {sets(1, 'top')}\n{blocks}")
    write("models/config.yml", f"s: {sets(3, 'middle')}")
    write("models/fam/config.yml", f"s: {sets(4, 'near')}\nSUBCONFIGS:")
    write("models/fam/net.yml", f"s: {sets(5, 'own')}")
    write("extra.yml", f"s: {sets(6, 'given')}")

    defaults = {"s": dict.fromkeys("abcdefgh", "default")}
    merged = load_layers(script, [Path("extra.yml")], ["s.h=flag"], defaults=defaults)

    assert list(merged.tree) == ["s"]
    assert [(value, merged.origins["s", key]) for key, value in merged.tree["s"].items()] == [
        ("default", "default"),
        ("top", "config.yml:1"),
        ("block", "config.yml:4"),
        ("middle", "models/config.yml:1"),
        ("near", "models/fam/config.yml:1"),
        ("own", "models/fam/net.yml:1"),
        ("given", "extra.yml:1"),
        ("flag", "command line"),
    ]


def test_the_search_never_climbs_out_of_the_project(write, monkeypatch):
    write("config.yml", "above: 1")
    project = write("project/config.yml", "project: 1").parent
    write("library/config.yml", "between: 1")
    write("library/nets/config.yml", "beside: 1")
    monkeypatch.chdir(project)
    assert load_config(Path("train.py")) == {"project": 1}
    assert load_config(Path("../library/nets/a.py")) == {"project": 1, "beside": 1}


def test_subconfigs_must_hold_sections(write):
    write("config.yml", "SUBCONFIGS:\n  net: 3\n")
    with pytest.raises(UsageError, match=r"config.yml:2: net is 3"):
        load_config(Path("net.py"))


@pytest.mark.parametrize("word", ["no", "off", "No", "OFF"])
def test_no_is_text_for_a_text_option_and_false_for_a_switch(write, caplog, word):
    defaults = {"language": "en", "augment": True}
    file = write("a.yml", f"language: {word}\naugment: {word}\n")
    overrides = [f"language={word}", f"augment={word}"]
    for config in (
        load_config(None, [file], defaults=defaults),
        load_config(None, overrides=overrides, defaults=defaults),
    ):
        assert config == {"language": word, "augment": False}
        assert type(config.language) is str
    assert not caplog.messages


def test_a_word_that_replaces_nothing_is_never_truthy_by_accident(write, caplog):
    write(
        "config.yml",
        "augment: no\nname: no\nlanguages: [en, no]\nquoted: 'no'\n"
        "onward: {deterministic: off, hang_timeout: off}\n",
    )
    assert load_config(None) == {
        "augment": False,
        "name": "no",
        "languages": ["en", "no"],
        "quoted": "no",
        "onward": {"deterministic": False, "hang_timeout": "off"},
    }
    (warning,) = caplog.messages
    assert warning.startswith("config.yml:1: augment is read as false.")


def test_padded_digits_are_a_number_only_unquoted_and_in_place_of_one(write):
    defaults = {"epochs": 1, "split": 1, "id": "a"}
    config = load_config(None, (), ["epochs=010", "split='08'", "id=010"], defaults=defaults)
    assert config == {"epochs": 10, "split": "08", "id": "010"}


def test_references_see_overrides_also_on_a_resume(write):
    write("config.yml", "lr: 0.1\nopt:\n  lr: ${lr}\n  tag: lr-${.lr}\nraw: \\${lr}\n")
    saved = write("run/config.yml", dump(load_layers(None, overrides=["lr=0.2"]).tree))
    write("config.yml", "lr: 9\nlater: 1")

    assert resolve(load_saved(saved).tree).opt.lr == 0.2
    resumed = resolve(load_saved(saved, [write("more.yml", "n: 1")], ["lr=0.3"]).tree)
    assert resumed == {"lr": 0.3, "opt": {"lr": 0.3, "tag": "lr-0.3"}, "raw": "${lr}", "n": 1}


def test_references_leave_other_values_alone(write):
    defaults = {"path": Path("a"), "n": "1e-4", "q": "???", "t": {0: "a"}, "same": "${t}"}
    assert load_config(None, defaults=defaults) == defaults | {"same": {0: "a"}}


def test_what_is_saved_holds_no_value_from_the_environment(write, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "made-up-value")
    write("config.yml", "token: ${oc.env:SERVICE_TOKEN}\n")
    assert load_config(None).token == "made-up-value"
    assert dump(load_layers(None).tree) == "token: ${oc.env:SERVICE_TOKEN}\n"


DOUBLING = "a0: x\n" + "".join(f"a{n + 1}: ${{a{n}}}${{a{n}}}\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rate: 1\nopt:\n- lr: ${rat}\n", r"config.yml:3: opt.0.lr .*Did you mean 'rate'"),
        ("a: ${oc.env:NOT_SET_ANYWHERE}\n", "config.yml:1: a .*NOT_SET_ANYWHERE"),
        ("a: ${b\n", "config.yml:1: a has a reference"),
        ("a: ${b}\nb: ${a}\n", "a -> b -> a"),
        ("a:\n  b: ${a}\n", "a -> a.b -> a"),
        pytest.param(DOUBLING, r"config.yml:\d+: .*limit", id="doubling"),
    ],
)
def test_a_bad_reference_is_refused_with_its_line(write, text, message):
    write("config.yml", text)
    with pytest.raises(UsageError, match=message):
        load_config(None)


@pytest.mark.parametrize(
    ("file", "text", "override", "warning"),
    [
        ("", "", "lr=1", None),
        ("", "", "+lrr=1", None),
        ("", "", "lrr=1", "Did you mean 'lr'"),
        ("config.yaml", "lr: 1", "lr=1", "Name it config.yml"),
        ("train.json", "{}", "lr=1", "Name it train.yml"),
        ("config.yml", "a: true", "a=flase", "true or false"),
        ("config.yml", "a: [1, 2]", "a=3,4", "a list as [1,2]"),
        ("config.yml", "a: 0.1", "a=0,01", "a number"),
        ("config.yml", "a: 0.1", "+a=auto", None),
        ("config.yml", "opt:\n  lr:0.1", "+a=1", "config.yml:2: 'lr:0.1' is read as text"),
        ("config.yml", "opt:\n  lr = 1\n  wd = 2", "+a=1", "config.yml:2"),
        ("config.yml", "opt: {lr:0.1}", "+a=1", "config.yml:1"),
        ("config.yml", "a: cuda:0\nb:\n  https://x\nc:\nd:\n  'lr:1'", "a=cpu", None),
    ],
)
def test_what_would_be_misread_in_silence_is_named(write, caplog, file, text, override, warning):
    script = write("train.py", "import onward\nonward.start().config.get('lr', 0.1)")
    write(file or "notes.txt", text)
    load_config(script, overrides=[override])
    assert len(caplog.messages) == bool(warning) and (warning or "") in caplog.text


def test_a_launch_without_a_config_imports_no_parser(tmp_path):
    code = (
        "import sys; from onward.config.layers import load_config;"
        "load_config(None, overrides=['lr=0.1']);"
        "print({'yaml', 'omegaconf', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"set()\n"
