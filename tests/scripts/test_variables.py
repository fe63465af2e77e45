"""Scripts as people write them: each ends the same after kills, or is told that it will not."""

import pytest

from onward.report.details import read_details
from onward.report.summary import summary_lines

EXACT = {
    "sums, lists and the best weights at module level": """
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.2)
        best, history, seen = float("inf"), [], 0
        for epoch in run.epochs(3):
            total = 0.0
            for batch in train:
                loss = step(batch)
                total += loss
                seen += len(batch[0])
            plateau.step(total)
            history.append((total, loss))
            if total + epoch < best:
                best, kept = total + epoch, copy.deepcopy(model.state_dict())
        report(model, best, kept, history, seen, epoch)
    """,
    "nested functions, closures and globals of functions": """
        calls = 0
        def counter():
            count = 0
            def advance():
                nonlocal count
                count += 1
                return count
            return advance
        def scale():
            global calls
            calls += 1
            return 1 + calls / 10
        def one_epoch(advance, steps):
            total = torch.zeros(())
            def add(loss):
                nonlocal steps
                steps += 1
                total.add_(loss * advance())
            for batch in train:
                add(step(batch, scale()))
            return total, steps
        def main():
            advance, steps, totals = counter(), 0, {}
            for epoch in run.epochs(3):
                totals[epoch], steps = one_epoch(advance, steps)
            report(model, totals, steps)
        main()
    """,
    "a trainer class with meters, a copied model and a class attribute": """
        class Meter:
            updates = 0
            def __init__(self):
                self.sum, self.values = 0.0, collections.deque(maxlen=3)
            def update(self, value):
                Meter.updates += 1
                self.sum += value
                self.values.append(value)
        class Trainer:
            def __init__(self):
                self.log, self.past, self.best_model = open("log", "a"), [], None
                self.by_name = collections.defaultdict(lambda: [0])
            def fit(self):
                for self.epoch in run.epochs(3):
                    self.one_epoch()
                    if self.epoch == 0:
                        self.best_model = copy.deepcopy(model).eval()
            def one_epoch(self):
                meter = Meter()
                record = meter.update
                for batch in train:
                    record(step(batch))
                    self.by_name[run.step % 3][0] += 1
                    print(meter.sum, file=self.log)
                self.past.append(meter)
        trainer = Trainer()
        trainer.fit()
        past = [(meter.sum, list(meter.values)) for meter in trainer.past]
        report(model, past, Meter.updates, trainer.by_name, trainer.best_model(torch.ones(4)))
    """,
    "a hidden state, and a moving average through data": """
        cell, hidden = nn.GRUCell(4, 3), torch.zeros(4, 3)
        other = torch.optim.Adam(cell.parameters())
        average, live = copy.deepcopy(model), model.state_dict()
        bank, rng = numpy.zeros((20, 20)), numpy.random.default_rng(1)
        for epoch in run.epochs(3):
            for batch in train:
                hidden = cell(batch[0], hidden.detach())
                other.zero_grad(); hidden.sum().backward(); other.step()
                bank[run.step, rng.integers(20)] = step(batch, 1 + hidden.mean().item())
                for mean, weight in zip(average.parameters(), model.parameters()):
                    mean.data.lerp_(weight.data, 0.1)
            if epoch == 0:
                not_copied = model.state_dict()
        report(model, cell, hidden, average, bank, live, not_copied)
    """,
    "a batch fetched ahead": """
        def ahead(loader):
            batches = iter(loader)
            held = next(batches)
            for following in batches:
                yield held
                held = following
            yield held
        seen = []
        for epoch in run.epochs(3):
            for index, batch in enumerate(ahead(train)):
                seen.append((index, step(batch)))
        report(model, seen)
    """,
    "a prefetcher object": """
        class Prefetcher:
            def __init__(self, loader):
                self.batches = iter(loader)
                self.preload()
            def preload(self):
                self.held = next(self.batches, None)
            def next(self):
                batch = self.held
                self.preload()
                return batch
        losses = []
        for epoch in run.epochs(3):
            prefetcher = Prefetcher(train)
            batch = prefetcher.next()
            while batch is not None:
                losses.append(step(batch))
                batch = prefetcher.next()
        report(model, losses)
    """,
    "enumerate with a start, through tqdm and a filtering generator": """
        from tqdm import tqdm
        def some(loader):
            for number, batch in enumerate(loader):
                if number != 1:
                    yield batch
                    yield batch
        seen = []
        for count, epoch in enumerate(tqdm(run.epochs(2)), 10):
            bar = tqdm(enumerate(some(train), 100 * epoch + 1))
            for index, batch in bar:
                bar.set_description(str(index))
                seen.append((count, index, step(batch, index)))
            for index, batch in enumerate(tqdm(train)):
                seen.append((count, index, step(batch, index)))
        report(model, seen)
    """,
    "islice, and a range that counts the batches": """
        seen, total = [], 0
        for epoch in run.epochs(2):
            for batch in itertools.islice(train, 3):
                seen.append(step(batch))
            batches = iter(train)
            for index in range(3):
                total += index * step(next(batches))
            del batches
        report(model, seen, total)
    """,
    "batches gathered for one update": """
        for epoch in run.epochs(3):
            batches = iter(train)
            while group := list(itertools.islice(batches, 2)):
                step([torch.cat(column) for column in zip(*group)])
        report(model)
    """,
    "code at the top of the epoch and between two passes": """
        size, previous, means = 1, None, []
        for epoch in run.epochs(2):
            size *= 2
            if previous is not None:
                means.append(previous)
            assert run.step == 6 * epoch
            losses, count = [], 0
            for batch in train:
                losses.append(step(batch))
                count += 1
            print(sum(losses) / count, max(losses))
            small = run.loader(torch.utils.data.Subset(data, range(4 + size * 2)), 4)
            for batch in small:
                previous = step(batch)
        report(model, means, size)
    """,
    "iterators in variables within run.steps": """
        def forever(loader):
            while True:
                yield from loader
        batches, counter = enumerate(forever(train)), itertools.count(5, 2)
        scales, order = iter([1 + n / 10 for n in range(12)]), iter([])
        for _, extra in zip(run.steps(12), range(3, 99)):
            if (choice := next(order, None)) is None:
                order = iter(torch.randperm(5).tolist())
            index, batch = next(batches)
            step(batch, next(scales) + index + next(counter) + extra + (choice or 0))
        report(model)
    """,
    "attributes outside a state_dict, and an inner optimizer": """
        import torchmetrics
        class Ramp(nn.Module):
            calls = 0
            def forward(self, x):
                self.calls += 1
                self.last = x.detach() + getattr(self, "last", 0)
                return x * self.calls + self.last
        class Wrapper(torch.optim.Optimizer):
            def __init__(self, weights):
                super().__init__(weights, {})
                self.inner = torch.optim.Adam(self.param_groups, lr=0.1)
            def step(self):
                self.inner.step()
        head = run.prepare(nn.Sequential(nn.Linear(4, 1), Ramp()))
        wrapper = Wrapper(head.parameters())
        mean, every = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        run.track(head=head, wrapper=wrapper, mean=mean, every=every)
        for epoch in run.epochs(3):
            for batch in train:
                fault(run.step)
                loss = run.update(wrapper, lambda b: head(b[0]).square().mean(), batch).loss
                mean.update(loss)
                every(loss)
        report(head, mean.compute(), every.compute())
    """,
    "pruning, growing and new layers": """
        from torch.nn.utils import prune
        for epoch in run.epochs(4):
            if epoch in (1, 2):
                prune.l1_unstructured(model[0], "weight", 0.3)
            for batch in train:
                step(batch)
            if epoch == 0:
                model.append(nn.Linear(1, 1))
                optimizer.add_param_group({"params": list(model[-1].parameters())})
            if epoch == 1:
                old = model[3].bias
                model[3].bias = optimizer.param_groups[0]["params"][3] = nn.Parameter(old.data * 2)
                del optimizer.state[old]
            if epoch == 2:
                prune.remove(model[0], "weight")
        report(model)
    """,
    "changes at the top of an epoch that cannot be made twice": """
        from torch.nn.utils import prune
        class Plan:
            size = 2
        plan, extra = Plan(), nn.Parameter(torch.ones(1))
        for epoch in run.epochs(3):
            plan.size *= 2
            if epoch == 0:
                prune.random_unstructured(model[0], "weight", 0.3)
            if epoch == 1:
                prune.remove(model[0], "weight")
                optimizer.add_param_group({"params": [extra]})
            for batch in run.loader(data, 16 // plan.size):
                step(batch, extra)
        report(model, extra)
    """,
    "a new optimizer and scheduler in mid-run": """
        scheduler = None
        for epoch in run.epochs(3):
            for batch in train:
                step(batch)
                if scheduler:
                    scheduler.step()
            if epoch == 0:
                optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
                scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        report(model)
    """,
    "a data set that no variable holds": """
        class Noisy(torch.utils.data.Dataset):
            strength = 1.0
            def __len__(self):
                return 16
            def __getitem__(self, index):
                return data[index][0] + self.strength * torch.randn(4), data[index][1]
        noisy = run.loader(Noisy(), 4, num_workers=1)
        for epoch in run.epochs(3):
            if epoch == 1:
                noisy.dataset.strength = 0.5
            for batch in noisy:
                step(batch)
        report(model)
    """,
    "a training and a validation phase in one loop": """
        loaders = {"train": train, "val": run.loader(data, 8)}
        best, hist = 9, []
        for epoch in run.epochs(3):
            for phase in ["train", "val"]:
                model.train(phase == "train")
                running, n = 0.0, 0
                for x, y in loaders[phase]:
                    fault(run.step)
                    optimizer.zero_grad()
                    with torch.set_grad_enabled(phase == "train"):
                        loss = (model(x) - y).square().mean()
                        if phase == "train":
                            loss.backward(); optimizer.step()
                    running += loss.item(); n += 1
                hist.append(running / n)
                if phase == "val" and running < best:
                    best, w = running, copy.deepcopy(model.state_dict())
        report(model, hist, best, w)
    """,
    "accumulation with a scaler that is not tracked": """
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        it = 0
        for epoch in run.epochs(3):
            tot = 0
            for i, (x, y) in enumerate(train):
                fault(run.step)
                loss = (model(x) - y).square().mean()
                scaler.scale(loss).backward()
                tot += loss
                it += 1
                if it % 3 == 0:
                    scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
            print(float(tot))
        report(model, scaler.get_scale(), tot.detach())
    """,
    "a weight average that begins in mid-run": """
        from torch.optim.swa_utils import AveragedModel, SWALR
        swa, sched = None, None
        for epoch in run.epochs(4):
            for b in train: step(b)
            if epoch == 0:
                swa = AveragedModel(model); sched = SWALR(optimizer, 0.001, 3)
            swa.update_parameters(model); sched.step()
        report(model, swa)
    """,
    "a model and an optimizer that are not tracked": """
        net = nn.Linear(4, 1); opt = torch.optim.Adam(net.parameters())
        for epoch in run.epochs(3):
            for i, (x, y) in enumerate(train):
                fault(run.step)
                (net(x) - y).square().mean().backward()
                if i % 2: opt.step(); opt.zero_grad()
        report(net)
    """,
    "an environment and a replay memory": """
        import gymnasium
        Transition = collections.namedtuple("Transition", "s a r")
        env = gymnasium.make("CartPole-v1"); obs, _ = env.reset(seed=1); env.action_space.seed(2)
        memory = collections.deque(maxlen=5); returns = []; ret = 0
        for t in run.steps(40):
            a = env.action_space.sample()
            nxt, r, done, cut, _ = env.step(a); ret += r
            memory.append(Transition(torch.tensor(obs), a, r)); obs = nxt
            if done: obs, _ = env.reset(); returns.append(ret); ret = 0
            s = torch.stack([m.s for m in random.sample(list(memory), min(2, len(memory)))])
            step((s, s[:, :1]))
        report(model, returns)
    """,
    "an iterator that is renewed when it ends": """
        it = iter(train); n = 0
        for _ in run.steps(12):
            try: b = next(it)
            except StopIteration:
                it = iter(train); b = next(it); n += 1
            step(b, 1 + n)
        report(model, n)
    """,
    "classes that a function defines, a heap and clocks": """
        import dataclasses, time, logging, pathlib, datetime, heapq
        def main():
            @dataclasses.dataclass(order=True)
            class Rec:
                loss: float
                path: pathlib.Path
            class Stop:
                def __init__(s): s.best = None; s.n = 0
                def __call__(s, v):
                    if s.best is None or v < s.best: s.best = v
                    else: s.n += 1
            log, stop, c = logging.getLogger("x"), Stop(), collections.Counter()
            top, seen = [], set()
            for epoch in run.epochs(3):
                t0 = time.time(); d = datetime.datetime.now()
                for b in train:
                    stop(loss := step(b))
                    heapq.heappush(top, Rec(loss, pathlib.Path(str(epoch))))
                    seen.add(run.step % 5)
                    c[epoch] += 1
                log.info("%s %s", time.time() - t0, d)
            report(model, stop.best, stop.n, [(r.loss, str(r.path)) for r in top], sorted(seen), c)
        main()
    """,
    "a hook that is added and removed": """
        acts = {}
        def hook(m, i, o): acts["o"] = o; return o * 0.5
        h = None
        for epoch in run.epochs(4):
            if epoch == 1: h = model[0].register_forward_hook(hook)
            if epoch == 2: h.remove(); model[0].requires_grad_(False); model[2].p = 0.5
            for b in train: step(b)
        report(model)
    """,
    "a parametrization that is added in mid-run": """
        for epoch in run.epochs(3):
            for b in train: step(b)
            if epoch == 0: torch.nn.utils.parametrizations.spectral_norm(model[0])
        report(model)
    """,
    "a teacher, an optimizer and a scheduler for each epoch": """
        for epoch in run.epochs(3):
            teacher = copy.deepcopy(model).eval()
            opt = torch.optim.Adam(model.parameters(), 0.01)
            sch = torch.optim.lr_scheduler.LambdaLR(opt, lambda n: 1 / (1 + n + epoch))
            for x, y in train:
                fault(run.step)
                run.update(opt, lambda: (model(x) - teacher(x) - y).square().mean()); sch.step()
        report(model)
    """,
    "batches cut by hand from a permutation": """
        X, Y = data.tensors
        for epoch in run.epochs(3):
            perm = torch.randperm(16); tot = 0
            for i in run.steps(4):
                idx = perm[4 * i : 4 * i + 4]; tot += step((X[idx], Y[idx]))
            X = X[perm]; Y = Y[perm]
        report(model, tot)
    """,
    "variables that share their lists with run.state": """
        last = []
        for epoch in run.epochs(3):
            first = current = run.state[f"top {epoch}"] = [len(last)]
            for batch in train:
                current.append(step(batch))
                last = current = run.state[run.step] = [run.step]
            first.append(epoch)
        report(model, {str(key): value for key, value in run.state.items()})
    """,
    "an early stop": """
        def fit():
            worse, log = 0, []
            for epoch in run.epochs(9):
                for batch in train:
                    log.append(step(batch))
                worse += 1
                if worse == 3:
                    break
            return epoch, log
        result = fit()
        fault("end")
        report(model, result)
    """,
}


@pytest.mark.parametrize("habit", EXACT)
def test_a_habit_resumes_exactly_and_raises_no_alarm(scripts, habit):
    kills = {
        "batches gathered for one update": (3, 5, 9),
        "an early stop": (6, "end"),
        "enumerate with a start, through tqdm and a filtering generator": (2, 5, 8, 10, 14),
    }
    scripts.assert_exact(EXACT[habit], kills.get(habit, (2, 4, 7, 10)))


NAMED = {
    "batches (itertools.cycle) is not saved. Write a generator with": """
        batches = itertools.cycle(train)
        for _ in run.steps(6):
            step(next(batches))
    """,
    "batches (an iterator of a plain DataLoader) is not saved. Make the loader with run.loader": """
        batches = iter(torch.utils.data.DataLoader(data, 2, shuffle=True))
        for _ in run.steps(6):
            step(next(batches))
    """,
    "(an iterator of a plain DataLoader) is not saved": """
        for _, batch in zip(run.steps(6), torch.utils.data.DataLoader(data, 2)):
            step(batch)
    """,
    "main.rates (the generator decay) is not saved. Keep its state in plain variables": """
        def decay():
            rate = 1.0
            while True:
                rate /= 2
                yield rate
        def main():
            rates = decay()
            for _ in run.epochs(2):
                for batch in train:
                    step(batch, next(rates))
        main()
    """,
    "(zip with the loader after another member) is not saved. Put the loader first": """
        for _ in run.epochs(2):
            for index, batch in zip(range(3), train):
                step(batch, index)
    """,
    "table._mgr (a pandas": """
        import pandas
        table = pandas.DataFrame(columns=["loss"])
        for _ in run.steps(3):
            table.loc[len(table)] = [step(data[:4])]
    """,
    "weigh (a function that was made in the loop) is not saved": """
        weigh = abs
        for number in run.steps(3):
            step(data[:4], weigh(number))
            weigh = lambda value: value + 1
    """,
}


@pytest.mark.parametrize("words", NAMED)
def test_what_cannot_be_kept_is_named_once_in_the_undisturbed_run(scripts, words):
    calm = scripts.run(NAMED[words])
    (warning,) = calm.warnings
    assert words in warning
    (event,) = calm.events("not_kept")
    assert event["step"] <= 1


def test_resume_at_epoch_is_the_remedy_for_what_lives_within_an_epoch(scripts):
    body = """
        for _ in run.epochs(3):
            scales = (random.random() for _ in range(9))
            for batch in train:
                step(batch, next(scales))
        report(model)
    """
    (warning,) = scripts.run(body).warnings
    assert "scales (the generator <genexpr>)" in warning and "--resume-at epoch" in warning
    _, killed = scripts.assert_exact(body, kills=(2, 7, 9), resume_at="epoch")
    assert {event["step"] for event in killed.events("checkpoint")} == {4, 8, 12}


def test_a_stop_under_resume_at_epoch_goes_back_to_the_top(scripts):
    body = """
        for _ in run.epochs(3):
            for batch in train:
                step(batch)
                if run.step == 5 and sys.argv[1:]:
                    os.kill(os.getpid(), 15)
        report(model)
    """
    stopped = scripts.write(body, resume_at="epoch")
    assert stopped.launch("stop") == 75
    assert stopped.events("checkpoint")[-1]["step"] == 4
    assert stopped.finish().report == scripts.run(body).report


def test_dead_and_unchanged_variables_are_not_stored(scripts):
    calm = scripts.run("""
        table, total = torch.randn(500_000), 0.0
        for _ in run.epochs(1):
            for batch in train:
                logits = torch.randn(500_000)
                window = table[run.step : run.step + 400_000] if run.step == 0 else window
                total += step(batch) + logits.mean().item() + window[0].item()
        report(total)
    """)
    assert sorted(calm.events("kept")[-1]["names"]) == ["total", "window"]
    sizes = [file.stat().st_size for file in calm.folder.glob("run/checkpoints/*/*.safetensors")]
    assert sizes and max(sizes) < 100_000


def test_a_value_from_the_command_line_takes_effect_in_mid_epoch(scripts):
    stopped = scripts.write(
        """
        import argparse
        def one_epoch(weight, used):
            doubled = 2 * weight
            for batch in train:
                step(batch)
                used.append((weight, doubled, args.weight, args.count))
                args.count += 1
        args, used = argparse.Namespace(weight=int(sys.argv[1]), count=0), []
        for _ in run.epochs(1):
            one_epoch(args.weight, used)
        report(used)
        """,
        kills=[2],
    )
    assert stopped.launch("1") == -9
    assert stopped.finish("3").report == [[[1, 2, 1, 0], [1, 2, 1, 1], [3, 6, 3, 2], [3, 6, 3, 3]]]


def test_a_raised_bound_goes_on_with_the_variables_of_the_cut_pass(scripts):
    body = """
        totals = {}
        for epoch in run.epochs(steps=int(sys.argv[1])):
            total = 0
            for index, batch in enumerate(train):
                total += index * step(batch)
            totals[epoch] = total
        report(model, totals)
    """
    raised = scripts.write(body).finish("6").finish("12")
    assert raised.report == scripts.write(body).finish("12").report


def test_variables_off_keeps_only_what_is_tracked(scripts):
    body = """
        model.calls = seen = 0
        for _ in run.epochs(1):
            for batch in train:
                step(batch)
                seen += 1
                model.calls += 1
        report(seen, model.calls)
    """
    assert scripts.run(body, kills=[3], variables="off").report == [1, 4]


FOLDS = """
    scores = []
    for fold in range(3):
        if fold:
            model = run.prepare(nn.Sequential(nn.Linear(4, 3 + fold), nn.Linear(3 + fold, 1)))
            optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
            run.track(model=model, optimizer=optimizer)
        for epoch in run.epochs(0):
            pass
        total = 0
        for epoch in run.epochs(1):
            for batch in train:
                total += step(batch)
        fault(f"after fold {fold}")
        scores.append((total, run.step))
        torch.save(model.state_dict(), run.dir / f"fold{fold}.pt")
    report(scores, [torch.load(run.dir / f"fold{fold}.pt") for fold in range(3)])
"""


def test_code_between_loops_sees_the_state_that_it_saw_the_first_time(scripts):
    calm, killed = scripts.assert_exact(FOLDS, kills=(2, "after fold 0", 4, 6, 10), keep=1)
    assert killed.finish().report == calm.report


def test_a_damaged_end_of_a_loop_is_named(scripts):
    killed = scripts.write(FOLDS, kills=[6])
    killed.launch()
    (killed.folder / "run/loops/1/manifest.json").unlink()
    assert any("loops/1 is damaged" in line for line in killed.finish().warnings)


RETRIED = """
    tries, losses = 0, []
    while tries < 3:
        try:
            for _ in run.epochs(2):
                for batch in train:
                    losses.append(step(batch))
                    if run.step == 6 and os.path.exists("broken"):
                        sys.argv[1:] or os.unlink("broken")
                        raise OSError
            break
        except OSError:
            tries += 1
    report(model, losses)
"""


def test_a_script_that_retries_by_itself_goes_back_with_its_variables(scripts):
    retried = scripts.write(RETRIED)
    (retried.folder / "broken").touch()
    assert retried.finish().report == scripts.run(RETRIED).report


def test_a_script_that_counts_its_failures_still_gives_up(scripts):
    hopeless = scripts.write(RETRIED.replace("tries, losses = 0", "tries, losses = -1"))
    (hopeless.folder / "broken").touch()
    assert "the run is not finished" in hopeless.finish("always").output


def test_show_lists_what_is_kept_and_what_is_not(scripts):
    calm = scripts.run("""
        batches, total = itertools.cycle(train), 0
        for _ in run.steps(3):
            total += step(next(batches))
            model[0].last = total
    """)
    lines = summary_lines(read_details(calm.folder / "run", "run"), everything=False)
    text = " ".join(" ".join(lines).split())
    assert "model.0.last, total" in text
    assert "batches (itertools.cycle). Write a generator" in text


def test_a_new_setting_that_the_loop_has_overruled_is_named(scripts):
    stopped = scripts.write(
        """
        import time
        rate, options, since = float(sys.argv[1]), {"decay": float(sys.argv[1])}, time.time()
        for _ in run.steps(4):
            step(data[:4], rate)
            rate, options["decay"], since = rate / 2, 0.0, max(since, time.time())
        report(rate)
        """,
        kills=[2],
    )
    stopped.launch("16")
    assert stopped.finish("1").report == [1]
    assert [line.partition(", but")[0] for line in stopped.warnings] == [
        "onward: the script sets rate to 1.0 where it was 16.0",
        "onward: the script sets options.decay to 1.0 where it was 16.0",
    ]


def test_an_object_that_raises_when_looked_into_does_not_end_the_run(scripts):
    calm = scripts.run("""
        class Odd:
            __slots__ = ("never_set",)
            def __getattr__(self, name):
                raise KeyError(name)
        odd = Odd()
        for _ in run.steps(2):
            step(data[:4], bool(odd))
    """)
    (warning,) = calm.warnings
    assert "the script's own state (reading it raised KeyError" in warning


def test_the_globals_of_another_module_are_kept(scripts):
    def launch(kills):
        script = scripts.write(
            """
            import engine
            for _ in run.epochs(2):
                engine.one_epoch(step, train)
            report(model, engine.steps)
            """,
            kills,
        )
        (script.folder / "engine.py").write_text(
            "steps = 0\ndef one_epoch(step, loader):\n    global steps\n"
            "    for batch in loader:\n        steps += 1\n        step(batch, steps)\n"
        )
        return script.finish().report

    assert launch([2, 5]) == launch([])


def test_what_is_tracked_after_the_last_loop_does_not_spoil_the_run(scripts):
    calm = scripts.run("""
        for _ in run.steps(2):
            step(data[:4])
        run.track(late=nn.Linear(1, 1))
        run.save()
    """)
    assert "late was tracked after the last loop" in calm.warnings[0]
    calm.finish()


def test_steps_that_only_a_captured_graph_makes_are_saved(scripts):
    """Replaying a graph calls no hook and raises no version, like these writes through `data`."""
    body = """
        head = nn.Linear(4, 1)
        replayed = torch.optim.SGD(head.parameters(), 0.1)
        head(data[:][0]).mean().backward()
        replayed.step()
        run.track(head=head, replayed=replayed)
        for _ in run.steps(12):
            fault(run.step)
            head.bias.grad.data.copy_(torch.rand(1))
            head.bias.data.sub_(head.bias.grad)
        report(head)
    """
    _, killed = scripts.assert_exact(body)
    assert [entry["step"] for entry in killed.events("checkpoint")] == list(range(1, 13))
