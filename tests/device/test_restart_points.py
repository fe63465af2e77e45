"""A restart is forked from just before the device's first use, whoever makes it."""

import pytest

from tests.faults.test_restart_points import launch, passed, weights

OPTIONS = ("--device", "sim:1", "--memory-cap", "1MiB")
BODY = """
    start()
    torch.manual_seed(5)
    assert not torch.sim.is_initialized()
    passed("data")
    {use}
    assert torch.sim.is_initialized() and torch.sim.current_device() == 1
    try:
        torch.empty(1 << 20, device="sim")
    except torch.OutOfMemoryError:
        passed("device")
    build()
    model[1].bias.data += torch.rand(1, device="sim")
    train({{2: kill, 7: fail}})
"""


@pytest.mark.parametrize("use", ["torch.ones(1).to('sim')", "run.prepare(torch.nn.ReLU())"])
def test_the_set_up_before_the_first_use_runs_once(lab, use):
    launch(lab, BODY.format(use=use), *OPTIONS).finish()

    assert passed(lab) == ["imports", "start", "data", *["device", "loop"] * 3]
    if "prepare" in use:  # The run gets the same bits with the device started at once.
        found, body = weights(lab), BODY.format(use=use).replace("assert not", "assert")
        launch(lab, body, *OPTIONS, "--restart", "early", CALM="1").finish()
        assert weights(lab) == found
