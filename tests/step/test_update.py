"""`run.update` and `run.evaluate`, also where memory runs out or numbers go wrong."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils.rnn import pad_sequence

import onward
from onward.tensors.gradients import Precision, flag_nonfinite
from onward.tensors.memory import is_out_of_memory
from onward.worker.start import end_current_run
from tests.faults.harness import events
from tests.loop.workload import Noisy, digest, loss_of, network

LENGTHS = [3, 9, 1, 4, 30, 2, 5, 7, 6, 2, 8]


def exhaust():
    """A real failure of the CPU allocator."""
    torch.empty(1 << 50)


def texts(lengths=LENGTHS):
    return [torch.full((length,), index + 1) for index, length in enumerate(lengths)]


def padded(samples):
    return pad_sequence(samples, batch_first=True)


def tokens(batch):
    return (batch > 0).sum()


def language_model(run):
    model = run.prepare(nn.Sequential(nn.Embedding(64, 4), nn.Linear(4, 64)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    run.track(model=model, optimizer=optimizer)
    return model, optimizer


def token_loss(model, batch):
    return F.cross_entropy(model(batch).flatten(0, 1), batch.flatten(), ignore_index=0)


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("where", ["nowhere", "forward", "backward", "collate"])
@pytest.mark.parametrize("cost", [None, len])
def test_lanes_and_pieces_give_the_gradient_of_the_whole_batch(start, lanes, where, cost):
    run = start(lanes=lanes)
    model, optimizer = language_model(run)
    reference = copy.deepcopy(model)
    expected = token_loss(reference, padded(texts()))
    expected.backward()

    def collate(samples):
        batch = padded(samples)
        return exhaust() if where == "collate" and batch.numel() > 40 else batch

    def loss_fn(batch):
        if batch.numel() > 40 and where == "forward":
            exhaust()
        hidden = model[0](batch)
        if batch.numel() > 40 and where == "backward":  # The last layer has its gradient by then.
            hidden.register_hook(lambda _: exhaust())
        loss = F.cross_entropy(model[1](hidden).flatten(0, 1), batch.flatten(), ignore_index=0)
        return loss, {"again": loss}, batch[:, 0]

    for _ in run.epochs(1):
        for batch in run.loader(texts(), len(LENGTHS), collate_fn=collate, cost=cost):
            result = run.update(optimizer, loss_fn, batch, count=tokens)

    assert result.applied
    assert result.outputs.tolist() == [*range(1, 12)]
    assert result.loss == result.metrics["again"] == pytest.approx(expected.item())
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    assert bool(events(run.dir, "split")) == (where != "nowhere")


def test_the_limit_is_learned_survives_a_resume_and_is_probed_upward(start):
    lengths = [40 if index % 12 == 0 else 5 for index in range(48)]

    def launch(epochs, room):
        run = start(variables="off")  # Or `tried` would be restored too.
        model, optimizer = language_model(run)
        tried = []

        def loss_fn(batch):
            tried.append(tuple(batch.shape))
            return exhaust() if batch.numel() > room else token_loss(model, batch)

        train = run.loader(texts(lengths), 4, collate_fn=padded, cost=len)
        for _ in run.epochs(epochs):
            for batch in train:
                run.update(optimizer, loss_fn, batch, count=tokens)
        return tried

    assert launch(1, 100).count((4, 40)) == 1
    again = launch(2, 100)
    assert (4, 40) not in again
    assert again.count((4, 5)) == 8
    assert launch(8, 1000)[-3:] == [(4, 40), (4, 5), (4, 5)]


def test_a_sample_that_never_fits_is_named_once_and_spoils_no_other_batch(start, capsys):
    run = start()
    model = run.prepare(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run.track(model=model, optimizer=optimizer)
    train, pieces = run.loader(Noisy(24), 8), []

    def loss_fn(batch):
        return exhaust() if 10 in batch[2] else (*loss_of(model)(batch), [batch[2].tolist()])

    for _ in run.epochs(2):
        for batch in train:
            pieces += run.update(optimizer, loss_fn, batch).outputs
    end_current_run()

    assert pieces == [[*range(8)], [8, 9, *range(11, 16)], [*range(16, 24)]] * 2
    messages = capsys.readouterr().err
    assert messages.count("sample 10 of train does not fit in memory even alone") == 1
    assert "1 sample of train skipped 2 times (index 10)" in messages


class Holey(Noisy):
    def __init__(self, size, holes):
        super().__init__(size)
        self.holes = holes

    def __getitem__(self, index):
        if index in self.holes:
            raise FileNotFoundError(f"no/{index}.png")
        return super().__getitem__(index)


@pytest.mark.parametrize(
    ("size", "holes", "settings", "error"),
    [
        (40, range(0, 40, 4), {}, None),
        (1200, range(0, 1200, 100), {}, None),
        (44, range(0, 44, 4), {}, "Too many bad samples: 11 of 44"),
        (40, [7], {"max_bad_samples": 0}, "sample 7 of train cannot be read"),
        (10**6, range(10**6), {}, "None of the last 16 samples.*no/15.png"),
    ],
)
def test_unreadable_samples_are_skipped_within_the_allowance(start, size, holes, settings, error):
    run, seen = start(**settings), []

    def train():
        for _ in run.epochs(1):
            for batch in run.loader(Holey(size, holes), 8):
                seen.extend(batch[2].tolist())

    if error:
        with pytest.raises(onward.OnwardError, match=error):
            train()
    else:
        train()
        assert seen == [index for index in range(size) if index not in holes]
        assert len(events(run.dir, "unreadable_sample")) == len(holes)


def test_nothing_fits_fails_quickly(start):
    run = start()
    _, optimizer = language_model(run)
    with pytest.raises(onward.OnwardError, match="does not fit in memory even alone"):
        for _ in run.epochs(1):
            for batch in run.loader(range(10**6), 8):
                run.update(optimizer, lambda _: exhaust(), batch)
    assert run.step <= 2


@pytest.mark.parametrize("edit", [lambda x: x.add_(1), lambda x: x + 1, lambda x: x])
def test_only_an_unchanged_batch_is_split(start, edit):
    run = start()
    model = run.prepare(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loss_fn = lambda batch: exhaust() if len(batch[0]) > 1 else loss_of(model)(batch)  # noqa: E731
    x, y, index = next(iter(run.loader(Noisy(), 4)))
    before = x.clone()
    edited = edit(x)
    if torch.equal(edited, before):  # In pieces of one sample, which batch norm would refuse.
        assert run.update(optimizer, loss_fn, (edited, y, index)).count == 4
    else:
        with pytest.raises(RuntimeError, match="allocate memory"):
            run.update(optimizer, loss_fn, (edited, y, index))


def test_evaluation_counts_each_sample_once_and_gives_the_modes_back(start):
    run = start(lanes=2)
    model, _ = language_model(run)
    model[1].eval()
    val = run.loader(texts(), 4, collate_fn=padded, shuffle=True, drop_last=True, training=False)

    def fn(batch):
        assert not model[0].training
        assert not torch.is_grad_enabled()
        return exhaust() if batch.numel() > 30 else (token_loss(model, batch), {}, batch[:, 0])

    before = torch.get_rng_state()
    result = run.evaluate(fn, val, count=tokens)

    assert torch.equal(torch.get_rng_state(), before)
    assert (model[0].training, model[1].training) == (True, False)
    assert result.outputs.tolist() == [*range(1, 12)]
    assert result.loss == pytest.approx(token_loss(model, padded(texts())).item())
    assert run.evaluate(fn, val, limit=1).count == 4


def test_every_lane_starts_from_the_steps_buffers_and_the_first_lanes_are_kept(start):
    run = start(lanes=2)
    model = run.prepare(nn.BatchNorm1d(1, momentum=0.5))
    batch = next(iter(run.loader(torch.tensor([[1.0], [3.0], [10.0], [20.0]]), 4)))
    with pytest.raises(onward.UsageError, match=r"run\.lanes"):
        batch[0]
    starts = []

    def loss_fn(x):
        starts.append((model.running_mean.item(), torch.rand(()).item()))
        return model(x).sum()

    run.update(torch.optim.SGD(model.parameters()), loss_fn, batch)
    assert [mean for mean, _ in starts] == [0, 0]
    assert starts[0][1] != starts[1][1]
    assert model.running_mean.item() == 1


@pytest.mark.parametrize("spoilt", ["loss", "gradient"])
def test_a_non_finite_update_is_skipped_and_one_that_keeps_coming_is_fatal(start, spoilt):
    run = start()
    model = run.prepare(network())
    optimizer = torch.optim.Adam(model.parameters())
    run.track(model=model, optimizer=optimizer)

    def loss_fn():
        loss = model(torch.randn(4, 6)).sum()
        if run.step == 2 or run.step >= 5:
            return loss * torch.nan if spoilt == "loss" else (loss * 0).sqrt()
        return loss

    with pytest.raises(onward.OnwardError, match=f"The {spoilt} is non-finite .* first at step 5"):
        for step in run.steps(99):
            before = digest([model.state_dict(), optimizer.state_dict()])
            applied = run.update(optimizer, loss_fn).applied
            assert applied == (step in (0, 1, 3, 4))
            assert applied == (digest([model.state_dict(), optimizer.state_dict()]) != before)
    assert step == 15


def test_clipping_and_precision(start):
    run = start(precision="bf16")
    model = run.prepare(nn.Linear(2, 2))
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0), torch.ones(1, 2)

    def loss_fn(x):
        assert model(x).dtype == torch.bfloat16
        return model(x).sum()

    run.update(optimizer, loss_fn, x, clip=0.5)
    assert torch.cat([p.grad.flatten() for p in model.parameters()]).norm() == pytest.approx(0.5)
    run.update(optimizer, loss_fn, x, clip=lambda ps: nn.utils.clip_grad_value_(ps, 0.25))
    assert model.bias.grad.tolist() == [0.25, 0.25]
    by_hand = model(x / 3)
    assert by_hand.dtype == torch.float32
    assert torch.equal(by_hand, by_hand.bfloat16().float())


def test_fp16_finds_its_scale_and_the_true_gradient(start):
    run = start(precision="fp16")
    model = run.prepare(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    loss_fn = lambda: model(torch.ones(1, 2)).float().sum() * 4  # noqa: E731

    assert [run.update(optimizer, loss_fn).applied for _ in run.steps(4)] == [False] * 3 + [True]
    assert model.bias.grad.item() == 4
    assert not events(run.dir, "nonfinite_update")


@pytest.mark.parametrize(
    "message",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB.",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":844',
        "MPS backend out of memory (MPS allocated: 9 GB)",
    ],
)
def test_each_backends_words_for_running_out_are_known(message):
    assert is_out_of_memory(RuntimeError(message))
    assert not is_out_of_memory(ValueError(message))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access"))


def test_a_retry_puts_tracked_generators_and_other_optimizers_gradients_back(start):
    run, generator = start(), torch.Generator()
    body, head = run.prepare(nn.Linear(1, 1)), run.prepare(nn.Linear(1, 1))
    first, second = (torch.optim.SGD(part.parameters(), lr=0) for part in (body, head))
    run.track(body=body, head=head, first=first, second=second, generator=generator)
    draws = []

    def loss_fn(x):
        draws.append(torch.rand((), generator=generator))
        hidden = body(x)
        hidden.register_hook(lambda _: exhaust() if len(x) == 4 else None)
        return head(hidden).mean()

    run.update(first, loss_fn, next(iter(run.loader(torch.ones(4, 1), 4))), clip=0)
    assert draws[0] == draws[1] != draws[2]
    assert head.bias.grad.item() == 1
    assert body.bias.grad.item() == head.weight.item()


@pytest.mark.parametrize("with_dense", [False, True])
def test_clipping_takes_sparse_gradients(start, with_dense):
    run = start()
    model = nn.Sequential(nn.Embedding(5, 3, sparse=True), *[nn.Linear(3, 1)][:with_dense])
    reference, rows = copy.deepcopy(model), torch.tensor([1, 1, 1, 4])
    reference[0].sparse = False
    reference(rows).square().sum().backward()
    assert nn.utils.clip_grad_norm_(reference.parameters(), 0.01) > 0.01
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run.track(model=model, optimizer=optimizer)

    for _ in run.steps(1):
        run.update(optimizer, lambda: model(rows).square().sum(), clip=0.01)

    assert model[0].weight.grad.is_sparse
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.to_dense(), theirs.grad)


@pytest.mark.parametrize("bad", [None, torch.inf, torch.nan])
def test_gradients_of_every_type_are_unscaled_and_checked_together(bad):
    kinds = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64]
    for spoilt in kinds if bad else [None]:
        tensors = [torch.tensor([8, bad if k == spoilt else 6e4]).to(k) for k in kinds]
        others = [torch.empty(0, dtype=torch.bfloat16), torch.full((2,), 8.0).to_sparse()]
        assert flag_nonfinite(tensors + others, torch.device("cpu"), 4.0) == bool(bad)
        assert [tensor[0] for tensor in [*tensors, others[1]]] == [2] * 6


def test_a_loss_that_a_gpu_refuses_under_autocast_is_explained():
    with FakeTensorMode(), warnings.catch_warnings(action="ignore"):  # of having no CUDA
        chance = torch.rand(3, device="cuda")

        def loss_fn():
            torch.set_autocast_enabled("cuda", True)
            return F.binary_cross_entropy(chance, chance)

        with pytest.raises(onward.UsageError, match="BCEWithLogitsLoss"):
            Precision("bf16", chance.device).call(loss_fn)
