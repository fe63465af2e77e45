from types import SimpleNamespace

import pytest
import torch

from onward.loop.metrics import MetricLog


def metric_log():
    attempt = SimpleNamespace(
        settings=SimpleNamespace(best=None), position=SimpleNamespace(step=0), resume_target=None
    )
    return MetricLog(attempt), attempt.position


def test_a_tensor_on_a_device_is_not_read_until_the_rows_are_flushed():
    log, position = metric_log()
    for step, shape in enumerate([(), (1, 1), (5,)]):
        position.step = step
        log.log({"x": torch.ones(shape, device="meta")})  # Reading one of these raises.
    with pytest.raises(RuntimeError, match="meta"):
        log.flush()


@pytest.mark.gpu
def test_logging_does_not_wait_for_the_gpu():
    log, _ = metric_log()
    value = torch.ones((), device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        log.log({"x": value})
        value += 1
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert log.latest() == {"x": 1}
