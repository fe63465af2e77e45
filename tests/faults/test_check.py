"""Each check is three launches, so the rules are tested on traces, in tests/debug."""

import json

import pytest

# Five steps to an epoch. The argument names the mistake that is planted.
SCRIPT = """
    import sys, time, torch, onward

    mistake = sys.argv[1]
    scale = 1 + time.time() % 1 if mistake == "clock" else 1
    run = onward.start(device="cpu", dir="the scripts own")
    model = run.prepare(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2)))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4)
    generator = torch.Generator().manual_seed(1)
    train = run.loader(list(torch.randn(20, 4)), batch_size=4, shuffle=True)
    objects = dict(model=model, optimizer=optimizer, scheduler=scheduler, generator=generator)
    run.track(**{name: value for name, value in objects.items() if name != mistake})
    seen = run.state["seen"] = 0

    for epoch in run.epochs(100):
        for index, batch in enumerate(train):
            seen += 1
            run.state["seen"] += 1
            weight = scale / (seen if mistake == "counter" else run.state["seen"])
            weight += index if mistake == "enumerate" else train.position
            noise = torch.randn(4, generator=generator)
            run.update(optimizer, lambda x: weight * model(x + noise).square().mean(), batch)
            scheduler.step()
    open("exported", "w")
"""

CORRECT = """
    import time, torch, onward

    run = onward.start(device="cpu")
    model = run.prepare(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8)))
    scratch = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8))
    optimizer = torch.optim.AdamW(model.parameters(), lr=run.config["lr"])
    train = run.loader(list(torch.randn(48, 4)), batch_size=8, shuffle=True, num_workers=1)
    val = run.loader(list(torch.randn(8, 4)), batch_size=4, training=False)
    run.track(model=model, optimizer=optimizer)
    assert len(list(run.lanes(None))) == 2

    def loss_fn(x):
        return torch.nn.functional.dropout(model(x)).square().mean()

    for epoch in run.epochs(2):
        for batch in train:
            run.update(optimizer, loss_fn, batch)
            run.state["time"] = time.time()
        scratch.load_state_dict(model.state_dict())
        run.evaluate(loss_fn, val)
    for step in run.steps(8):
        run.update(optimizer, lambda: loss_fn(torch.randn(4, 4)))
    for epoch in run.epochs(2):
        for batch in train:
            if train.position % 2 == 0:
                optimizer.zero_grad()
            for lane in run.lanes(batch):
                loss_fn(lane).backward()
            if train.position % 2 == 1:
                optimizer.step()
"""

FORGETFUL = ("check", "--variables", "off")

# Neither its passes nor its first loop would end within the test's time.
LONG = """
    import copy, itertools, sys, time, torch, onward

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (torch.full((4,), n % 7.0) for n in itertools.count())

    run = onward.start(device="cpu")
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    train, val = run.loader(Endless(), 2), run.loader(Endless(), 2, training=False)
    run.track(model=model, optimizer=optimizer)
    best, began = float("inf"), time.time()

    def loss_fn(x):
        return model(x).square().mean()

    for epoch in run.epochs(10**6):
        total = 0.0
        for index, batch in enumerate(train):
            total += index * float(run.update(optimizer, loss_fn, batch).loss)
        if run.evaluate(loss_fn, val).loss + epoch < best:
            best, kept = epoch, copy.deepcopy(model.state_dict())
        with open(run.dir / "log", "a") as log:
            print(epoch, total, f"{time.time() - began:.1f} s", file=log)
    torch.save({"kept": kept, "time": time.time()}, run.dir / "first.pt")
    for epoch in run.epochs(2):
        for _ in run.steps(10**6):
            run.update(optimizer, loss_fn, torch.randn(2, 4))
        if "overwrite" in sys.argv and not epoch:
            torch.save(model.state_dict(), run.dir / "first.pt")
    with open(run.dir / "log", "a") as log:
        print("best", best, file=log)
"""

# It has a generator that cannot be saved, and a loader that must not end.
UNSAVED = """
    import torch, onward

    def scales():
        scale = 1
        while True:
            scale *= 0.9
            yield scale

    run = onward.start(device="cpu")
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    batches, scale = iter(run.loader(torch.randn(400, 4), 2)), scales()
    run.track(model=model, optimizer=optimizer)
    count = 0
    for _ in run.steps(100):
        weight, count = next(scale), count + 1
        run.update(optimizer, lambda x: weight * model(x).square().mean(), next(batches))
"""


def check(lab, mistake):
    lab.write("train.py", SCRIPT)
    return json.loads(
        lab.onward(*FORGETFUL, "--steps", 12, "--json", "train.py", mistake).finish(1)
    )


def within_loops(finding):
    return [kill for kill in finding["kills"] if kill["within"] != "after the loop"]


@pytest.mark.parametrize(
    ("mistake", "variable", "path", "step"),
    [
        ("scheduler", "scheduler", "optimizer/param_groups/0/lr", 4),
        ("counter", "seen", "model/0.weight", 4),
        ("generator", "generator", "model/0.weight", 4),
        ("enumerate", "index", "model/0.weight", 4),
    ],
)
@pytest.mark.system
def test_forgotten_state_is_named(lab, mistake, variable, path, step):
    finding = check(lab, mistake)

    assert finding["verdict"] == "untracked state"
    assert finding["difference"]["path"] == path
    assert finding["difference"]["point"]["step"] == step
    assert variable in [suspect["name"] for suspect in finding["suspects"]]
    kills = [(kill["step"], kill["within"]) for kill in within_loops(finding)]
    assert kills == [(3, "train#0"), (5, None), (9, "train#0")]


@pytest.mark.system
def test_an_untracked_optimizer_is_told_in_words_and_nothing_is_left_behind(lab):
    # A tracked scheduler would lead to the optimizer, and so have it saved.
    lab.write("train.py", SCRIPT.replace(" scheduler=scheduler,", ""))
    (scratch := lab.folder / "scratch").mkdir()

    launched = lab.onward(*FORGETFUL, "--steps", 12, "train.py", "optimizer", TMPDIR=str(scratch))
    output = launched.finish(1)

    assert "Untracked state" in output
    assert "after step 3" in output
    assert "different after a kill: optimizer (AdamW, from step 3)" in output
    assert {path.name for path in lab.folder.iterdir()} == {"train.py", "scratch", "launch-0.out"}
    assert not list(scratch.glob("onward*"))


@pytest.mark.slow
def test_a_script_that_is_not_repeatable_is_not_blamed_on_tracking(lab):
    finding = check(lab, "clock")

    assert finding["verdict"] == "not repeatable"
    assert finding["difference"]["point"]["step"] == 1
    assert finding["kills"] == []


@pytest.mark.system
def test_on_two_ranks_it_finds_what_only_the_second_has_lost(lab):
    lab.write("train.py", SCRIPT.replace("seen += 1", 'seen += run.rank; run.state["own"] = seen'))
    launched = lab.onward(*FORGETFUL, "--nproc", 2, "--steps", 8, "--json", "train.py", "none")
    finding = json.loads(launched.finish(1))

    assert finding["verdict"] == "untracked state"
    assert finding["difference"]["path"] == "run.state/own/(rank 1)"
    assert finding["difference"]["point"]["step"] == 4


@pytest.mark.slow
def test_epochs_steps_and_hand_written_accumulation_raise_no_alarm(lab):
    lab.write("train.py", CORRECT)
    options = ["--steps", 100, "--lanes", 2, "--set", "+lr=0.01", "--ignore", "run.state/time"]

    finding = json.loads(lab.onward("check", "--json", *options, "train.py").finish())

    assert (finding["verdict"], finding["steps"]) == ("resumable", 32)
    assert [kill["loop"] for kill in within_loops(finding)] == [0, 0, 0, 1, 1, 2, 2, 2]
    assert len(finding["kills"]) == len(within_loops(finding)) + 3
    assert not (lab.folder / "runs").exists()


@pytest.mark.system
def test_endless_passes_and_a_long_loop_are_cut_short_to_reach_the_end(lab):
    lab.write("train.py", LONG)

    finding = json.loads(lab.onward("check", "--json", "train.py").finish())

    assert (finding["steps"], finding["coverage"]["epoch_ends"]) == (50, 5)
    assert (finding["files"]["same"], finding["files"]["longer"]) == (["first.pt"], ["log"])


@pytest.mark.system
def test_a_file_that_a_restart_overwrites_is_named(lab):
    lab.write("train.py", LONG)
    output = lab.onward("check", "--resume-at", "epoch", "train.py", "overwrite").finish(1)

    assert "The file first.pt differs after a kill" in output
    assert "between its loops" in output
    assert "First difference" not in output


@pytest.mark.system
def test_a_best_score_is_missed_only_without_the_variables(lab):
    lab.write("train.py", LONG.replace('"kept": kept, ', ""))

    finding = json.loads(lab.onward(*FORGETFUL, "--json", "train.py").finish(1))

    assert {"best", "total"} <= {suspect["name"] for suspect in finding["suspects"]}
    assert "enumerate" in [unsaved["cause"] for unsaved in finding["unsaved"]]


@pytest.mark.system
def test_what_cannot_be_saved_is_named_and_a_pass_that_must_not_end_is_left_whole(lab):
    lab.write("train.py", UNSAVED)

    finding = json.loads(lab.onward("check", "--json", "train.py").finish(1))

    assert [unsaved["name"] for unsaved in finding["unsaved"]] == ["scale"]
    assert finding["suspects"] == []
    assert list(finding["coverage"]["forbidden"]) == ["side pass"]


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("print('no training')", 2, "made no step"),
        ("raise ValueError('a bug')", 1, "fails with no kill at all: ValueError: a bug"),
    ],
)
def test_a_script_that_cannot_be_checked(lab, text, code, words):
    lab.write("train.py", text)
    assert words in lab.onward("check", "train.py").finish(code)
