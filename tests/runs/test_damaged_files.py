"""Cut and mutated manifests, records and journals: a clear error, or the damaged line skipped."""

import contextlib
import copy
import json
import shutil
from dataclasses import replace

import click
import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import onward
from onward.cli.main import onward as commands
from onward.format import Event
from onward.jobs.kinds import job_for
from onward.runs.journal import DECISIONS, Journal, read_journal
from onward.runs.paths import MANIFEST, RunPaths, step_name
from onward.runs.record import Command, read_record
from onward.store.checkpoints import verify
from onward.worker.start import end_current_run
from tests.runs import decisions

GONE = object()
WRONG_KINDS = [GONE, None, [], [None], {"": []}]
VALUES = [*WRONG_KINDS, True, -1, 0, 2.5, 10**30, float("nan"), "", "x", "\0\ud800"]

# Each example begins with a fresh copy. Shrinking a failure would take minutes of launches.
sharing_a_folder = settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    phases=[Phase.generate],
    max_examples=40,
)


def places(value, above=()):
    """The path to every value within parsed JSON."""
    items = value.items() if isinstance(value, dict) else ()
    for key, item in enumerate(value) if isinstance(value, list) else items:
        yield (*above, key)
        yield from places(item, (*above, key))


def changed(document, place, value):
    inner = document = copy.deepcopy(document)
    for key in place[:-1]:
        inner = inner[key]
    if value is GONE:
        del inner[place[-1]]
    else:
        inner[place[-1]] = value
    return document


def variants(document, values=VALUES):
    return [changed(document, place, value) for place in places(document) for value in values]


def as_lines(entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()


@st.composite
def damaged(draw, content):
    """The bytes cut short, or with a bit flipped, or with a stretch replaced."""
    at = draw(st.integers(0, len(content) - 1))
    head, flipped = content[:at], bytes([content[at] ^ 1 << draw(st.integers(0, 7))])
    noise = draw(st.binary(max_size=4) | st.sampled_from([b"\0" * 64, b"[" * 2000, b"9" * 5000]))
    rest = content[at + draw(st.integers(1, 40)) :]
    choices = [head + flipped + content[at + 1 :], head + noise + rest, head]
    return draw(st.sampled_from(choices).filter(lambda result: result != content))


def call(*words):
    words = list(map(str, words))
    return CliRunner().invoke(commands, words, standalone_mode=False, catch_exceptions=False)


@contextlib.contextmanager
def no_traceback():
    """Nothing but an error that the entry point puts into words may come out."""
    with contextlib.suppress(onward.OnwardError, click.ClickException):
        yield


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run that is saved after its first epoch, with its second epoch's decisions journalled."""
    paths = RunPaths(tmp_path_factory.mktemp("original") / "run")
    with contextlib.chdir(paths.root.parent):
        decisions.train(onward.start(dir=paths.root, device="cpu", tensorboard=False))
        end_current_run()
    shutil.rmtree(paths.checkpoints / step_name(8))
    command = Command("script", [decisions.__file__], str(paths.root.parent))
    record = replace(read_record(paths.record), command=command, state="stopped", saved_step=4)
    paths.record.write_bytes(record.render())
    Journal(paths.journal).write(
        Event.SKIPPED_STEP, step=decisions.POISONOUS, weight="model/weight"
    )
    assert {decision["event"] for decision in Journal(paths.journal).decisions} == set(DECISIONS)
    return paths


@pytest.fixture
def fresh(original, tmp_path):
    def make():
        end_current_run()
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        return RunPaths(shutil.copytree(original.root, tmp_path / "run"))

    return make


@sharing_a_folder
@given(st.data())
def test_any_damage_to_a_manifest_is_found_and_named(fresh, data):
    paths = fresh()
    manifest = paths.checkpoints / step_name(4) / MANIFEST
    content = manifest.read_bytes()
    edited = [json.dumps(each, indent=2).encode() + b"\n" for each in variants(json.loads(content))]
    edited = st.sampled_from([each for each in edited if each != content])
    manifest.write_bytes(data.draw(damaged(content) | edited))

    with pytest.raises(onward.CheckpointError, match=r"manifest\.json|Upgrade Onward"):
        verify(manifest.parent)
    with pytest.raises(onward.CheckpointError):
        onward.load(paths.root)
    with no_traceback():
        assert call("verify", paths.root).return_value == 1
    assert call("show", paths.root, "--all").stdout


def look_and_launch(paths, start):
    assert json.loads(call("show", paths.root, "--json").stdout)
    assert call("show", paths.root, "--all").stdout
    assert call("ls", "--root", paths.root.parent).stdout
    assert onward.load(paths.root)["model"]
    with no_traceback():
        command = read_record(paths.record).command
        job_for(command).script_of(command)
    with no_traceback():
        decisions.train(start(tensorboard=False))
        end_current_run()


@sharing_a_folder
@given(st.data())
def test_a_cut_or_garbled_record_is_refused_in_words_or_does_no_harm(fresh, start, data):
    paths = fresh()
    paths.record.write_bytes(data.draw(damaged(paths.record.read_bytes())))

    look_and_launch(paths, start)


@sharing_a_folder
@given(st.data())
def test_a_record_with_any_value_in_any_place_is_refused_in_words_or_does_no_harm(
    fresh, start, data
):
    paths = fresh()
    record = json.loads(paths.record.read_bytes())
    paths.record.write_text(json.dumps(data.draw(st.sampled_from(variants(record)))))

    look_and_launch(paths, start)


@pytest.mark.parametrize(
    "place",
    ["launches", "step", "seconds", "command.kind", "command.words", "command.cwd", "fixed.lanes"],
)
@pytest.mark.parametrize("value", [None, [None], -1, "\0"], ids=repr)
def test_a_launch_names_a_record_that_it_cannot_use_and_leaves_it_alone(fresh, start, place, value):
    paths = fresh()
    text = json.dumps(changed(json.loads(paths.record.read_bytes()), place.split("."), value))
    paths.record.write_text(text)

    with pytest.raises(onward.OnwardError, match=r"run\.json is damaged"):
        start()
    assert paths.record.read_text() == text


@sharing_a_folder
@given(st.data())
def test_a_damaged_journal_loses_only_the_damaged_lines(fresh, data):
    paths = fresh()
    content = paths.journal.read_bytes()
    paths.journal.write_bytes(left := data.draw(damaged(content)))
    whole = set(content.splitlines(keepends=True)) & set(left.splitlines(keepends=True))

    Journal(paths.journal).write("launch")

    *found, last = read_journal(paths.journal)
    assert all(json.loads(line) in found for line in whole if b"\n" + line in b"\n" + left)
    assert last["event"] == "launch"
    assert call("show", paths.root, "--all").stdout


def test_the_views_read_a_journal_with_any_value_in_any_place(fresh):
    paths = fresh()
    entries = {entry["event"]: entry for entry in read_journal(paths.journal)}
    failure = {"event": "failure", "time": 1e9, "step": 5, "rank": 0, "cause": "x", "report": "x"}
    restart = {"event": "restart", "time": 1e9, "step": 4, "steps_lost": 1, "seconds_lost": 0.1}
    mutated = [each for entry in [*entries.values(), failure] for each in variants(entry)]
    paths.journal.write_bytes(
        as_lines([*mutated, *(e for each in variants(restart) for e in (failure, each))])
    )

    assert json.loads(call("show", paths.root, "--json").stdout)["incidents"]
    assert "out of memory" in call("show", paths.root, "--all").stdout
    call("report", paths.root, "--output", page := paths.root / "page.html")
    assert "out of memory" in page.read_text()


@sharing_a_folder
@given(st.data())
def test_a_resume_with_a_mutated_decision_ends_or_says_why_not(fresh, start, data):
    paths = fresh()
    entries = list(read_journal(paths.journal))
    at = data.draw(st.sampled_from([n for n, e in enumerate(entries) if e["event"] in DECISIONS]))
    entries[at] = data.draw(st.sampled_from(variants(entries[at])))
    paths.journal.write_bytes(as_lines(entries))

    with no_traceback():
        decisions.train(run := start(tensorboard=False))
        assert run.step == 8


def test_onward_run_passes_over_damaged_decisions_and_replays_the_sound_ones(fresh, start, lab):
    fresh()
    expected = decisions.train(start(tensorboard=False))
    paths = fresh()
    unusable = [
        changed(decision, [name], value)
        for decision in Journal(paths.journal).decisions
        for name in decision.keys() - {"time", "loader", "index", "limit", "restart", "weight"}
        for value in WRONG_KINDS
        if (decision["event"], name) != (Event.UNREADABLE_SAMPLE, "cause")
    ]
    paths.journal.write_bytes(paths.journal.read_bytes() + as_lines(unusable))

    output = lab.onward("run", "--dir", paths.root, decisions.__file__).finish()

    assert f"weights {expected}" in output
    assert "Traceback" not in output
