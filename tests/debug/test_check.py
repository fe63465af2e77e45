from dataclasses import replace

from onward.debug.check import CheckResult, Coverage, Unsaved, Verdict, judge
from onward.debug.check_report import details
from onward.debug.compare import first_difference, without
from onward.debug.files import FileFindings
from onward.debug.kills import plan_kills
from onward.debug.orders import AFTER_LOOP, Point, Reading, Shortcut, Variable


def epochs(count, length):
    """The safe points of `for epoch in run.epochs(count): for batch in train`."""
    points = []
    for epoch in range(count):
        points.append(Point(epoch * length, 0, epoch, None))
        points += [Point(epoch * length + turn, 0, epoch, "train#0") for turn in range(length + 1)]
    return [*points, Point(count * length, 0, count, None)]


def trace(points, weight=str, kills=lambda step: 0, **variables):
    """Each function takes the step. A variable is a kind and such a function."""
    return [
        Reading(
            point,
            kills(point.step),
            True,
            {"model": {"model/weight": f"#{weight(point.step)}"}},
            {name: Variable(k, "Thing", str(f(point.step))) for name, (k, f) in variables.items()},
        )
        for point in points
    ]


def verdict_on(first, killed, second=None):
    result = CheckResult(Verdict.RESUMABLE, 10, ["model"], [Point(3, 0, 0, "train#0")])
    return judge(result, first, second or first, killed)


def from_step_3(step):
    return int(step >= 3)


def starts_over(step):
    return step - 3 if step >= 3 else step


POINTS = epochs(1, 10)


def test_kills_cover_the_middle_of_an_epoch_and_a_boundary():
    assert plan_kills(trace(epochs(3, 10))) == [
        Point(3, 0, 0, "train#0"),
        Point(10, 0, 1, None),
        Point(21, 0, 2, "train#0"),
    ]


def test_no_kill_goes_on_from_the_end_of_a_pass():
    assert plan_kills(trace(epochs(4, 1))) == [Point(1, 0, 1, None)]


def test_no_kill_goes_on_from_waiting_gradients():
    readings = [replace(r, resumable=r.point.step % 4 == 0) for r in trace(POINTS)]
    assert [point.step for point in plan_kills(readings)] == [4, 8]


def test_a_single_step_leaves_no_room_for_a_kill():
    assert plan_kills(trace(epochs(1, 1))) == []


def test_a_script_that_ends_elsewhere_differs_in_its_position():
    assert first_difference(trace(POINTS), trace(POINTS[:5])).path == "position"
    assert first_difference(trace(POINTS[:5]), trace(POINTS)).point == POINTS[5]


def test_a_difference_before_any_kill_is_no_fault_of_tracking():
    killed = trace(POINTS, weight=lambda step: -step, kills=from_step_3)
    assert verdict_on(trace(POINTS), killed).verdict == Verdict.NOT_REPEATABLE


def test_what_the_differing_step_computed_is_no_suspect_and_nor_is_a_timing():
    def weight(step):
        return step + (step > 5)

    def launch(number, weight, count, **more):
        clock = ("value", lambda step: number)
        return trace(
            POINTS, weight, loss=("value", weight), n=("counter", count), now=clock, **more
        )

    killed = launch(3, weight, starts_over, kills=from_step_3)
    result = verdict_on(launch(1, str, str), killed, launch(2, str, str))

    assert result.verdict == Verdict.UNTRACKED_STATE
    assert [suspect.name for suspect in result.suspects] == ["n"]
    assert "First difference: model/weight, after step 5." in details(result)


def test_an_average_of_the_weights_is_state_though_nothing_tracked_depends_on_it():
    first = trace(POINTS, ema=("stateful", str), total=("value", str))
    killed = trace(
        POINTS, kills=from_step_3, ema=("stateful", starts_over), total=("value", starts_over)
    )

    result = verdict_on(first, killed)

    assert result.verdict == Verdict.UNTRACKED_STATE
    assert [lost.name for lost in result.suspects] == ["ema"]
    assert [lost.name for lost in result.harmless] == ["total"]


def test_a_copy_that_waits_to_be_overwritten_is_no_state():
    first = trace(POINTS, copy=("stateful", lambda step: "filled"))
    killed = trace(POINTS, kills=from_step_3, copy=("stateful", lambda step: "fresh"))

    result = verdict_on(first, killed)

    assert result.verdict == Verdict.RESUMABLE
    assert any("No epoch ended" in line for line in details(result))


def live(readings, keeps_variables):
    return [
        replace(
            reading,
            variables={k: v._replace(is_live=True) for k, v in reading.variables.items()},
            keeps_variables=keeps_variables,
        )
        for reading in readings
    ]


def test_a_loops_end_gets_a_kill_and_so_does_an_epoch_after_the_first():
    points = [*epochs(3, 30)[:-1], Point(90, 0, 3, AFTER_LOOP)]
    kills = plan_kills(trace(points), steps=30)
    assert [(kill.step, kill.epoch) for kill in kills] == [
        (3, 0),
        (21, 0),
        (30, 1),
        (33, 1),
        (90, 3),
    ]


def test_with_snapshots_only_at_epochs_two_tops_get_a_kill():
    readings = [replace(r, resumable=not r.point.within) for r in trace(epochs(3, 10))]
    assert plan_kills(readings) == [Point(10, 0, 1, None), Point(20, 0, 2, None)]


def test_a_variable_that_is_read_again_must_be_right_unless_it_is_a_time():
    def launch(count, **more):
        return live(trace(POINTS, best=("value", count), elapsed=("value", count), **more), False)

    result = verdict_on(launch(str), launch(starts_over, kills=from_step_3))

    assert result.verdict == Verdict.UNTRACKED_STATE
    assert [lost.name for lost in result.suspects] == ["best"]


def test_a_restored_variable_is_not_blamed_for_what_it_suffers():
    def drifts(step):
        return step + (step > 5)

    first = live(trace(POINTS, correct=("counter", str)), True)
    killed = live(trace(POINTS, drifts, from_step_3, correct=("counter", drifts)), True)

    result = verdict_on(first, killed)

    assert (result.verdict, result.suspects) == (Verdict.UNTRACKED_STATE, [])


def test_equal_traces_are_not_enough():
    def verdict(**facts):
        result = CheckResult(Verdict.RESUMABLE, 10, ["model"], **facts)
        return judge(result, trace(POINTS), trace(POINTS), trace(POINTS, kills=from_step_3)).verdict

    assert verdict(files=FileFindings(longer=["log"])) == Verdict.RESUMABLE
    assert verdict(files=FileFindings(different={"a": "its content"})) == Verdict.UNTRACKED_STATE
    assert verdict(unsaved=[Unsaved("noise", "a generator", "")]) == Verdict.UNTRACKED_STATE
    assert verdict(coverage=Coverage(shortcuts=[Shortcut.LONG_EPOCH])) == Verdict.INCOMPLETE


def test_ignoring_goes_by_whole_names():
    one, other = trace(POINTS), trace(POINTS, weight=lambda step: -step)
    assert first_difference(without(one, ["mod"]), without(other, ["mod"]))
    assert not first_difference(without(one, ["model"]), without(other, ["model"]))
