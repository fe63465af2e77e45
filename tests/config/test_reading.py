import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from onward.config.layers import dump, load_config, load_saved
from onward.errors import UsageError

REAL_CONFIGS = Path(__file__).parents[3] / "shared" / "configs"

CLEAN = "name: café\nmodel:\n  sizes:\n    - 1\n    - 2\n  lr: 0.5\n"
VALUES = {"name": "café", "model": {"sizes": [1, 2], "lr": 0.5}}


def read(path):
    return load_saved(path).tree


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 1e-4),
        ("1.0e4", 1e4),
        ('"1e-4"', "1e-4"),
        ("'08'", "08"),
        ("1.2.3", "1.2.3"),
        ("-1", -1),
        ("null", None),
        ("[1,2]", [1, 2]),
        ("010", "010"),
        ("1:30", "1:30"),
        ("2024-01-05", "2024-01-05"),
        ("2024_01_05", "2024_01_05"),
        ("100_000", 100_000),
        ("0x10", 16),
        ("-.inf", float("-inf")),
        ("True", True),
        ("None", "None"),
    ],
)
def test_a_value_means_the_same_in_a_file_an_override_and_a_saved_config(write, text, value):
    in_file = load_config(None, [write("a.yml", f"key: {text}\n")])
    in_override = load_config(None, overrides=[f"key={text}"])
    saved = read(write("saved.yml", dump(in_file)))
    assert repr(in_file) == repr(in_override) == repr(saved) == repr({"key": value})


@pytest.mark.parametrize(("name", "text"), [("a.yml", CLEAN), ("a.json", None)])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", " \t\n\t\n"),
        lambda text: text.replace("  ", "\xa0\xa0"),
        lambda text: f"```yaml\n{text}\n```\n",
    ],
)
def test_a_file_as_editors_save_it(write, name, text, save):
    text = text or json.dumps(VALUES, indent=2, ensure_ascii=False)
    assert read(write(name, save(text))) == VALUES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("value", ["${a}/${b}", "µm²", "±÷°é"])
def test_a_short_file_full_of_symbols_keeps_its_encoding(write, encoding, value):
    assert read(write("a.yml", f"d: {value}\n\n".encode(encoding))) == {"d": value}


def test_an_alias_means_the_latest_anchor_of_its_name(write):
    assert read(write("a.yml", "a: &x 1\nb: &x 2\nc: *x\n"))["c"] == 2


def test_no_break_spaces_are_spaces_except_inside_a_value(write):
    assert read(write("a.yml", "a:\xa01\nb:\n-\xa0x\xa0y\n")) == {"a": 1, "b": ["x\xa0y"]}


@pytest.mark.parametrize("name", ["a.yml", "a.json"])
@pytest.mark.parametrize("text", ["", "\n\n", "# Nothing yet.\n", "\ufeff"])
def test_an_empty_file_is_an_empty_config(write, name, text):
    assert read(write(name, text)) == {}


def test_json_may_hold_comments_and_trailing_commas(write):
    text = '{\n\t"url": "a://b,]", // Why.\n\t/* More. */ "n": [1e-4, "\\ud83d\\ude00",],\n}'
    assert read(write("a.json", text)) == {"url": "a://b,]", "n": [1e-4, "😀"]}


def test_aliases_merge_keys_and_loose_layout(write):
    text = (
        "---\nbase: &base {a: 1, b: [1,\n2]}\nmine:\n  a: 2\n  <<: *base\nsame: *base\n"
        "unset: # path/to/data\nlabels: {0: wall, on: up}\nid: !!str 12\n---\n"
    )
    tree = read(write("a.yml", text))
    assert tree == yaml.safe_load(text.replace("on:", "'on':").removesuffix("---\n"))
    assert tree["same"]["b"] is not tree["base"]["b"]


def doubling_aliases(seed, times):
    lines = [f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(times)]
    return "\n".join([f"a0: &a0 {seed}", *lines])


REFUSED = {
    "tab": ("a.yml", "a:\n\tb: 1\n", "a.yml:2: .*tab"),
    "tab after a value": ("a.yml", "a:\n  b: 1\n\tc: 1\n", "a.yml:3: .*tab"),
    "list": ("a.yml", "# Steps.\n- a\n", "a.yml:2: .*a list"),
    "no space": ("a.yml", "lr:0.1\n", "a.yml:1: .*space after the colon"),
    "python": ("a.yml", "a: 1\nb: !!python/name:math.pi ''\n", "a.yml:2: .*!!python/name"),
    "wrong tag": ("a.yml", "a: !!int many\n", "a.yml:1: 'many' is no !!int"),
    "many values": ("a.yml", doubling_aliases("x", 40), r"a.yml:\d+: .*100,000 values"),
    "much text": ("a.yml", doubling_aliases("x" * 50_000, 10), r"a.yml:\d+: .*characters"),
    "circle": ("a.yml", "a: &a [*a]\n", r"a.yml:1: the alias \*a"),
    "deep": ("a.yml", "a: " + "[" * 100_000, "a.yml:1: .*64 levels"),
    "large": ("a.yml", "#" * (2**20 + 1), "a.yml: .*1 MiB"),
    "two documents": ("a.yml", "a: 1\n---\nb: 2\n", "a.yml:3: a second document"),
    "template": ("a.yml", "a: {{ size }}\n", "a.yml:1: .*where a key was expected"),
    "open bracket": ("a.yml", "a: [1\nb: 2\n", "a.yml:2: .*from line 1"),
    "binary": ("a.yml", b"a: 1\n\x81\x00", "a.yml:2: .*UTF-8"),
    "control": ("a.yml", "a: 1\nb: \x1b\n", "a.yml:2: .*control character"),
    "json list": ("a.json", "[1]", "a.json:1: .*a list"),
    "json syntax": ("a.json", '{\n"a": 1\n"b": 2}', "a.json:3: not valid JSON"),
    "json deep": ("a.json", '{"a":' + "[" * 100_000, "a.json:1: .*64 levels"),
    "json many": ("a.json", json.dumps({"a": [0] * 100_001}), "a.json:1: .*100,000 values"),
    "toml syntax": ("a.toml", "a = 1\nb: 2\n", "a.toml:2: not valid TOML"),
    "toml deep": ("a.toml", "a = " + "[" * 100_000, "a.toml:1: .*64 levels"),
    "code": ("a.py", "a = 1\n", "a.py: .*YAML or JSON"),
}


@pytest.mark.parametrize(("name", "content", "message"), REFUSED.values(), ids=REFUSED)
def test_a_bad_file_is_refused_with_its_line_and_cause(write, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(write(name, content))


def test_a_missing_file_suggests_its_neighbour(write):
    write("train.yml", "")
    with pytest.raises(UsageError, match=r"no such file. Did you mean 'train.yml'"):
        read(Path("train.yaml"))


@pytest.mark.parametrize(
    ("name", "text"), [("a.yml", "a: 1\nb: 2\na: 3\n"), ("a.json", '{"a": 1,\n"b": 2,\n"a": 3}')]
)
def test_of_a_key_given_twice_the_last_wins_with_a_warning(write, caplog, name, text):
    assert read(write(name, text)) == {"a": 3, "b": 2}
    assert caplog.messages == [
        f"{name}:3: 'a' is given twice, here and at {name}:1. The last one wins."
    ]


AWKWARD = ["no", "010", "1e3", "~", "", "<<", "- a", "a: b", "a\t\nb", "```", "\xa0a", "${a}", "é"]
TEXTS = st.text() | st.sampled_from(AWKWARD) | st.text("01e.-+_: #'\n", max_size=5)
KEYS = TEXTS.filter(lambda key: key != "SUBCONFIGS") | st.integers() | st.booleans()
TREES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)


@given(st.dictionaries(KEYS, TREES, max_size=6))
def test_whatever_is_dumped_reads_back_unchanged(tmp_path_factory, tree):
    path = tmp_path_factory.getbasetemp() / "dumped.yml"
    path.write_bytes(dump(tree).encode())
    assert repr(read(path)) == repr(tree)


def test_long_text_with_no_break_spaces_reads_back_unchanged(write):
    tree = {"k" * length: "\xa0 \x85" * 30 for length in range(1, 20)}
    assert read(write("a.yml", dump(tree))) == tree


def test_dump_takes_paths_and_tuples_and_names_anything_else():
    assert dump({"a": Path("x/y"), "b": (1, 2)}) == "a: x/y\nb: [1, 2]\n"
    with pytest.raises(UsageError, match=r"range\(0, 3\) cannot be saved"):
        dump({"a": range(3)})


def test_dump_refuses_what_is_too_large_to_read_back():
    with pytest.raises(UsageError, match="1 MiB"):
        dump({"a": "\0" * 2**19})


@pytest.mark.skipif(not REAL_CONFIGS.is_dir(), reason="needs the other tools' configs")
def test_other_tools_configs_read_as_those_tools_read_them(write):
    paths = [*REAL_CONFIGS.rglob("*.yml"), *REAL_CONFIGS.rglob("*.json")]
    assert paths
    for path in paths:
        expected = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
        config = load_config(None, [path])
        assert repr(config) == repr(read(write("saved.yml", dump(config)))) == repr(expected), path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_toml_with_the_line_of_each_key(write, encoding):
    text = (
        'day = 2024-01-05\r\n[opt]  # Why.\r\nlr =\xa01e-4\r\n"a.b".c = "no"\r\n'
        "[[step]]\r\nn = 1\r\n[[step]]\r\nn = [\r\n2]\r\n[step.inner]\r\nk = {x = true}\r\n"
    )
    file = load_saved(write("a.toml", text.encode(encoding)))
    assert file.tree == {
        "day": "2024-01-05",
        "opt": {"lr": 1e-4, "a.b": {"c": "no"}},
        "step": [{"n": 1}, {"n": [2], "inner": {"k": {"x": True}}}],
    }
    paths = [("opt", "a.b", "c"), ("step", 1, "n"), ("step", 1, "inner", "k", "x")]
    assert [file.origins[path] for path in paths] == ["a.toml:4", "a.toml:8", "a.toml:11"]
