"""State that a script shares with other threads and processes, or keeps in them."""

import pytest


def test_shared_values_are_kept(scripts):
    body = """
        import multiprocessing
        count, raw = multiprocessing.Value("i"), multiprocessing.RawArray("d", 2)
        for epoch in run.epochs(3):
            for batch in train:
                count.value += 1
                raw[1] += step(batch, count.value + raw[1]) / 100
        report(model, count.value, list(raw))
    """
    scripts.assert_exact(body)


@pytest.mark.parametrize(
    ("made", "used", "named"),
    [
        ("multiprocessing.Manager().dict()", "held[0] = 1", "an object in a Manager's process"),
        ("multiprocessing.Manager().Lock()", "held.acquire(), held.release()", None),
        ("queue.Queue(1)", "held.full() or held.put(1)", "a queue that another thread"),
        ("queue.Queue()", "held.put(1)", None),
        ("gymnasium.make_vec('CartPole-v1', 1, 'async')", "held.reset()", "environments in other"),
    ],
)
def test_what_lies_out_of_reach_is_named(scripts, made, used, named):
    if "gymnasium" in made:
        pytest.importorskip("gymnasium")
    body = f"""
        import multiprocessing, queue, {made.partition(".")[0]}
        held = {made}
        for index in run.steps(3):
            {used}
            step(data[:4])
    """
    warnings = scripts.run(body).warnings

    assert [f"held ({named}" in warning for warning in warnings] == [True] * bool(named)
