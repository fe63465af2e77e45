"""The examples, command lines and links in the README and the manual."""

import ast
import os
import re
import shlex
import signal
import textwrap
from pathlib import Path

import click
import pytest

from onward import compat_table
from onward.cli.main import onward
from tests.faults.harness import events

PROJECT = Path(__file__).parents[2]
PAGES = sorted(
    [*PROJECT.glob("*.md"), *PROJECT.glob("docs/**/*.md"), *PROJECT.glob("examples/*/*.md")]
)
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
# What follows the script or program of these is that script's own.
LAUNCHERS = ("run", "check", "submit")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))


def blocks(text, language):
    return [textwrap.dedent(code) for kind, code in FENCE.findall(text) if kind == language]


def command_lines(text):
    """What follows `onward`, in code blocks and in code spans."""
    joined = re.sub(r" *\\\n *", " ", text)
    code = [code for kind, code in FENCE.findall(joined) if kind != "python"]
    spans = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", FENCE.sub("", text))]
    before = r"^ *(?:\$ )?(?:[A-Z_]+=\S+ )*(?:srun |exec |python -m |\S*/bin/)?"
    return re.findall(before + r"onward (.+)", "\n".join([*code, *spans]), re.MULTILINE)


def mistake_in(line):
    """The first command or flag that does not exist. The line may be a synopsis."""
    # Some pages explain a line beside it, after a wide gap.
    line = re.sub(r"\[|\]|\.\.\.", "", re.split(r" {3,}", line)[0])
    name, *words = shlex.split(line, comments=True) or ["--help"]
    if name in ("--help", "--version") or name.isupper():
        return None
    if not (command := onward.get_command(click.Context(onward), name)):
        return name
    options = [each for each in command.params if isinstance(each, click.Option)]
    has_value = {flag: not o.is_flag for o in options for flag in (*o.opts, *o.secondary_opts)}
    has_value |= {"-h": False, "--help": False}
    while words and words[0] not in ("--", "&&", ";", ">"):
        word, equals, _ = words.pop(0).partition("=")
        if not re.match(r"--?[a-zA-Z]", word):
            if name in LAUNCHERS and ":" not in word and word != "OPTIONS":
                break
        elif word not in has_value and not (name == "pipeline" and "." in word):
            return word
        elif has_value.get(word, True) and not equals:
            del words[:1]
    return None


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_python_blocks_compile(page):
    for code in blocks(page.read_text(), "python"):
        # Parsing, as a fragment may hold a `return` or `break` of the code around it.
        assert ast.parse(code, page.name).body


@each_page
@pytest.mark.skipif(not compat_table.is_installed(), reason="the manual covers onward/compat too")
def test_command_lines_name_real_commands_and_flags(page):
    lines = command_lines(page.read_text())
    assert not {line: mistake for line in lines if (mistake := mistake_in(line))}


@pytest.mark.parametrize(
    ("text", "mistakes"),
    [
        ("Try `onward\nrn train.py`.", ["rn"]),
        ("```console\n$ onward run --seed 1 \\\n  --kep=2 train.py\nonward: done\n```", ["--kep"]),
        ("`onward run --set a=-b train.py --own` or `onward ls [-n N | --nth]`", [None, "--nth"]),
        ("`onward run train.py:main --own`, `onward run -- make --own`", ["--own", None]),
    ],
)
def test_a_wrong_command_line_would_be_found(text, mistakes):
    assert list(map(mistake_in, command_lines(text))) == mistakes


@each_page
def test_relative_links_resolve(page):
    prose = re.sub(r"`[^`]+`", "code", FENCE.sub("", page.read_text()))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or target.suffix != ".md" or anchor in anchors(target), link


def script_of(page):
    """The first block of a page that is a whole script on Onward."""
    code = blocks((PROJECT / page).read_text(), "python")
    return next(each for each in code if "import onward" in each)


def test_the_readmes_script_runs_to_its_end(lab):
    script = lab.write("train.py", script_of("README.md"))

    lab.onward("run", "--dir", "run", "--device", "cpu", "--set", "lr=3e-4", script).finish()

    (ending,) = events(lab.folder / "run", "finished", "failure")
    assert (ending["event"], ending["step"]) == ("finished", 640)


def test_the_tutorials_script_survives_a_kill_and_prints_what_the_page_shows(lab):
    script = lab.write("train.py", script_of("docs/tutorial.md"))

    launched = lab.onward("run", "--device", "cpu", "--set", "epochs=20", script)
    launched.wait_until(lambda: events(lab.folder / "runs/train/000", "checkpoint"))
    os.kill(int(re.search(r"training in process (\d+)", launched.output)[1]), signal.SIGKILL)
    output = launched.finish()

    page = (PROJECT / "docs/tutorial.md").read_text()
    for line in [
        r"onward: restart at step \d+: killed by SIGKILL; lost \d+ steps? and .+",
        r"weights [0-9a-f]{12}",
        r"onward: finished at step \d+ in .+, with 1 restart: runs/train/\d+",
    ]:
        assert re.search(line, output), output
        assert re.search(line, page)
