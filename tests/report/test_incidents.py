from onward.report.details import incidents_of
from tests.report.folders import event


def told(*entries):
    return [(i.kind, i.step, i.description, i.cost) for i in incidents_of(entries)]


def test_a_failure_and_its_restart_are_one_incident_with_a_cost():
    assert told(
        event("launch"),
        event("failure", step=9, rank=1, cause="killed by SIGKILL"),
        event("damaged_checkpoint", name="step-8", cause="cut short"),
        event("from_a_later_version", step=9),
        event("restart", step=4, steps_lost=5, seconds_lost=0.5),
        event("failure", step=12, cause="ValueError"),
        event("failed", step=12, cause="ValueError"),
    ) == [
        ("restart", 9, "rank 1: killed by SIGKILL", "5 steps, 0.50 s"),
        ("damaged checkpoint", None, "step-8: cut short", ""),
        ("failed", 12, "ValueError", ""),
    ]


def test_a_launch_without_an_end_has_died():
    launches = [event("launch"), event("checkpoint", step=40), event("launch")]
    found = told(*launches, event("stopped", step=50), event("launch"))
    assert [incident[:2] for incident in found] == [("died", 40), ("stopped", 50)]


def test_a_checkpoint_of_another_program_that_was_passed_over():
    found = told(event("passed_over", file="last.pth", cause="cut short"))
    assert found == [("damaged checkpoint", None, "last.pth: cut short", "")]


def test_a_night_on_a_cluster():
    assert told(
        event("machines", step=3, machines=[0, 2]),
        event("stopped", step=9, cause="SIGTERM"),
        event("requeue", step=9, job="812", cause="pre-emption"),
    ) == [
        ("machines", 3, "taking part: 0, 2", ""),
        ("stopped", 9, "SIGTERM", ""),
        ("requeued", 9, "Slurm job 812, for pre-emption", ""),
    ]


def test_repeats_are_counted():
    sample = {"loader": "train", "index": "7", "cause": "OSError"}
    assert [
        incident[2]
        for incident in told(
            event("unreadable_sample", step=1, **sample),
            event("nonfinite_update", step=2, cause="the loss"),
            event("nonfinite_update", step=3, cause="the loss"),
            event("unreadable_sample", step=11, **sample),
        )
    ] == [
        "sample 7 of train: OSError (2 times, up to step 11)",
        "the loss was non-finite (2 times, up to step 3)",
    ]
