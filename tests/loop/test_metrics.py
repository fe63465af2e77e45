from types import SimpleNamespace

import pytest
import torch

from onward.loop.metrics import MetricLog


def logbook():
    attempt = SimpleNamespace(
        settings=SimpleNamespace(best=None), position=SimpleNamespace(step=0), catching_up_to=None
    )
    return MetricLog(attempt, on_best=pytest.fail), attempt.position


def test_a_tensor_on_a_device_is_not_read_until_the_rows_are_flushed():
    book, position = logbook()
    for step, shape in enumerate([(), (1, 1), (5,)]):
        position.step = step
        book.log({"x": torch.ones(shape, device="meta")})  # Reading one of these raises.
    with pytest.raises(RuntimeError, match="meta"):
        book.flush()


@pytest.mark.gpu
def test_logging_does_not_wait_for_the_gpu():
    book, _ = logbook()
    value = torch.ones((), device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        book.log({"x": value})
        value += 1
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert book.latest() == {"x": 1}
