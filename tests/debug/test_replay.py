from onward.debug.replay import compare_rows, decisions_for, raised_at


def journal(*pairs):
    return [{"event": event, "step": step} for event, step in pairs]


def test_of_the_steps_own_decisions_only_the_splits_stay():
    early = journal(("poisonous_step", 2), ("out_of_memory", 5))
    late = journal(("nonfinite_update", 5), ("unreadable_sample", 5), ("out_of_memory", 6))
    assert decisions_for(early + late, 5) == early


def test_dropped_lessons_count_until_the_next_launch():
    events = journal(("out_of_memory", 1), ("out_of_memory", 4), ("lessons_dropped", 3))
    assert decisions_for(events, 9) == events[:2]
    anew = journal(("launch", None), ("nonfinite_update", 4))
    assert decisions_for(events + anew, 9) == [events[0], anew[1]]


def test_only_an_exception_at_that_step_leads_to_a_post_mortem():
    raised = {"event": "failure", "step": 3, "report": "Traceback (most recent call last):"}
    hung = {"event": "failure", "step": 3, "report": "Thread 0x1 (most recent call first):"}
    assert raised_at([raised], 3)
    assert not raised_at([raised], 2)
    assert not raised_at([raised, hung], 3)
    assert not raised_at([], 3)


def test_values_are_shown_beside_the_runs_own():
    replayed, original = {"step": 1, "a": 1.0, "b": None, "c": 3}, {"step": 1, "a": 1.0, "b": 2.0}
    assert compare_rows(replayed, original) == [
        "a 1.0, as in the run",
        "b non-finite, but 2.0 in the run",
        "c 3",
    ]
