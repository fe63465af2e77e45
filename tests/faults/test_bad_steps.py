"""Bad steps that take a supervisor. Those that are mended in place are in tests/loop."""

import signal
import time

import psutil
import pytest

import onward
from tests.faults.conftest import Victim
from tests.faults.harness import events, wait_for

# Beyond what Python and torch take, whichever build of torch this is.
CAP = "import resource, psutil; cap = psutil.Process().memory_info().data + (600 << 20); "
CAP += "resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))"
HUNGRY = "len(indices) > 4 and torch.empty(1 << 30, dtype=torch.uint8)"


def trained_on(folder):
    return sorted(i for piece in onward.load(folder).state["order"].values() for i in piece)


@pytest.mark.slow
def test_a_split_is_replayed_after_a_kill_even_if_the_batch_would_now_fit(lab):
    calm, killed = Victim(lab, "calm"), Victim(lab)
    output = calm.run(faults={"import": CAP, "forward 2!": HUNGRY}).finish()
    killed.run(faults={"import": CAP, "forward 2": HUNGRY, "updated 2": "kill()"}).finish()

    assert killed.outcome() == calm.outcome()
    assert trained_on(calm.folder) == sorted([*range(30)] * 3)
    assert "batches split to fit in memory" in output


@pytest.mark.slow
def test_holes_in_the_heap_cost_one_restart_and_no_sample(victim, undisturbed):
    """The step leaves 480 MB of holes if it can, and then needs 300 MB in one block."""
    fragmenting = """if True:
        torch.empty(30 << 20, dtype=torch.uint8)  # Freeing it moves smaller blocks into the heap.
        blocks = [torch.empty(size << 20, dtype=torch.uint8) for size in [20, 1] * 24]
        hoard[:] = blocks[1::2]
        del blocks
        torch.empty(300 << 20, dtype=torch.uint8)"""
    output = victim.run(faults={"import": CAP, "forward 2!": fragmenting}).finish()

    assert output.count("holes in the heap") == len(events(victim.folder, "failure")) == 1
    assert not events(victim.folder, "out_of_memory")
    assert victim.outcome() == undisturbed


@pytest.mark.slow
def test_a_repeated_kill_in_one_batch_teaches_the_limit(control_group, victim):
    """As a daemon such as earlyoom kills: with the memory nearly full, and uncounted."""
    victim.lab.enter = control_group
    hungry = """if len(indices) > 4:
        from onward.store.free_memory import available_memory
        hoard.append(torch.ones(available_memory() - (100 << 20), dtype=torch.uint8))
        time.sleep(1)
        kill()"""
    output = victim.run(faults={"forward 2!": hungry}).finish()

    assert output.count("restart at step 2") == 2
    assert "likely for memory" in output
    assert trained_on(victim.folder) == sorted([*range(30)] * 3)


def test_a_kill_by_the_kernel_teaches_the_limit_at_once(control_group, victim):
    victim.lab.enter = control_group
    hungry = "len(indices) > 4 and torch.ones(1 << 31, dtype=torch.uint8)"
    output = victim.run(faults={"forward 2!": hungry}).finish()

    assert output.count("restart") == 2  # the line, and the count at the end
    assert "killed by the kernel for memory, with a batch of size" in output
    assert trained_on(victim.folder) == sorted([*range(30)] * 3)


@pytest.mark.slow
def test_with_little_memory_saves_go_straight_to_disk(control_group, victim, undisturbed):
    victim.lab.enter = control_group
    faults = {"before!": "hoard.append(torch.ones(600 << 18))", "forward 6": "kill()"}
    output = victim.run("--keep", "1", faults=faults, ballast=250 << 18).finish()

    assert "saves go straight to disk" in output
    assert victim.outcome() | {"tripwire": undisturbed["tripwire"]} == undisturbed


def test_running_out_in_the_optimizer_restarts_with_the_lesson_and_by_hand_fails(lab):
    hook = f"optimizer.register_step_pre_hook(lambda *_: run.step == 2 and {HUNGRY} or None)"
    victim = Victim(lab)
    faults = {
        "import": CAP,
        "before!": hook,
        "updated 9!": "torch.empty(1 << 30, dtype=torch.uint8)",
    }
    output = victim.run(faults=faults).finish(1)

    assert output.count("memory ran out in the middle of an optimizer step") == 1
    assert "failed at step 9" in output
    assert "run.update(optimizer, loss_fn, batch)" in output


@pytest.mark.slow
def test_a_leak_gets_planned_restarts_and_leaves_no_trace(victim, undisturbed):
    leak = "hoard.append(torch.ones(55 << 18)); time.sleep(0.003)"
    faults = {"import": CAP, **{f"updated {step}!": leak for step in range(12)}}
    output = victim.run("--max-restarts", "0", faults=faults).finish()

    assert "memory has grown by" in output
    assert "lost 0 steps" in output
    assert victim.outcome() == undisturbed

    fatal = Victim(victim.lab, "fatal").run("--on-leak", "fail", faults=faults).finish(1)
    assert "--on-leak is fail" in fatal


def test_weights_that_turn_non_finite_are_rolled_back_and_the_step_left_out(victim):
    poison = "model[0].weight.data[0, 0] = float('inf')"
    faults = {"updated 5!": poison, "updated 11!": poison, "top 2": "kill()"}
    output = victim.run("--save-every", "1step", "--keep", "all", faults=faults).finish()

    assert [event["step"] for event in events(victim.folder, "poisonous_step")] == [5, 11]
    assert "skipped: step 5, which made model/0.weight non-finite" in output
    assert "2 non-finite updates skipped" in output
    checkpoints = list(victim.folder.glob("checkpoints/step-*"))
    assert len(checkpoints) == 12
    for checkpoint in checkpoints:
        assert onward.load(checkpoint)["model"]["0.weight"].isfinite().all()


@pytest.mark.slow
def test_a_loss_that_stays_non_finite_fails_and_a_mended_script_goes_on(victim, undisturbed):
    faults = {f"forward {step}!": "spoil['factor'] = float('nan')" for step in range(4, 12)}
    output = victim.run("--max-nonfinite", "0", faults=faults).finish(1)
    assert "first at step 4" in output
    assert "--step 4" in output

    victim.run().finish()
    assert victim.outcome() == undisturbed


@pytest.mark.slow
def test_hangs_are_ended_with_every_stack_on_record(victim, undisturbed):
    faults = {
        "sample 3": "time.sleep(999)",
        "forward 5": "while True: pass",
        "updated 7": "kill(signal.SIGSTOP)",
        "validation 2 4": "time.sleep(999)",
    }
    output = victim.run("--hang-timeout", "3s", faults=faults, workers=1).finish()

    assert victim.outcome() == undisturbed
    assert "hang in validation" in output
    assert "stopped by a signal" in output
    # A busy machine may add stalls of its own, so each fault is looked for among all hangs.
    hangs = [(failure["step"], failure["report"]) for failure in events(victim.folder, "failure")]
    assert any("in kill" in report for step, report in hangs if step == 7)
    assert any("in __getitem__" in report.partition("its child")[2] for _, report in hangs)
    assert any("in loss_fn" in report for step, report in hangs if step == 5)


@pytest.mark.system
def test_by_default_a_hang_is_ended_and_a_suspended_job_is_left_alone(lab, undisturbed):
    hung, suspended = Victim(lab, "hung"), Victim(lab, "suspended")
    by_default = hung.run(faults={"forward 6": "time.sleep(999)"})
    # Steps that are slow but alive, so that only the suspension could pass the timeout.
    wait = "print('paused'); time.sleep(0.5)"
    launched = suspended.run(
        "--hang-timeout", "4s", faults={f"forward {n}": wait for n in range(9)}
    )
    launched.wait_for_output("paused")
    launched.process.send_signal(signal.SIGTSTP)
    job = [psutil.Process(launched.process.pid), *launched.descendants()]
    helpers = ("onward-reaper", "onward.store.writer")
    job = [p for p in job if not any(mark in " ".join(p.cmdline()) for mark in helpers)]
    wait_for(lambda: all(process.status() == psutil.STATUS_STOPPED for process in job))
    suspended_at = time.monotonic()

    assert "hang in a step: no sign of life for 30 s" in by_default.finish()
    assert time.monotonic() - suspended_at > 4
    launched.process.send_signal(signal.SIGCONT)
    assert "restart" not in launched.finish()
    assert hung.outcome() == suspended.outcome() == undisturbed


def test_a_nan_under_hand_written_accumulation_costs_one_step(lab):
    script = """
        import torch, onward
        run = onward.start(save_every="2steps")
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        run.track(model=model, optimizer=optimizer)
        model.bias.data.zero_()
        for step in run.steps(10):
            (model(torch.ones(1)) * (torch.nan if step == 4 else 1)).sum().backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
    """
    lab.onward("run", "--dir", "run", lab.write("by_hand.py", script)).finish()
    assert onward.load(lab.folder / "run")["model"]["bias"] == -8
