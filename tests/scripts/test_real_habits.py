"""Habits met in public training scripts, each reduced to a few lines."""

import pytest

WAITING_GRAPHS = {
    "model.choices": """
        Choice = collections.namedtuple("Choice", "score value")
        model.choices = []
        for episode in run.epochs(3):
            for turn in run.steps(4):
                fault(run.step)
                score = model(torch.randn(4))
                model.choices.append(Choice(score, score * 2))
            optimizer.zero_grad()
            sum(score * value for score, value in model.choices).backward()
            optimizer.step()
            del model.choices[:]
        report(model)
    """,
    "loss": """
        for epoch in run.epochs(3):
            loss = 0
            for index, (x, y) in enumerate(train):
                fault(run.step)
                loss += (model(x) - y).square().mean()
                if index % 2:
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    loss = 0
        report(model)
    """,
    "scores": """
        scores = torch.zeros(4)
        for episode in run.epochs(3):
            for turn in run.steps(4):
                fault(run.step)
                scores[turn] = model(torch.randn(4))[0]
            scores.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            scores.detach_()
        report(model)
    """,
}


@pytest.mark.parametrize("name", WAITING_GRAPHS)
def test_a_graph_that_spans_steps_is_named_once_and_the_remedy_works(scripts, name):
    [warning] = scripts.run(WAITING_GRAPHS[name]).warnings
    assert f"not be exact: {name} (the autograd graph" in warning
    assert warning.endswith("or use --resume-at epoch.")
    scripts.assert_exact(WAITING_GRAPHS[name], kills=(5, 11), resume_at="epoch")


def test_graphs_that_no_backward_goes_through_again_are_no_fault(scripts):
    body = """
        cell = nn.LSTMCell(4, 1)
        run.track(cell=cell)
        history = []
        for epoch in run.epochs(3):
            hidden, total = (torch.zeros(4, 1), torch.zeros(4, 1)), 0
            for x, y in train:
                fault(run.step)
                hidden = cell(x, tuple(part.detach() for part in hidden))
                loss = (hidden[0] - y).square().mean()
                cell.zero_grad()
                loss.backward()
                for weight in cell.parameters():
                    weight.data.add_(weight.grad, alpha=-0.1)
                total += loss
                history.append(model(x).mean())
        report(cell, total, history)
    """
    scripts.assert_exact(body, kills=(5, 11))


def test_what_is_assigned_under_autocast_or_no_grad_is_not_kept(scripts):
    body = """
        import contextlib
        for epoch in run.epochs(3):
            for batch in train:
                step(batch)
                with torch.no_grad(), torch.autocast("cpu", enabled=False):
                    logits = model(batch[0])
                with contextlib.suppress(ZeroDivisionError), torch.no_grad():
                    ratio = logits.sum().item() / (1 - run.step % 2)
                model[0].bias.data += 0.01 * (ratio + logits.mean())
        report(model)
    """
    calm, _ = scripts.assert_exact(body, kills=(5, 11))
    names = calm.events("kept")[-1]["names"]
    assert "ratio" in names
    assert "logits" not in names
