"""A kill is blamed on a batch only on evidence of memory, and of the host's."""

import types

import pytest

from onward.protocol.in_flight import InFlightNote
from onward.protocol.status import Phase, WorkerStatus
from onward.runs.journal import Journal
from onward.runs.paths import RunPaths
from onward.store import free_memory
from onward.supervisor.diagnosis import Ending, outcome_of
from onward.supervisor.failures import MemoryEvidence
from onward.supervisor.memory_kills import blame_memory


def computing(**fields):
    return WorkerStatus(began=True, phase=Phase.STEP, work_step=7, samples=8, size=64, **fields)


@pytest.mark.parametrize(
    ("memory", "fields", "decisions", "cause"),
    [
        (MemoryEvidence.NONE, {}, [0, 0, 0], "killed by SIGKILL"),
        (MemoryEvidence.SHORT, {}, [0, 1], "likely for memory, with a batch of size 64"),
        (MemoryEvidence.COUNTED, {}, [1], "by the kernel for memory, with a batch of size 64"),
        (MemoryEvidence.COUNTED, {"on_device": True}, [0, 0], "lower num_workers"),
        (MemoryEvidence.COUNTED, {"is_leaking": True}, [0], "had grown step by step"),
    ],
)
def test_what_a_kill_teaches(tmp_path, memory, fields, decisions, cause):
    journal, history = Journal(tmp_path / "journal.jsonl"), []
    worker = types.SimpleNamespace(
        status=computing(**fields), crash=None, pid=1, rank=0, began=True, will_join=True
    )
    for expected in decisions:
        failure = outcome_of(Ending(worker, -9), frozenset({0}), None, memory).failure
        history.append(blame_memory(failure, history, journal))
        assert len(journal.decisions) == expected
    assert cause in history[-1].cause
    assert history[-1].from_outside == (memory is MemoryEvidence.NONE)


@pytest.mark.parametrize(
    ("used", "steps", "learns"), [(80, [7, 7], True), (80, [7, 8], False), (20, [7, 7], False)]
)
def test_launches_that_die_with_their_container_learn(tmp_path, monkeypatch, used, steps, learns):
    files = {
        "memory.oom.group": 1,
        "memory.max": 100,
        "memory.current": used,
        "memory.stat": "active_file 0\ninactive_file 0",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(free_memory, "_groups", lambda: [(tmp_path, free_memory._V2)])
    paths, said = RunPaths(tmp_path), []
    folder = types.SimpleNamespace(paths=paths, journal=Journal(paths.journal), say=said.append)

    for step in steps:
        status = computing()
        status.work_step = step
        InFlightNote(folder).update(status)
    InFlightNote(folder).close()

    assert [decision["step"] for decision in folder.journal.decisions] == ([7] if learns else [])
    assert "memory.oom.group" in said[0]
    assert not paths.in_flight.exists()


@pytest.mark.parametrize(("gibibytes", "seconds"), [(0, 0.1), (1, 0.1), (10, 0.5), (500, 1)])
def test_memory_is_looked_at_the_more_often_the_less_is_free(gibibytes, seconds):
    assert free_memory.pause_for(gibibytes << 30) == seconds
