"""With no supervisor too, a script cannot pass a stop or a failure off as the end of training."""

import pytest

SIGNAL = (
    "run.step == 5 and not os.path.exists('once') and (open('once', 'w'), os.kill(os.getpid(), {}))"
)
PRELUDE = "import contextlib, signal\nflags = []\n"
STOPS = {
    "a bare except around each pass": """
for _ in run.epochs(3):
    try:
        for batch in train:
            step(batch); {term}
    except: pass
""",
    "a retry of the whole loop, for ever": """
while True:
    with contextlib.suppress(BaseException):
        for _ in run.epochs(3):
            for batch in train:
                step(batch); {term}
        break
""",
    "a handler that exits at once": """
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
for _ in run.epochs(3):
    with contextlib.suppress(SystemExit):
        for batch in train:
            step(batch); {term}
""",
    "a flag that a late handler sets, and a break": """
for _ in run.epochs(3):
    for batch in train:
        signal.signal(signal.SIGTERM, lambda *_: flags.append(1))
        step(batch); {term}
        if flags: break
""",
    "a flag that SIGHUP sets, and a break": """
signal.signal(signal.SIGHUP, lambda *_: flags.append(1))
for _ in run.epochs(3):
    for batch in train:
        step(batch); {hup}
        if flags: break
""",
}


@pytest.mark.parametrize("habit", STOPS)
def test_a_stop_cannot_be_swallowed(scripts, habit):
    body = STOPS[habit].format(term=SIGNAL.format(15), hup=SIGNAL.format(1))
    stopped = scripts.write(f"{PRELUDE}{body}report(run.step)")

    assert stopped.launch() == 75, stopped.output
    assert stopped.finish().report == [12]


@pytest.mark.parametrize(
    "turns", ["train", "enumerate(tqdm(train, disable=True))", "zip(train, train)", "run.steps(4)"]
)
def test_an_epoch_does_not_go_on_after_an_exception_has_ended_its_pass(scripts, turns):
    failed = scripts.write(f"""
        from tqdm import tqdm
        for _ in run.epochs(3):
            try:
                for _ in {turns}:
                    assert run.step != 5 or sys.argv[1:]
            except AssertionError:
                continue
        report(run.step)
    """)

    assert failed.launch() == 1
    assert "An exception has ended a pass" in failed.output
    assert failed.finish("mended").report == [12]


def test_a_later_loop_does_not_pass_an_interrupted_one_off_as_done(scripts):
    failed = scripts.write("""
        try:
            for number in run.steps(4):
                assert number != 2 or sys.argv[1:]
        except AssertionError:
            pass
        for _ in run.steps(3):
            pass
        report(run.step)
    """)

    assert failed.launch() == 1
    assert failed.finish("mended").report == [7]


def test_a_failure_for_good_cannot_be_swallowed_inside_the_step(scripts):
    diverged = scripts.write(
        """
        for _ in run.epochs(3):
            for batch in train:
                try: step(batch, float("nan"))
                except Exception: pass
        """,
        max_nonfinite=2,
    )

    assert diverged.launch() == 1
    assert "is non-finite in 3 steps" in diverged.output


def test_updates_whose_exceptions_the_script_catches_are_counted(scripts):
    body = """
        for number in run.steps(6):
            try: step(data[:4], 1 if number % 2 else None)
            except TypeError: pass
    """
    assert "3 updates not made, for an exception" in scripts.run(body, kills=[3]).output
