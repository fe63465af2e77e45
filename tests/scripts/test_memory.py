"""Under a real limit on memory: no sample that fits is lost, and no buffer is taken for a leak."""

import pytest

CAP = """
import ctypes, psutil, resource
MB = 1 << 20
ctypes.CDLL(None).mallopt(-3, MB)  # Freed samples go back to the system, as larger ones do anyway.
cap = psutil.Process().memory_info().data + 200 * MB
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
"""
VOLUMES = """
def volume(index):
    if index == {broken}:
        raise FileNotFoundError
    size = {size} * MB if index != {huge} else 1 << 40
    return torch.empty(size, dtype=torch.uint8), index, torch.rand(4)

class Indexed:
    __len__ = lambda self: {count}
    __getitem__ = lambda self, index: volume(index)

class Stream(torch.utils.data.IterableDataset):
    __iter__ = lambda self: map(volume, range({count}))

def loss_fn(batch):
    fault(run.step)
    return model(batch[2]).mean(), {{}}, batch[1]

loader, seen = run.loader({loader}), []
for _ in run.epochs(1):
    for batch in loader:
        seen += run.update(optimizer, loss_fn, batch, count={count_of}).outputs.tolist()
report(seen, model)
"""
USUAL = {"size": 20, "count": 12, "broken": -1, "huge": -1, "count_of": None}
CASES = {
    "reading": {"loader": "Indexed(), 12", "broken": 3, "huge": 7},
    "collating": {"loader": "Indexed(), 6", "count_of": "lambda b: len(b[1])"},
    "a collate function": {
        "loader": "Indexed(), 8, collate_fn=lambda s: torch.utils.data.default_collate(s)",
        "count": 8,
    },
    "the batch before": {"loader": "Indexed(), 1", "size": 70, "count": 3},
    "loader workers": {"loader": "Indexed(), 12, num_workers=1"},
    "shards": {"loader": "onward.Shards([0], lambda _: Indexed()), 12"},
    "a stream": {"loader": "Stream(), 12", "broken": 3},
    "a stream in a worker": {"loader": "Stream(), 12, num_workers=1"},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_batch_too_large_to_hold_is_read_in_pieces(scripts, case):
    given = USUAL | CASES[case]
    calm = scripts.run(CAP + VOLUMES.format(**given))

    left_out = (given["broken"], given["huge"])
    assert calm.report[0] == [n for n in range(given["count"]) if n not in left_out], calm.output
    assert any(decision.get("read_in_pieces") for decision in calm.events("out_of_memory"))


@pytest.mark.slow
def test_reading_in_pieces_is_replayed_where_the_batch_would_now_fit(scripts):
    body = VOLUMES.format(**USUAL | {"loader": "Indexed(), 6"})
    body = body.replace("fault(run.step)", "fault(int(batch[1][-1]))")
    capped_once = CAP.replace("200 * MB", "(200 if os.path.exists('kill-11') else 4000) * MB")

    killed = scripts.run(capped_once + body, kills=[11], lanes=2)
    assert killed.report == scripts.run(CAP + body, lanes=2).report


GROWING = """
kept = collections.deque(maxlen={most})
{keep}
for number in run.steps(30):
    kept.append(torch.empty(8 * MB, dtype=torch.uint8))
    step(data[:4])
    import time; time.sleep(0.002)
"""


@pytest.mark.parametrize(
    ("keep", "most", "is_leak"),
    [("", 19, False), ("run.state['buffer'] = kept", 20, False), ("", 23, True)],
)
def test_only_unsaved_growth_that_uses_the_memory_up_is_a_leak(scripts, keep, most, is_leak):
    body = CAP + GROWING.format(keep=keep, most=most)
    output = scripts.run(body, variables="off", save_every="1h").output

    assert ("memory has grown by" in output) == is_leak, output


def test_a_snapshot_holds_on_to_no_tensor_that_the_script_has_dropped(scripts):
    body = """
        import gc, weakref
        gc.disable()
        for number in run.steps(4):
            dropped = number and weakref.ref(run.state["newest"])
            run.state["newest"] = torch.ones(1)
            assert not (dropped and dropped() is not None)
            step(data[:4])
    """
    assert len(scripts.run(body, variables="off").events("checkpoint")) == 4


def test_a_list_that_is_never_read_is_not_saved(scripts):
    calm, _ = scripts.assert_exact(
        """
        hoard, losses = [], []
        def main():
            graphs = []
            for _ in run.steps(4):
                losses.append(step(data[:4])); hoard.append(1); graphs.append(2)
        main()
        report(losses)
        """,
        kills=[2],
    )
    assert {name for event in calm.events("kept") for name in event["names"]} == {"losses"}
