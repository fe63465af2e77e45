"""Cells of the real IPython, interrupted by a real SIGINT."""

import re

import pytest

SHELL = """
    import os, signal, sys
    from IPython.core.interactiveshell import InteractiveShell
    from training import report

    os.environ["IPYTHONDIR"] = os.path.abspath("ipython")
    shell = InteractiveShell.instance()
    os.environ |= {f"AT_{word.rstrip('!')}": str(1 + word.count("!")) for word in sys.argv[2:]}

    def interrupt(step):
        for _ in range(int(os.environ.pop(f"AT_{step}", 0))):
            signal.raise_signal(signal.SIGINT)

    SET_UP = '''
    import torch, onward
    run = onward.start(device="cpu", save_every="1steps", tensorboard=False)
    data = torch.utils.data.TensorDataset(torch.randn(16, 4), torch.randn(16, 1))
    model = run.prepare(torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = run.loader(data, 4, shuffle=True)
    run.track(model=model, optimizer=optimizer)
    loss_fn = lambda b: (model(b[0]) - b[1]).square().mean()
    '''
    LOOP = '''
    losses, count = [], 0
    for epoch in run.epochs(3):
        total = 0.0
        for batch in loader:
            total += run.update(optimizer, loss_fn, batch).loss
            count += 1
            trained.append(run.step)
            interrupt(run.step)
        losses.append(total)
    '''

    class Log:
        append = staticmethod(lambda step: print("trained", step))

    shell.user_ns.update(interrupt=interrupt, trained=Log)
    is_one_cell = sys.argv[1] == "one"
    shell.run_cell("" if is_one_cell else SET_UP, store_history=True)
    cell = SET_UP + LOOP if is_one_cell else LOOP
    while error := shell.run_cell(cell, store_history=True).error_in_exec:
        assert type(error) is KeyboardInterrupt, error
        cell = cell if is_one_cell else "# edited\\n" + cell
    names = shell.user_ns
    report([names["losses"], names["count"], names["model"][1].weight.tolist()])
"""


@pytest.mark.parametrize("cells", ["one", "two"])
def test_an_interrupted_cell_goes_on_when_it_runs_again(project, cells):
    calm, hit = project("calm", {"train.py": SHELL}), project("hit", {"train.py": SHELL})
    calm.python(cells)
    output = hit.python(cells, "1", "3", "6!", "9")
    assert output.count("onward: stopped and saved at step") == 3
    assert len(re.findall(r"(?m)^trained \d", output)) == 12 + 1  # A second SIGINT ends its step.
    assert hit.report == calm.report
    assert [folder.name for folder in hit.folder.glob("runs/*/*")] == ["000"]
