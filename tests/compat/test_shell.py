import subprocess

import pytest

from onward.compat.shell import flag_value, read_command, with_flag
from onward.errors import UsageError


@pytest.mark.parametrize(
    "arguments",
    [
        "--a 1 \\\n  --b=2\\\n3 # comment",
        """--lgs 'en fr' "a 'b' \\"c\\" \\d" '' a\\ b c#d '$WORDS;|' """,
        '$WORDS "$WORDS" x${WORDS}y "\\$WORDS" ${ABSENT:-other} ${ABSENT:-} ~/data a~ 5$',
        "'two\nlines' \"joined\\\nhere\" 'kept\\\nhere' é",
    ],
)
def test_words_are_those_that_a_shell_finds(monkeypatch, arguments):
    monkeypatch.setenv("WORDS", "one two")
    text = f"printf '%s\\0' {arguments}"
    by_shell = subprocess.run(["sh", "-c", text], capture_output=True, text=True, check=True)
    assert read_command(text, "file").words[2:] == by_shell.stdout.split("\0")[:-1]


def test_variables_are_set_as_in_xlms_readme():
    text = (
        "#!/bin/sh\r\nDATA='my data'\r\nexport NGPU=8; A=\"x y\" PATHS=$PATHS:. python \\\r\n"
        '--nproc_per_node=$NGPU train.py --data_path "$DATA" B=c \\\r\n\r\n'
    )
    command = read_command(text, "file")
    assert command.environment == {"NGPU": "8", "A": "x y", "PATHS": ":."}
    assert command.words[1:] == ["--nproc_per_node=8", "train.py", "--data_path", "my data", "B=c"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "has no command"),
        ("A=1 # nothing else", "has no command"),
        ("python train.py\necho -n", "more than one command"),
        ("python \\\n train.py | tee log", "line 2: found '|'"),
        ("python train.py 'open", "never closed"),
        ('python "$(which x)"', "needs a shell"),
        ("python --dump_path $ABSENT/x", "which is not set"),
    ],
)
def test_what_needs_a_shell_is_refused(text, expected):
    with pytest.raises(UsageError) as error:
        read_command(text, "file")
    assert expected in str(error.value)


@pytest.mark.parametrize(
    "gap", [" \\ \n", "\\\t\n ", " \\\n  # --old 1 \\\n", " # why\n\n## Data\n"]
)
def test_a_sloppy_continuation_goes_on(gap):
    assert read_command(f"python t.py --a 1{gap}--b", "file").words[2:] == ["--a", "1", "--b"]


def test_flags_are_edited_as_arguments():
    words = ["x", "--data_path2", "a", "--data_path", "b", "--note", "--data_path c", "--out=d"]
    assert flag_value(words, "--data_path") == "b"
    assert with_flag(words, "--data_path", "n") == [*words[:4], "n", *words[5:]]
    assert with_flag(words, "--data_path", None) == [*words[:3], *words[5:]]
    assert with_flag(words, "--out", "n") == [*words[:-1], "--out=n"]
    assert with_flag(["x", "data=a", "b"], "data=", "n") == ["x", "data=n", "b"]
    assert with_flag(["x"], "init=", "n") == ["x", "init=n"]
