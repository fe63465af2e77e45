"""The script's own files: handles that a data set opens, mapped arrays, and its outputs."""

import shutil

import pytest

LAZY = """
    import sqlite3, h5py
    rows = numpy.arange(80, dtype="f").reshape(16, 5) / 80
    if not os.path.exists("rows.h5"):
        with h5py.File("rows.h5", "w") as file:
            file["rows"] = rows

    class Reader:
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")

        def __getitem__(self, index):
            return rows[self.connection.execute("select ?", [index]).fetchone()[0]]

    class Lazy(torch.utils.data.Dataset):
        def __init__(self):
            self.source, self.shard, self.shards, self.scale, self.reads = None, -1, {{}}, 1, 0

        def open(self, shard):
            self.source = {source}
            self.shards[shard] = {source}

        def __len__(self):
            return 16

        def __getitem__(self, index):
            if index // 12 != self.shard:
                self.open(index // 12)
                self.shard = index // 12
            self.reads += 1
            row = self.source[index] * self.scale + self.reads / 100
            return row[:4], row[4:]

    lazy = run.loader(Lazy(), 4, shuffle=True)
    for epoch in run.epochs(3):
        for batch in lazy:
            step(batch)
        lazy.dataset.scale += 1
    report(model)
"""


@pytest.mark.parametrize("source", ['h5py.File("rows.h5")["rows"]', "Reader()"])
def test_a_data_set_opens_its_handle_again(scripts, source):
    pytest.importorskip("h5py")

    scripts.assert_exact(LAZY.format(source=source))


def test_so_does_one_whose_loader_is_made_in_each_epoch(scripts):
    pytest.importorskip("h5py")
    body = LAZY.format(source="Reader()").replace("lazy.dataset", "dataset")
    body = body.replace("lazy = run.loader(Lazy(), 4, shuffle=True)", "dataset = Lazy()")

    scripts.assert_exact(body.replace("in lazy:", "in run.loader(dataset, 4, shuffle=True):"))


def test_a_handle_that_the_loop_gives_to_a_data_set_is_named_and_never_hollow(scripts):
    pytest.importorskip("h5py")
    body = LAZY.format(source="rows").replace(
        "lazy.dataset.scale += 1", 'lazy.dataset.extra = h5py.File("rows.h5")["rows"]'
    )
    body = body.replace("step(batch)", 'step(batch, len(getattr(lazy.dataset, "extra", rows)))')

    killed = scripts.run(body, kills=[6])

    assert "dataset.extra (a h5py._hl.dataset.Dataset) is not saved" in killed.warnings[0]


def test_a_memmap_that_the_loop_writes_to_is_put_back(scripts):
    body = """
        mode = "r+" if os.path.exists("sums") else "w+"
        sums = numpy.memmap("sums", "d", mode, shape=3)
        for epoch in run.epochs(3):
            losses = numpy.memmap(f"losses-{epoch}", "d", "w+", shape=4)
            for index, batch in enumerate(train):
                sums[1] += 1  # The kill comes after this, and so leaves the file ahead.
                losses[index] = step(batch, 1 + float(sums[0]))
                sums[0] += losses[index] / 10
        report(model, *(numpy.fromfile(name) for name in ["sums", "losses-0", "losses-1"]))
    """
    scripts.assert_exact(body)


def test_a_copy_of_a_run_writes_to_its_own_memmap(scripts):
    body = """
        for index in run.steps(8):
            if index == 0:
                losses = numpy.memmap(run.dir / "losses", "d", "w+", shape=8)
            losses[index] = step(data[:4])
    """
    first, second = scripts.write(body, kills=[4]), scripts.write(body)
    first.launch()
    before = (first.folder / "run/losses").read_bytes()
    shutil.copytree(first.folder / "run", second.folder / "run")

    second.finish()

    assert (first.folder / "run/losses").read_bytes() == before
    after = (first.finish().folder / "run/losses").read_bytes()
    assert (second.folder / "run/losses").read_bytes() == after != before


LARGE = """
    for number in range(2):
        if not os.path.exists(f"{number}.npy"):
            shard = numpy.lib.format.open_memmap(f"{number}.npy", "w+", "d", (3 << 20,))
            shard[:20] = numpy.arange(20) + number
            del shard
    shard = None
    for index in run.steps(12):
        if index % 6 == 0:
            shard = numpy.load(f"{index // 6}.npy", mmap_mode="r")[3:]
        step(data[:4], float(shard[index]))
    report(model)
"""


def test_a_large_memmap_is_mapped_again_and_not_copied(scripts):
    _, killed = scripts.assert_exact(LARGE)

    assert max(p.stat().st_size for p in killed.folder.rglob("*.safetensors")) < 1 << 20


def test_a_mapped_file_that_is_gone_is_named(scripts):
    outcome = scripts.write(LARGE.replace("range(2)", "range(2 - len(sys.argv[1:]))"), kills=[8])
    outcome.launch()
    (outcome.folder / "1.npy").unlink()

    assert outcome.launch("without") == 1
    assert "1.npy is gone or has shrunk" in outcome.output


@pytest.mark.parametrize("writes", [True, False])
def test_writes_to_a_large_memmap_are_named_and_the_remedy_works(scripts, writes):
    body = f"""
        mode = "r+" if os.path.exists("bank") else "w+"
        bank = numpy.memmap("bank", "d", mode, shape=3 << 20)
        # remedy
        for epoch in run.epochs(2):
            for batch in train:
                loss = step(batch, 1 + float(bank[0]))
                if {writes}:
                    bank[0] += loss / 10
                    bank.flush()
        report(model)
    """
    warnings = scripts.run(body).warnings

    assert ["bank (a large memmap" in warning for warning in warnings] == [True] * writes
    if writes:
        scripts.assert_exact(body.replace("# remedy", "run.track(bank=bank)"), kills=[5])


@pytest.mark.parametrize("mode", "wa")
def test_a_file_that_a_resume_would_empty_is_named_at_once(scripts, mode):
    body = f"""
        with open("settings.txt", "w") as settings:
            settings.write("the same each time")
        log = open("losses.csv", "{mode}")
        for epoch in run.epochs(2):
            print(sum(map(step, train)), file=log, flush=True)
    """
    killed = scripts.run(body, kills=[6])

    if mode == "w":
        [warning] = killed.warnings
        assert "losses.csv anew" in warning and killed.events("script_files_lost")
    else:
        assert not killed.warnings and (killed.folder / "losses.csv").read_text().count("\n") == 2


STAMPED = """
    import argparse, tempfile
    unpacked = tempfile.mkdtemp(dir=".")  # Its name changes too, but the loop only reads it.
    os.makedirs("out", exist_ok=True)
    options = argparse.Namespace(out=f"out/try{len(os.listdir('out'))}{''.join(sys.argv[1:])}")
    best = f"{options.out}/best.pt"
    for epoch in run.epochs(2):
        for batch in train:
            step(batch, len(os.listdir(unpacked)) + 1)
        os.makedirs(options.out, exist_ok=True)
        torch.save(model.state_dict(), best)
"""


def test_an_output_folder_that_a_resume_names_anew_is_told_of(scripts):
    assert not scripts.run(STAMPED, kills=[2]).warnings  # Nothing has been written yet.

    [warning] = scripts.run(STAMPED, kills=[6]).warnings

    assert "sets options.out to" in warning and "out/try1, but" in warning
    assert "out/try0. To keep" in warning


@pytest.mark.parametrize("is_asked_for", [True, False])
def test_another_folder_is_no_news_if_it_is_asked_for_or_the_old_is_gone(scripts, is_asked_for):
    outcome = scripts.write(STAMPED, kills=[6])
    outcome.launch()
    if not is_asked_for:
        shutil.move(outcome.folder / "out/try0", outcome.folder / "out/elsewhere")

    outcome.finish(*["other"] * is_asked_for)

    assert "now sets" not in outcome.output
